"""The process: its options, its wiring, its health checks, its start and its shutdown."""
