"""API Priority and Fairness. This package does no I/O, and filters/flow_control.py drives it."""
