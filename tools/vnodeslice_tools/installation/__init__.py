"""Putting vnodeslice into a cluster, keeping its certificates current, and taking it out again."""
