"""The HTTP handlers of the API: verbs, content negotiation, tables, discovery and OpenAPI."""
