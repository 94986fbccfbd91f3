"""The health port of a member: probes, metrics, and a page on one key. All of it is read-only."""
