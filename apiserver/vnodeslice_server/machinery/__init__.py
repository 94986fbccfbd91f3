"""Pure Kubernetes API machinery that knows no kind of ours and does no I/O."""
