"""The process: its TLS listener, its health, its start and its shutdown."""
