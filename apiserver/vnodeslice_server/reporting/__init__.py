"""Reports the server's state to operators, as metrics and as Kubernetes Events."""
