"""Notices slices that have failed over to a member which was already dead.

An outage ends all leases within moments, and the planner passes each dead member's slices to those that are
left. Such an owner must not become the slice's `lastIdentity`, or the last to expire would get them all back.
"""

from collections.abc import Iterable

ALREADY_DEAD_SHARE_OF_LEASE = 0.7
"""A live member renews after a quarter of its lease, so one that expires sooner was dead at the grant."""


class Failovers:
    def __init__(self) -> None:
        self._granted_at: dict[int, float] = {}
        """When each slice failed over to its current owner, by index."""
        self._never_served: set[int] = set()

    def was_served(self, index: int) -> bool:
        """Whether the slice's dead owner may have worked on it."""
        return index not in self._never_served

    def owner_changed(self, index: int, now: float, *, failover: bool) -> None:
        self._never_served.discard(index)
        self._granted_at.pop(index, None)
        if failover:
            self._granted_at[index] = now

    def owner_expired(self, indexes: Iterable[int], lease_seconds: float, now: float) -> None:
        since = now - ALREADY_DEAD_SHARE_OF_LEASE * lease_seconds
        self._never_served.update(index for index in indexes if self._granted_at.get(index, since) > since)
