"""Decides which member owns which slice.

`plan/` and `heartbeat/` hold the decisions, and do no I/O. `planner_loop.py` and `heartbeat_handler.py` carry
those decisions out with asyncio, and `election.py` chooses the replica that runs the planner loop.
"""
