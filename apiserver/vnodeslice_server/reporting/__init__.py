"""What the server tells operators: metrics of its state, and Kubernetes Events."""
