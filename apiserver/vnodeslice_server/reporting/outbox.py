"""The Events that wait to be sent: merged, bounded and rate-limited. Pure."""

from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from vnodeslice._api.kinds import Ring
from vnodeslice_server.reporting.chronicle import Happening

BURST = 10
INTERVAL_SECONDS = 30.0
"""After a burst, a ring gets one Event of each reason this often. So joins cannot drown an expiry."""
MAX_WAITING = 1_000
_MAX_NAMES = 3

_TEXTS = {
    "joined": ("Normal", "MemberJoined", "Joined: {}."),
    "left": ("Normal", "MemberLeft", "Left after handing over: {}."),
    "expired": ("Warning", "MemberExpired", "Lease expired: {}."),
    "evicted": ("Warning", "MemberEvicted", "Evicted for holding on to a Draining slice: {}."),
}


class Notice(NamedTuple):
    ring: Ring
    type: str
    reason: str
    message: str


@dataclass
class _Waiting:
    ring: Ring
    names: list[str] = field(default_factory=list)
    count: int = 0


class Outbox:
    def __init__(self) -> None:
        self._waiting: dict[tuple[str, str], _Waiting] = {}
        self._paid_until: LRUCache[tuple[str, str], float] = LRUCache(4 * MAX_WAITING)

    def add(self, happening: Happening) -> bool:
        """False if there was no room for it."""
        key = (happening.ring.metadata.uid, happening.what)
        if key not in self._waiting and len(self._waiting) >= MAX_WAITING:
            return False
        waiting = self._waiting.setdefault(key, _Waiting(happening.ring))
        waiting.ring = happening.ring
        waiting.count += 1 if happening.member else happening.grants
        if happening.member and len(waiting.names) < _MAX_NAMES:
            waiting.names.append(happening.member.metadata.name)
        return True

    def take(self, now: float) -> Notice | None:
        """The one that has waited longest among those that may be sent now."""
        for key in self._waiting:
            paid_until = max(now, self._paid_until.get(key, now))
            if paid_until - now <= (BURST - 1) * INTERVAL_SECONDS:
                self._paid_until[key] = paid_until + INTERVAL_SECONDS
                return _notice(key[1], self._waiting.pop(key))
        return None


def _notice(what: str, waiting: _Waiting) -> Notice:
    ring = waiting.ring
    if what == "rebalanced":
        message = (
            f"Every member has its share. Members: {ring.status.members}. Slices moved: {waiting.count}."
        )
        return Notice(ring, "Normal", "Rebalanced", message)
    severity, reason, template = _TEXTS[what]
    others = waiting.count - len(waiting.names)
    names = ", ".join(waiting.names) + (f" and {others} more" if others else "")
    return Notice(ring, severity, reason, template.format(names))
