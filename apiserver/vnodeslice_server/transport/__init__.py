"""Connections: the listener, TLS, HTTP, admission under overload, and Python's garbage collector."""
