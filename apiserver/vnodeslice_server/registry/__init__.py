"""The life cycle of objects, with one strategy for each kind."""
