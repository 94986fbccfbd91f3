"""A deterministic simulation of a ring. docs/internals/verification.md says what it covers.

The planner, the phase rules, the cache, the gate, the pacer, the queue and the informer's store are the
production code. Only what would do I/O is modelled here, and one seed makes every choice.
"""
