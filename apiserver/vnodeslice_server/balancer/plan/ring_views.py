"""Keeps the view of every ring up to date from the events of the watch cache."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from vnodeslice._api.kinds import Member, Ring
from vnodeslice_server.balancer.plan.view import RingView
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.registry.rings import RINGS
from vnodeslice_server.registry.slices import SLICES
from vnodeslice_server.storage.cache import CacheView
from vnodeslice_server.storage.entries import CacheEntry, CacheEvent, StoredKind

_ENTRIES_PER_STEP = 2_000

RingKey = tuple[str, str]


class RingViews:
    """A cache observer that keeps the views of all rings, and calls `changed` with each ring that changes."""

    def __init__(self, cache: CacheView, changed: Callable[[RingKey], None]) -> None:
        self.rings: dict[RingKey, RingView] = {}
        self._cache = cache
        self._changed = changed
        self._started_at = 0.0
        self._backlog: list[CacheEvent[Any]] | None = None
        """The events that arrived during a restart. It is None when no restart is running."""

    def restart(self, now: float) -> None:
        for _ in self.restart_in_steps(now):
            pass

    def restart_in_steps(self, now: float) -> Iterator[None]:
        """Rebuild the views. The cache may change between steps, so do not plan before the last step."""
        known = list(self.rings)
        self.rings, self._started_at = {}, now
        backlog = self._backlog = list[CacheEvent[Any]]()
        # Read slices before members: how long a join takes to settle depends on whether the ring had owners.
        kinds: list[StoredKind[Any]] = [RINGS.stored, SLICES.stored, MEMBERS.stored]
        for count, entry in enumerate(chain(*(iter(self._cache[kind]) for kind in kinds)), 1):
            self._apply(entry, None, entry, now)
            if count % _ENTRIES_PER_STEP == 0:
                yield
                if self._backlog is not backlog:
                    return  # A newer restart has replaced this one.
        self._backlog = None
        for key in dict.fromkeys([*known, *self.rings]):
            self._changed(key)
        for event in backlog:
            self.observe(event)

    def observe(self, event: CacheEvent[Any]) -> None:
        if self._backlog is not None:
            self._backlog.append(event)
        elif entry := event.after or event.before:
            self._changed(self._apply(entry, event.before, event.after, event.time))

    def _apply(
        self,
        entry: CacheEntry[Any],
        before: CacheEntry[Any] | None,
        after: CacheEntry[Any] | None,
        now: float,
    ) -> RingKey:
        obj = entry.obj
        key = (obj.metadata.namespace, obj.metadata.name if isinstance(obj, Ring) else obj.spec.ring)
        view = self.rings.get(key) or self.rings.setdefault(key, RingView(self._started_at))
        if isinstance(obj, Ring):
            view.ring_changed(after)
        elif isinstance(obj, Member):
            view.member_changed(before, after, now)
        else:
            view.slice_changed(before, after, now)
        if view.empty:
            del self.rings[key]
        return key
