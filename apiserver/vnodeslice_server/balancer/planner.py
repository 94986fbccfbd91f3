"""The planner: a pure function from the view of one ring and the time to the writes that it needs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import filterfalse, islice

from vnodeslice._api.kinds import Holder
from vnodeslice_server.balancer import phases
from vnodeslice_server.balancer.allocation import Supply
from vnodeslice_server.balancer.by_count import ByCount
from vnodeslice_server.balancer.by_load import ByLoad
from vnodeslice_server.balancer.phases import MemberEntry, Moment, RingEntry, SliceEntry, may_receive
from vnodeslice_server.balancer.view import RingView
from vnodeslice_server.registry.strategy import HANDOVER_FINALIZER
from vnodeslice_server.storage.records import Write

MAX_WRITES = 1_024
"""Of one plan, most urgent first. The next round plans the rest, so a failover never waits behind it."""


@dataclass
class Plan:
    writes: list[Write] = field(default_factory=list)
    """At most one for each key, and none depends on another."""
    again_at: float = math.inf
    """When to plan again, even if nothing has changed."""
    uneven: str = ""
    """Why slices are not where they should be, if they are not: a condition's reason."""


def plan(
    view: RingView, now: float, at: Moment, new_uid: Callable[[], str], doubt_until: float = math.inf
) -> Plan:
    """Until `doubt_until`, etcd may have revoked a lease that had not run out."""
    if view.ring is None:
        return Plan()
    planning = _Round(view, view.ring, now, at, doubt_until)
    planning.plan.writes = list(islice(planning.writes(new_uid), MAX_WRITES))
    if len(planning.plan.writes) == MAX_WRITES:
        planning.plan.uneven = "Moving"
    return planning.plan


def may_take_at(view: RingView, vanished: Holder, doubt_until: float) -> float:
    """Rule 7: an owner whose lease may have been revoked early must reach its own deadline first.

    A new planner cannot tell when the owner went, and counts from when it took office.
    """
    lease = vanished.lease_duration_seconds
    stopped_by = min(view.stopped_by.get(vanished.uid, -math.inf), doubt_until + lease)
    return max(view.since + lease, stopped_by)


