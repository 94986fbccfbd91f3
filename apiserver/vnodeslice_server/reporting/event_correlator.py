"""Queues, aggregates and rate-limits Kubernetes Events. This module is told the time and does no I/O."""

from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from vnodeslice._api.kinds import Ring
from vnodeslice_server.reporting.ring_observer import RingEvent

BURST = 10
INTERVAL_SECONDS = 30.0
"""After a burst, a ring gets one Event this often for each reason, so joins cannot crowd out an expiry."""
MAX_QUEUED = 1_000
_MAX_NAMES = 3

_TEXTS = {
    "joined": ("Normal", "MemberJoined", "Joined: {}."),
    "left": ("Normal", "MemberLeft", "Left after handing over: {}."),
    "expired": ("Warning", "MemberExpired", "Lease expired: {}."),
    "evicted": ("Warning", "MemberEvicted", "Evicted for holding on to a Draining slice: {}."),
    "suspected": ("Warning", "SlicesSuspected", "Being tested, because their owners kept dying: {}."),
    "held back": ("Warning", "SliceHeldBack", "Held back for making its owners crash: {}."),
    "cleared": ("Normal", "SliceCleared", "No longer suspected or held back: {}."),
}


class OutgoingEvent(NamedTuple):
    ring: Ring
    type: str
    reason: str
    message: str


@dataclass
class _Aggregate:
    ring: Ring
    names: list[str] = field(default_factory=list)
    count: int = 0


class EventCorrelator:
    def __init__(self) -> None:
        self._queued: dict[tuple[str, str], _Aggregate] = {}
        self._refilled_at: LRUCache[tuple[str, str], float] = LRUCache(4 * MAX_QUEUED)
        """For each ring and reason, the time at which its token bucket is full again."""

    def add(self, event: RingEvent) -> bool:
        """Return False if the event was dropped because the queue is full."""
        key = (event.ring.metadata.uid, event.change)
        if key not in self._queued and len(self._queued) >= MAX_QUEUED:
            return False
        aggregate = self._queued.setdefault(key, _Aggregate(event.ring))
        aggregate.ring = event.ring
        aggregate.count += 1 if event.subject else event.grants
        if event.subject and len(aggregate.names) < _MAX_NAMES:
            aggregate.names.append(event.subject.metadata.name)
        return True

    def take(self, now: float) -> OutgoingEvent | None:
        """Remove and return the oldest Event that the rate limit allows now."""
        for key in self._queued:
            refilled_at = max(now, self._refilled_at.get(key, now))
            if refilled_at - now <= (BURST - 1) * INTERVAL_SECONDS:
                self._refilled_at[key] = refilled_at + INTERVAL_SECONDS
                return _format(key[1], self._queued.pop(key))
        return None


def _format(change: str, aggregate: _Aggregate) -> OutgoingEvent:
    ring = aggregate.ring
    if change == "rebalanced":
        message = (
            f"Every member has its share. Members: {ring.status.members}. Slices moved: {aggregate.count}."
        )
        return OutgoingEvent(ring, "Normal", "Rebalanced", message)
    severity, reason, template = _TEXTS[change]
    others = aggregate.count - len(aggregate.names)
    names = ", ".join(aggregate.names) + (f" and {others} more" if others else "")
    return OutgoingEvent(ring, severity, reason, template.format(names))
