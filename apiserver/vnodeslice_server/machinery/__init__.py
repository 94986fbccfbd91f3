"""Generic Kubernetes API machinery. It does no I/O, and knows none of this server's kinds."""
