"""Reads what happened to each ring out of the cache's events. Pure."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vnodeslice._api.kinds import Member, Ring, SliceStatus, VirtualNodeSlice
from vnodeslice_server.balancer.plan.view import RingKey, RingView, RingViews
from vnodeslice_server.storage.cache import Cache
from vnodeslice_server.storage.entries import Event

GRANT_CAUSES = ("handoff", "failover", "assignment")
MEMBER_CHANGES = ("joined", "left", "expired", "evicted")


class Happening(NamedTuple):
    ring: Ring
    what: str
    """One of MEMBER_CHANGES, or `rebalanced`."""
    member: Member | None = None
    grants: int = 0


@dataclass
class Tally:
    """Since this replica first saw the ring."""

    counts: Counter[str] = field(default_factory=Counter)
    """By grant cause and by member change."""
    grants_since_balanced: int = 0


class Chronicle:
    """An observer of the cache. Every replica keeps one, so its figures do not depend on the planner."""

    def __init__(self, cache: Cache) -> None:
        self.views = RingViews(cache, lambda key: None)
        self.tallies: dict[RingKey, Tally] = {}
        self.on_happening: Callable[[Happening], None] = lambda happening: None
        self.on_phase_end: Callable[[str, float], None] = lambda phase, seconds: None

    def restart(self, now: float) -> None:
        self.views.restart(now)
        self.tallies = {key: tally for key, tally in self.tallies.items() if key in self.views.rings}

    def observe(self, event: Event[Any]) -> None:
        before, after = (entry.obj if entry else None for entry in (event.before, event.after))
        obj: Any = after or before
        key = (obj.metadata.namespace, obj.metadata.name if isinstance(obj, Ring) else obj.spec.ring)
        if (view := self.views.rings.get(key)) and view.ring:  # as it was before this event
            tally = self.tallies.get(key) or self.tallies.setdefault(key, Tally())
            if isinstance(obj, Member):
                if change := _member_change(view, before, after):
                    tally.counts[change] += 1
                    self.on_happening(Happening(view.ring.obj, change, obj))
            elif before is None or after is None:
                if isinstance(obj, Ring):
                    del self.tallies[key]
            elif isinstance(obj, Ring):
                self._ring_changed(tally, before, after)
            else:
                self._slice_changed(view, tally, before, after.status, event.time)
        self.views.observe(event)

    def _ring_changed(self, tally: Tally, before: Ring, after: Ring) -> None:
        if _balanced(after) and before.status != after.status and tally.grants_since_balanced:
            self.on_happening(Happening(after, "rebalanced", grants=tally.grants_since_balanced))
            tally.grants_since_balanced = 0

    def _slice_changed(
        self, view: RingView, tally: Tally, piece: VirtualNodeSlice, after: SliceStatus, now: float
    ) -> None:
        before = piece.status
        if before.phase != after.phase and piece.spec.index in view.moving_since:
            self.on_phase_end(before.phase, now - view.moving_since[piece.spec.index])
        if after.owner and after.epoch != before.epoch:
            cause = (
                "handoff" if view.live_member(before.owner) else "failover" if before.owner else "assignment"
            )
            tally.counts[cause] += 1
            tally.grants_since_balanced += 1


def _member_change(view: RingView, before: Member | None, after: Member | None) -> str | None:
    if before is None:
        return "joined"
    if before.status.phase == "Evicted":
        return None
    if after is not None:
        return "evicted" if after.status.phase == "Evicted" else None
    # Only its lease removes a member that is Active or still owns a slice.
    uid = before.metadata.uid
    owners = (piece.obj.status.owner for piece in view.moving.values())
    expired = (
        before.status.phase == "Active"
        or uid in view.active_slices
        or any(owner and owner.uid == uid for owner in owners)
    )
    return "expired" if expired else "left"


def _balanced(ring: Ring) -> bool:
    return any((each.type, each.status) == ("Balanced", "True") for each in ring.status.conditions)
