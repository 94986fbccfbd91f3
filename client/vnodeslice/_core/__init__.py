"""Every decision that a member makes, free of I/O.

These objects are synchronous, are told the time (`now`, in seconds) and are given their randomness, so
that one seed replays a run. They iterate over dicts and never over sets, for the same reason.
"""
