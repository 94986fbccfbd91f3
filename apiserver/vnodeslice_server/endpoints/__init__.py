"""HTTP: verbs, content negotiation, tables, discovery and OpenAPI."""
