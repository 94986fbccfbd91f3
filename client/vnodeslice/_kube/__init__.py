"""Speaking to a Kubernetes API server: credentials, requests and streams."""