class _Round:
    def __init__(self, view: RingView, ring: RingEntry, now: float, at: Moment, doubt_until: float) -> None:
        self.plan = Plan()
        self._view, self._ring, self._spec = view, ring, ring.obj.spec
        self._now, self._at, self._doubt_until = now, at, doubt_until
        self._supply = Supply()
        self._deleting = bool(ring.obj.metadata.deletion_timestamp)

    def writes(self, new_uid: Callable[[], str]) -> Iterator[Write]:
        view = self._view
        if not self._deleting and len(view.slices) < self._spec.slices:
            missing = (index for index in range(self._spec.slices) if index not in view.slices)
            yield from (phases.create_slice(self._ring, index, new_uid(), self._at) for index in missing)
        yield from self._tend_members()
        yield from self._tend_moves()
        self._collect_homeless()
        if self._deleting:
            yield from self._wind_up()
        else:
            yield from self._allocate()

    def _due(self, time: float) -> bool:
        if time > self._now:
            self.plan.again_at = min(self.plan.again_at, time)
        return time <= self._now

    def _tend_members(self) -> Iterator[Write]:
        view = self._view
        busy, stuck = set(), {}
        for index, piece in view.moving.items():
            if owner := piece.obj.status.owner:
                busy.add(owner.uid)
                patience = self._spec.drain_timeout_seconds + owner.lease_duration_seconds
                if piece.obj.status.phase == "Draining" and self._due(view.moving_since[index] + patience):
                    stuck[owner.uid] = view.members.get(owner.uid)
        for uid, member in (view.members if self._deleting else view.departing | stuck).items():
            if member is None:
                continue
            phase = member.obj.status.phase
            if uid in stuck and phase != "Evicted":
                yield phases.evict(member)
            elif phase == "Leaving" and uid not in busy and uid not in view.resting:
                yield phases.remove_member(member)
            elif phase == "Active" and self._deleting:
                yield phases.ask_to_leave(member, self._at)

    def _tend_moves(self) -> Iterator[Write]:
        view, supply = self._view, self._supply
        for index, piece in view.moving.items():
            status = piece.obj.status
            target = view.live(status.target)
            if self._deleting or not may_receive(target):
                target = None
            bound_for = target
            if status.owner and not view.live(status.owner):
                if self._due(may_take_at(view, status.owner, self._doubt_until)):
                    if target:
                        yield phases.take_from_vanished(piece, status.owner, target, self._at)
                    else:
                        supply.homeless.append(piece)
            elif status.phase == "Warming":
                if target is None or self._due(view.moving_since[index] + self._spec.warm_timeout_seconds):
                    yield phases.stop_warming(piece, self._at)
                    # A late target keeps its count for this round, or it would be sent another slice
                    # before the view has seen it fail.
                    bound_for = target or view.live(status.owner)
                else:
                    supply.warming.setdefault(target.obj.metadata.uid, {})[index] = piece
            if bound_for:
                supply.arriving[index] = bound_for.obj.metadata.uid

    def _collect_homeless(self) -> None:
        view, homeless = self._view, self._supply.homeless
        homeless += view.pending.values()
        homeless += islice(view.unused.values(), MAX_WRITES)
        leaving: list[SliceEntry] = []
        for uid in filterfalse(view.weights.__contains__, view.resting):
            pieces = view.resting[uid]
            if uid not in view.members:
                owner = next(iter(pieces.values())).obj.status.owner
                if owner and self._due(may_take_at(view, owner, self._doubt_until)):
                    homeless += pieces.values()
            else:
                leaving += pieces.values()
        homeless += leaving

    def _wind_up(self) -> Iterator[Write]:
        view = self._view
        for piece in self._supply.homeless:
            if piece.obj.status.owner is None:
                yield phases.delete_pending(piece)
            elif write := self._send(piece, None):
                yield write
        if not view.members and not view.slices and HANDOVER_FINALIZER in self._ring.obj.metadata.finalizers:
            yield phases.finish_ring(self._ring)

    def _allocate(self) -> Iterator[Write]:
        view = self._view
        # Until the first report, the slices of a ring that balances by load all count the same.
        allocation = (ByLoad if view.costs.by_index else ByCount)(view, self._spec, self._supply, self._now)
        for uid in allocation.backed_off:
            self._due(view.backoffs[uid].until)
        settled = self._due(view.settled_at())
        # Failover never waits. But where no owner is left, the first member back must not get everything.
        if settled or view.has_live_owner():
            housing = allocation.house(self._supply.homeless)
        else:
            housing = ((piece, None) for piece in self._supply.homeless)
        yield from filter(None, (self._send(piece, member) for piece, member in housing))
        if allocation.backed_off:
            self.plan.uneven = "MemberBackedOff"
        if not allocation.even:
            moving = allocation.held_back or "Moving"
            self.plan.uneven = "Paused" if self._spec.paused else moving if settled else "Settling"
            if settled and not self._spec.paused:
                yield from filter(
                    None, (self._send(piece, member) for piece, member in allocation.rebalance())
                )
        self._due(allocation.again_at)

    def _send(self, piece: SliceEntry, member: MemberEntry | None) -> Write | None:
        """The first write on a slice's way to `member`, or to nobody."""
        owner = piece.obj.status.owner
        if owner is None:
            return phases.grant_pending(piece, member, self._at) if member else None
        if not self._view.live(owner):
            return phases.take_from_vanished(piece, owner, member, self._at)
        if member is None:
            return phases.drain(piece, self._at)
        if phases.is_holder(member, owner):
            return phases.stop_warming(piece, self._at)
        return phases.warm(piece, member, self._at)
