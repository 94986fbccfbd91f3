"""API Priority and Fairness. It is told the time and does no I/O; filters/flow_control.py drives it."""
