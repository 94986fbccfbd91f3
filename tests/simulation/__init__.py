"""A deterministic simulation of a ring. docs/internals/verification.md says what it covers.

The server's planner, heartbeat steps and cache are the production code, and so are the client's state
machine, work queue and informer store. Only I/O is modelled here, and one seed makes every random choice.
"""
