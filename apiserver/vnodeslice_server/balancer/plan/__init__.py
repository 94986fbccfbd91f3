"""The planner: pure code that turns the state of a ring and the time into guarded writes."""
