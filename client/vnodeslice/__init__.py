"""Let every replica of a Kubernetes controller work at once."""
