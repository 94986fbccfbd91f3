"""The types and hashes of loadbalance.k8s.io/v1, shared by the client and the server."""
