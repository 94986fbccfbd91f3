"""The limits on connections: how many, and how slow. It counts ticks and does no I/O."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

C = TypeVar("C", bound=Hashable)

TICK_SECONDS = 1.0
PATIENCE_TICKS = {"slow-handshake": 10, "slow-headers": 10, "slow-body": 15, "slow-reader": 30, "busy": 3}
"""Ticks and not seconds, so that a pause of this process is not held against its clients.

`busy` is the wait for a turn to shake hands. A client that is sent away in time may reach another replica.
"""
CROWDED = "too-many"


class Connections(Generic[C]):
    def __init__(self, limit: int, drop: Callable[[C, str], None]) -> None:
        self.open: set[C] = set()
        self._limit = limit
        self._drop = drop
        self._strangers: dict[C, None] = {}
        """Those on which nobody has authenticated, oldest first."""
        self._due: dict[str, dict[C, int]] = {reason: {} for reason in PATIENCE_TICKS}
        self._ticks = 0

    def add(self, connection: C) -> None:
        """When full, the oldest stranger makes room, so strangers can lock nobody out. It may be this one."""
        self.open.add(connection)
        self._strangers[connection] = None
        if len(self.open) > self._limit:
            self._expel(next(iter(self._strangers)), CROWDED)

    def remove(self, connection: C) -> None:
        self.open.discard(connection)
        self._strangers.pop(connection, None)
        for due in self._due.values():
            due.pop(connection, None)

    def attended(self, connection: C) -> None:
        """Its handshake begins, which is dear. So it counts as new, or each arrival would waste one."""
        if connection in self._strangers:
            self._strangers[connection] = self._strangers.pop(connection)

    def authenticated(self, connection: C) -> None:
        self._strangers.pop(connection, None)

    def expect(self, connection: C, reason: str) -> None:
        """Drop it for this reason unless `met` follows in time. Asking again gives no more time."""
        if connection in self.open:
            self._due[reason].setdefault(connection, self._ticks + PATIENCE_TICKS[reason])

    def met(self, connection: C, reason: str) -> None:
        self._due[reason].pop(connection, None)

    def tick(self) -> None:
        self._ticks += 1
        for reason, due in self._due.items():
            while due and next(iter(due.values())) < self._ticks:
                self._expel(next(iter(due)), reason)

    def _expel(self, connection: C, reason: str) -> None:
        self.remove(connection)
        self._drop(connection, reason)
