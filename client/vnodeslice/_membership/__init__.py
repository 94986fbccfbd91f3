"""Membership of a ring: the state machine that makes every decision, and the code that does its I/O.

The state machine and its parts do no I/O. They are told the time (`now`, in seconds) and are given their
source of randomness, so that one seed replays a simulated run. For the same reason they iterate over dicts
and never over sets. `.importlinter` lists these modules.
"""
