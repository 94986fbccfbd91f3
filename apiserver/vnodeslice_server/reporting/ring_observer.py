"""Derives ring events, such as a member joining, from the changes to the cache. This module does no I/O."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vnodeslice._api.kinds import CrashLoop, Member, Ring, SliceStatus, VirtualNodeSlice
from vnodeslice_server.balancer.plan.ring_views import RingKey, RingViews
from vnodeslice_server.balancer.plan.view import RingView
from vnodeslice_server.storage.cache import CacheView
from vnodeslice_server.storage.entries import CacheEvent

GRANT_CAUSES = ("handoff", "failover", "assignment")
MEMBER_CHANGES = ("joined", "left", "expired", "evicted")


class RingEvent(NamedTuple):
    ring: Ring
    change: str
    """This is one of MEMBER_CHANGES, `rebalanced`, or for a slice `suspected`, `held back` or `cleared`."""
    subject: Member | VirtualNodeSlice | None = None
    grants: int = 0


@dataclass
class RingCounters:
    """What has happened to one ring since this replica first saw it."""

    counts: Counter[str] = field(default_factory=Counter)
    """The keys are those of GRANT_CAUSES and MEMBER_CHANGES."""
    grants_since_balanced: int = 0


class RingObserver:
    """An observer of the cache. Every replica has one, so its metrics do not depend on being the planner."""

    def __init__(self, cache: CacheView) -> None:
        self.views = RingViews(cache, lambda key: None)
        self.counters: dict[RingKey, RingCounters] = {}
        self.on_ring_event: Callable[[RingEvent], None] = lambda event: None
        self.on_phase_end: Callable[[str, float], None] = lambda phase, seconds: None

    def restart(self, now: float) -> None:
        self.views.restart(now)
        self.counters = {key: counters for key, counters in self.counters.items() if key in self.views.rings}

    def observe(self, event: CacheEvent[Any]) -> None:
        before, after = (entry.obj if entry else None for entry in (event.before, event.after))
        obj: Any = after or before
        key = (obj.metadata.namespace, obj.metadata.name if isinstance(obj, Ring) else obj.spec.ring)
        if (view := self.views.rings.get(key)) and view.ring:  # The view does not include this event yet.
            counters = self.counters.get(key) or self.counters.setdefault(key, RingCounters())
            if isinstance(obj, Member):
                if change := _member_change(view, before, after):
                    counters.counts[change] += 1
                    self.on_ring_event(RingEvent(view.ring.obj, change, obj))
            elif before is None or after is None:
                if isinstance(obj, Ring):
                    del self.counters[key]
            elif isinstance(obj, Ring):
                self._ring_changed(counters, before, after)
            else:
                self._slice_changed(view, counters, before, after.status, event.time)
                if change := _crash_loop_change(view, before.status.crash_loop, after.status.crash_loop):
                    self.on_ring_event(RingEvent(view.ring.obj, change, after))
        self.views.observe(event)

    def _ring_changed(self, counters: RingCounters, before: Ring, after: Ring) -> None:
        if _balanced(after) and before.status != after.status and counters.grants_since_balanced:
            self.on_ring_event(RingEvent(after, "rebalanced", grants=counters.grants_since_balanced))
            counters.grants_since_balanced = 0

    def _slice_changed(
        self, view: RingView, counters: RingCounters, vslice: VirtualNodeSlice, after: SliceStatus, now: float
    ) -> None:
        before = vslice.status
        if before.phase != after.phase and vslice.spec.index in view.moving_since:
            self.on_phase_end(before.phase, now - view.moving_since[vslice.spec.index])
        if after.owner and after.epoch != before.epoch:
            cause = (
                "handoff" if view.live_member(before.owner) else "failover" if before.owner else "assignment"
            )
            counters.counts[cause] += 1
            counters.grants_since_balanced += 1


def _member_change(view: RingView, before: Member | None, after: Member | None) -> str | None:
    if before is None:
        return "joined"
    if before.status.phase == "Evicted":
        return None
    if after is not None:
        return "evicted" if after.status.phase == "Evicted" else None
    # A member that is Active or still owns a slice can be removed only by the expiry of its lease.
    expired = before.status.phase == "Active" or before.metadata.uid in view.owned_counts
    return "expired" if expired else "left"


def _crash_loop_change(view: RingView, before: CrashLoop | None, after: CrashLoop | None) -> str | None:
    if before is None:
        return "suspected" if after else None
    if after is None:
        # Most suspects are cleared along the way, which is only worth an Event if none is left.
        return "cleared" if before.delay_seconds or len(view.crash_loops) == 1 else None
    return "held back" if after.state == "HeldBack" != before.state else None


def _balanced(ring: Ring) -> bool:
    return any((each.type, each.status) == ("Balanced", "True") for each in ring.status.conditions)
