"""The limits on the number of connections and on slow clients. This module counts ticks and does no I/O."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

C = TypeVar("C", bound=Hashable)

TICK_SECONDS = 1.0
TIMEOUT_TICKS = {"slow-handshake": 10, "slow-headers": 10, "slow-body": 15, "slow-reader": 30, "busy": 3}
"""Timeouts count ticks instead of seconds, so that a pause of this process does not time out its clients.

`busy` limits the wait for a handshake to start, so that the client has time left to try another replica.
"""
TOO_MANY = "too-many"


class ConnectionLimits(Generic[C]):
    """Tracks the open connections, and calls `drop` with each one that breaks a limit, and the reason."""

    def __init__(self, max_connections: int, drop: Callable[[C, str], None]) -> None:
        self.open: set[C] = set()
        self._max_connections = max_connections
        self._drop = drop
        self._unauthenticated: dict[C, None] = {}
        """The connections on which no user has authenticated, oldest first."""
        self._deadlines: dict[str, dict[C, int]] = {reason: {} for reason in TIMEOUT_TICKS}
        self._ticks = 0

    def add(self, connection: C) -> None:
        """At the limit, drop the oldest unauthenticated connection, which may be the new one.

        Unauthenticated clients therefore cannot lock out authenticated ones.
        """
        self.open.add(connection)
        self._unauthenticated[connection] = None
        if len(self.open) > self._max_connections:
            self._evict(next(iter(self._unauthenticated)), TOO_MANY)

    def remove(self, connection: C) -> None:
        self.open.discard(connection)
        self._unauthenticated.pop(connection, None)
        for deadlines in self._deadlines.values():
            deadlines.pop(connection, None)

    def handshake_started(self, connection: C) -> None:
        """Treat the connection as the newest. Otherwise each arrival would waste an expensive handshake."""
        if connection in self._unauthenticated:
            self._unauthenticated[connection] = self._unauthenticated.pop(connection)

    def authenticated(self, connection: C) -> None:
        self._unauthenticated.pop(connection, None)

    def start_timeout(self, connection: C, reason: str) -> None:
        """Drop the connection unless `cancel_timeout` follows in time. A second call adds no time."""
        if connection in self.open:
            self._deadlines[reason].setdefault(connection, self._ticks + TIMEOUT_TICKS[reason])

    def cancel_timeout(self, connection: C, reason: str) -> None:
        self._deadlines[reason].pop(connection, None)

    def tick(self) -> None:
        self._ticks += 1
        for reason, deadlines in self._deadlines.items():
            while deadlines and next(iter(deadlines.values())) < self._ticks:
                self._evict(next(iter(deadlines)), reason)

    def _evict(self, connection: C, reason: str) -> None:
        self.remove(connection)
        self._drop(connection, reason)
