"""Decides which response is a connection's last. This module is told the time, and does no I/O.

A Service balances only new connections. If none ever ended, a replica that has restarted would stay idle.
"""

from random import Random

MIN_SECONDS = 300.0
MIN_REQUESTS = 200
"""kube-apiserver sends all heartbeats over a few connections, so those end within seconds."""


class ConnectionAge:
    """Both limits are up to twice their minimum, so that connections which began together end apart."""

    def __init__(self, now: float, rng: Random) -> None:
        factor = rng.uniform(1, 2)
        self._ends_at, self._requests_left = now + MIN_SECONDS * factor, MIN_REQUESTS * factor

    def is_last(self, response_ends_at: float) -> bool:
        """Count a response. Only its headers can end a connection without a race, so a watch looks ahead."""
        self._requests_left -= 1
        return self._requests_left <= 0 or response_ends_at >= self._ends_at
