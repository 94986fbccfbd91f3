"""The registry: the generic life cycle of API objects, and one strategy for each kind."""
