"""Follows the Members that are deleted or removed, so that a member needs no watch on its own Member."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cachetools import FIFOCache

from vnodeslice._api.kinds import Member
from vnodeslice_server.storage.entries import CacheEvent

_REMEMBERED_MEMBERS = 16_384


class Departures:
    """A cache observer. A replica knows only of the removals that it has seen since it started."""

    def __init__(self) -> None:
        self._deleted: FIFOCache[str, str] = FIFOCache(_REMEMBERED_MEMBERS)
        self._listeners: dict[str, dict[Callable[[], None], None]] = {}

    def restart(self, now: float) -> None:
        """A member whose change was missed learns of it from its next heartbeat."""

    def observe(self, event: CacheEvent[Any]) -> None:
        before, after = event.before, event.after
        if before is None or not isinstance(before.obj, Member):
            return
        if after is None and (why := why_deleted(before.obj)):
            self._deleted[before.obj.metadata.uid] = why
        if after is None or after.obj.status.phase != before.obj.status.phase:
            for listener in self._listeners.get(before.key, ()):
                listener()

    def why_deleted(self, uid: str) -> str:
        """Return why the removed Member with this uid was asked to leave, or "" if it was not."""
        return self._deleted.get(uid, "")

    @contextmanager
    def listening(self, key: str, listener: Callable[[], None]) -> Iterator[None]:
        """Call the listener whenever the Member with this key changes its phase or is removed."""
        listeners = self._listeners.setdefault(key, {})
        listeners[listener] = None
        try:
            yield
        finally:
            del listeners[listener]
            if not listeners:
                del self._listeners[key]


def why_deleted(member: Member) -> str:
    return (member.status.reason or "MemberDeleted") if member.metadata.deletion_timestamp else ""
