"""The planner: a pure function from the view of one ring and the time to the writes that it needs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import filterfalse, islice, starmap

from vnodeslice._api.kinds import Holder
from vnodeslice_server.balancer.plan import phases
from vnodeslice_server.balancer.plan.allocation import UnsettledSlices
from vnodeslice_server.balancer.plan.by_count import ByCount
from vnodeslice_server.balancer.plan.by_load import ByLoad
from vnodeslice_server.balancer.plan.crash_loops import CrashLoops
from vnodeslice_server.balancer.plan.phases import AsOf, MemberEntry, RingEntry, SliceEntry, is_active
from vnodeslice_server.balancer.plan.view import WAITING_SECONDS, RingView
from vnodeslice_server.registry.strategy import HANDOVER_FINALIZER
from vnodeslice_server.storage.records import GuardedWrite

MAX_WRITES = 1_024
"""The most writes in one plan, which takes the most urgent first.

The next round plans the rest, so a failover never waits behind a long batch.
"""


@dataclass
class Plan:
    writes: list[GuardedWrite] = field(default_factory=list)
    """There is at most one write for each key, and no write depends on another."""
    replan_at: float = math.inf
    """When to plan again, even if nothing has changed."""
    unbalanced_reason: str = ""
    """If slices are not where they should be, the reason for the Ring's Balanced condition."""


def plan(
    view: RingView, now: float, as_of: AsOf, new_uid: Callable[[], str], doubt_until: float = math.inf
) -> Plan:
    """Plan one round. Until `doubt_until`, etcd may revoke leases that have not expired."""
    if view.ring is None:
        return Plan()
    builder = _PlanBuilder(view, view.ring, now, as_of, doubt_until)
    builder.plan.writes = list(islice(_one_for_each_key(builder.writes(new_uid)), MAX_WRITES))
    if len(builder.plan.writes) == MAX_WRITES:
        builder.plan.unbalanced_reason = "Moving"
    return builder.plan


def takeover_time(view: RingView, owner: Holder, doubt_until: float) -> float:
    """The earliest time at which a slice may be taken from an owner whose Member is gone.

    Safety rule 7: a lease expiry is trusted only while etcd's leadership is certain. Otherwise the owner must
    first reach its own deadline. A new planner cannot tell when the Member was deleted, so it counts from its
    own start. `storage/raft_terms.py` provides `doubt_until`.
    """
    lease = owner.lease_duration_seconds
    stopped_by = min(view.stop_deadlines.get(owner.uid, -math.inf), doubt_until + lease)
    return max(view.started_at + lease, stopped_by)


def _one_for_each_key(writes: Iterator[GuardedWrite]) -> Iterator[GuardedWrite]:
    """A slice's record may be cleared in a round that also moves it. The next round plans the move again."""
    keys = set()
    for write in writes:
        if write.key not in keys:
            keys.add(write.key)
            yield write


