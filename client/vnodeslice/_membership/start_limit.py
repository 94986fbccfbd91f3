"""Limits the start of reconciles, so that handlers which compute leave the member time for its own work.

If a hundred async handlers all computed in one turn of the event loop, the member would read its watches only
every few seconds. If a hundred threads computed at once, heartbeats would queue behind them for the GIL, and
no key would be done any sooner. Handlers that are cheap, or that mostly wait, are not limited.
"""

import math

_SLOW_TURN_SECONDS = 0.02
_CONTENDED_SECONDS = 0.015  # On average the event loop waits this long for the GIL behind three busy threads.
_AVERAGE_WEIGHT = 0.25
_ALWAYS_ALLOWED = 8  # So many may run however contended the GIL is.
_CONTENDED_START_SECONDS = 3.0  # Further ones start this far apart, so that long ones cannot block the rest.


class StartLimit:
    def __init__(self, workers: int) -> None:
        self.starting = 0  # So many reconciles have been given to the event loop, and have yet to begin.
        self._limit = 1
        self._workers = workers
        self._gil_wait = 0.0
        self._started_at = -math.inf

    def turn_is_full(self, most: float = math.inf) -> bool:
        return self.starting >= min(most, self._limit)

    def gil_is_contended(self, running: int, now: float) -> bool:
        overdue = now - self._started_at >= _CONTENDED_START_SECONDS
        return self._gil_wait > _CONTENDED_SECONDS and running >= _ALWAYS_ALLOWED and not overdue

    def started(self, now: float) -> None:
        self.starting += 1
        self._started_at = now

    def turn_took(self, seconds: float, cpu_seconds: float, *, begun: int = 0) -> None:
        """So many reconciles have begun in this time, in which the loop's own thread used so much CPU."""
        self.starting -= begun
        if seconds > _SLOW_TURN_SECONDS:
            self._limit = max(1, int(self._limit * _SLOW_TURN_SECONDS / seconds / 2))
        else:
            self._limit = min(self._workers, self._limit + max(1, begun))
        self._gil_wait += _AVERAGE_WEIGHT * (seconds - cpu_seconds - self._gil_wait)
