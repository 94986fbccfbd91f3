"""Runs the replicas of a controller as local processes, for the demo, the tests and the benchmarks."""