class _PlanBuilder:
    def __init__(self, view: RingView, ring: RingEntry, now: float, as_of: AsOf, doubt_until: float) -> None:
        self.plan = Plan()
        self._view, self._ring, self._spec = view, ring, ring.obj.spec
        self._now, self._as_of, self._doubt_until = now, as_of, doubt_until
        self._unsettled = UnsettledSlices()
        self._deleting = bool(ring.obj.metadata.deletion_timestamp)

    def writes(self, new_uid: Callable[[], str]) -> Iterator[GuardedWrite]:
        view = self._view
        if not self._deleting and len(view.slices) < self._spec.slices:
            missing = (index for index in range(self._spec.slices) if index not in view.slices)
            yield from (phases.create_slice(self._ring, index, new_uid(), self._as_of) for index in missing)
        yield from map(phases.clear_crash_loop, view.to_retry.values())
        yield from self._reconcile_members()
        yield from self._reconcile_moves()
        self._collect_unassigned()
        if self._deleting:
            yield from self._tear_down()
        else:
            yield from self._handle_crash_loops()
            yield from self._allocate()

    def _due(self, time: float) -> bool:
        """Whether `time` has come. If it has not, the plan asks for another round by then."""
        if time > self._now:
            self.plan.replan_at = min(self.plan.replan_at, time)
        return time <= self._now

    def _reconcile_members(self) -> Iterator[GuardedWrite]:
        view = self._view
        stuck = {}
        for index, vslice in view.moving.items():
            if owner := vslice.obj.status.owner:
                timeout = self._spec.drain_timeout_seconds + owner.lease_duration_seconds
                if phases.must_release(vslice) and self._due(view.moving_since[index] + timeout):
                    stuck[owner.uid] = view.members.get(owner.uid)
        for uid, member in (view.members if self._deleting else view.inactive_members | stuck).items():
            if member is None:
                continue
            phase = member.obj.status.phase
            if uid in stuck and phase != "Evicted":
                yield phases.evict(member)
            elif phase == "Leaving" and uid not in view.owned_counts:
                yield phases.remove_member(member)
            elif phase == "Active" and self._deleting:
                yield phases.mark_leaving(member, self._as_of, "RingDeleted")

    def _reconcile_moves(self) -> Iterator[GuardedWrite]:
        view, unsettled = self._view, self._unsettled
        for index, vslice in view.moving.items():
            status = vslice.obj.status
            target = view.live_member(status.target)
            if self._deleting or not is_active(target):
                target = None
            destination = target
            if status.owner and not view.live_member(status.owner):
                if self._due(takeover_time(view, status.owner, self._doubt_until)):
                    if target and not view.deaths.verdict(vslice):
                        yield phases.take_over(vslice, status.owner, target, self._as_of)
                    else:
                        unsettled.unassigned.append(vslice)
            elif status.deferrable:
                owner = view.live_member(status.owner)
                if self._deleting or not is_active(owner):
                    yield phases.drain(vslice, self._as_of)  # The drain timeout starts now.
                elif target is None or self._has_waited_enough(vslice, target):
                    yield phases.call_off(vslice, self._as_of)
                    destination = owner
            elif status.phase == "Warming" and status.target:
                if target is None or self._due(view.warm_deadline(status.target, view.moving_since[index])):
                    yield phases.stop_warming(vslice, self._as_of)
                    # The slice still counts toward a late target in this round. Otherwise the target would
                    # be given another slice before the view has seen it fail and backed it off.
                    destination = target or view.live_member(status.owner)
                else:
                    unsettled.warming.setdefault(target.obj.metadata.uid, {})[index] = vslice
            if destination:
                unsettled.destinations[index] = destination.obj.metadata.uid

    def _has_waited_enough(self, vslice: SliceEntry, target: MemberEntry) -> bool:
        """Whether a deferrable drain has timed out, or still waits although it would not be started now."""
        spec, owner = vslice.obj.spec, vslice.obj.status.owner
        since = self._view.moving_since[spec.index]
        pinned_to_owner = owner is not None and spec.pinned_to == owner.identity != target.obj.spec.identity
        unwanted = self._spec.paused or pinned_to_owner or not target.obj.spec.weight
        # The round at WAITING_SECONDS also lets the Ring's status name the slice.
        waiting = self._due(since + WAITING_SECONDS)
        return (waiting and unwanted) or self._due(since + self._spec.balance_timeout_seconds)

    def _collect_unassigned(self) -> None:
        view, unassigned = self._view, self._unsettled.unassigned
        unassigned += view.pending.values()
        unassigned += islice(view.never_owned.values(), MAX_WRITES)
        leaving: list[SliceEntry] = []
        for uid in filterfalse(view.weights.__contains__, view.active_slices):
            vslices = view.active_slices[uid]
            if uid not in view.members:
                owner = next(iter(vslices.values())).obj.status.owner
                if owner and self._due(takeover_time(view, owner, self._doubt_until)):
                    unassigned += vslices.values()
            else:
                leaving += vslices.values()
        for vslice in view.crash_loops.values():
            owner = vslice.obj.status.owner
            if owner is None or vslice.obj.status.phase != "Active" or owner.uid in view.weights:
                continue
            if owner.uid in view.members or self._due(takeover_time(view, owner, self._doubt_until)):
                unassigned.append(vslice)
        unassigned += leaving

    def _tear_down(self) -> Iterator[GuardedWrite]:
        view = self._view
        for vslice in (*self._unsettled.unassigned, *map(view.slices.__getitem__, view.withheld())):
            if vslice.obj.status.owner is None:
                yield phases.delete_pending(vslice)
            elif write := self._start_move(vslice, None):
                yield write
        if not view.members and not view.slices and HANDOVER_FINALIZER in self._ring.obj.metadata.finalizers:
            yield phases.finalize_ring(self._ring)

    def _handle_crash_loops(self) -> Iterator[GuardedWrite]:
        """Plan for the slices that are suspected or held back, and leave them out of balancing."""
        view, unsettled = self._view, self._unsettled
        crash_loops = CrashLoops(view, self._now, self._as_of, self._due)
        yield from crash_loops.writes()
        unsettled.left_out, unsettled.testers = set(view.crash_loops), crash_loops.testers
        others = []
        for vslice in unsettled.unassigned:
            status = vslice.obj.status
            if status.owner and (record := view.deaths.verdict(vslice)):
                unsettled.left_out.add(vslice.obj.spec.index)
                unsettled.destinations.pop(vslice.obj.spec.index, None)
                yield phases.withhold(vslice, status.owner, record, self._as_of)
            elif not status.crash_loop:
                others.append(vslice)
            elif write := self._start_move(vslice, None):
                yield write
        unsettled.unassigned = others
        if crash_loops.testers:
            self.plan.unbalanced_reason = "Testing"

    def _allocate(self) -> Iterator[GuardedWrite]:
        view = self._view
        # A ring that balances by load is balanced by count until the first load report arrives.
        by_load = view.costs.by_index and len(view.slices) > len(self._unsettled.left_out)
        strategy = ByLoad if by_load else ByCount
        allocation = strategy(view, self._spec, self._unsettled, self._now)
        for uid in allocation.backed_off:
            self._due(view.backoffs[uid].until)
        settled = self._due(view.settled_at())
        # Failover does not wait for joins to settle, unless the ring has lost every owner. In that case the
        # first member to return would get every slice.
        if settled or not view.starts_without_owners():
            assignments = allocation.assign(self._unsettled.unassigned)
        elif view.has_survivors():
            assignments = filter(self._need_not_wait, allocation.assign(self._unsettled.unassigned))
        else:
            assignments = ((vslice, None) for vslice in self._unsettled.unassigned)
        yield from filter(None, starmap(self._start_move, assignments))
        if allocation.backed_off:
            self.plan.unbalanced_reason = "MemberBackedOff"
        if not allocation.balanced:
            moving = allocation.delay_reason or "Moving"
            self.plan.unbalanced_reason = "Paused" if self._spec.paused else moving if settled else "Settling"
            if settled and not self._spec.paused:
                yield from filter(None, starmap(self._start_move, allocation.rebalance()))
        self._due(allocation.replan_at)

    def _need_not_wait(self, assignment: tuple[SliceEntry, MemberEntry | None]) -> bool:
        """Whether the slice's owner is leaving, or the slice returns to the process that had it."""
        status, member = assignment[0].obj.status, assignment[1]
        if self._view.live_member(status.owner):
            return True
        former = status.owner.identity if status.owner else status.last_identity
        return member is not None and bool(member.obj.spec.replaces) and member.obj.spec.identity == former

    def _start_move(self, vslice: SliceEntry, member: MemberEntry | None) -> GuardedWrite | None:
        """The first write that moves the slice to `member`, or away from its owner if `member` is None."""
        owner = vslice.obj.status.owner
        if owner is None:
            return phases.grant_pending(vslice, member, self._as_of) if member else None
        if not self._view.live_member(owner):
            served = self._view.failovers.was_served(vslice.obj.spec.index)
            return phases.take_over(vslice, owner, member, self._as_of, served=served)
        if member is None:
            return phases.drain(vslice, self._as_of)
        if phases.is_holder(member, owner):
            return phases.stop_warming(vslice, self._as_of)
        return phases.warm(vslice, member, self._as_of)
