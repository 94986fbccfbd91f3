"""The aggregated API server of loadbalance.k8s.io/v1. Nothing here is public; `vnodeslice serve` runs it."""
