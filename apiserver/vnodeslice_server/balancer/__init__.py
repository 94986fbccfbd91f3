"""Decides which member owns which slice.

`plan/` and `heartbeat/` hold the decisions. They do no I/O, but ask for it with the actions in `actions.py`.
`planner_loop.py` and `heartbeat_handler.py` perform those actions with asyncio, and `election.py` chooses the
replica that runs the planner loop.
"""
