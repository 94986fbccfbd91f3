"""The planner's view of each ring, which is updated from each event of the watch cache.

All times are on the planner's monotonic clock, and record when it saw an event. A new planner restarts every
timer, which only makes it wait longer. Dicts are used as ordered sets, so no plan depends on hash order.
"""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from vnodeslice._api.kinds import RETRY_ANNOTATION, Holder, Report, RingSpec, SliceStatus
from vnodeslice_server.balancer.plan.costs import CostTable
from vnodeslice_server.balancer.plan.deaths import Deaths
from vnodeslice_server.balancer.plan.failovers import Failovers
from vnodeslice_server.balancer.plan.health import HealthIndex, Problems
from vnodeslice_server.balancer.plan.phases import MemberEntry, RingEntry, SliceEntry, is_active, is_of_epoch

FIRST_BACKOFF_SECONDS = 10.0
MAX_BACKOFF_SECONDS = 600.0
CHURN_WINDOW_SECONDS = 30.0
WAITING_SECONDS = 5.0
"""A deferrable drain that has lasted this long is taken to be waiting for work."""
_MAX_WARM_FACTOR = 10
_MAX_SETTLE_FACTOR = 5
_OWNERLESS_SETTLE_FACTOR = 3
_OUTAGE_SETTLE_FACTOR = 5


class Backoff(NamedTuple):
    until: float
    seconds: float


@dataclass
class RingView:
    started_at: float
    """When this planner started, or last had to rebuild its views."""
    ring: RingEntry | None = None
    members: dict[str, MemberEntry] = field(default_factory=dict)
    """All members, by uid."""
    weights: dict[str, int] = field(default_factory=dict)
    """The Active members' weights. This and `inactive_members` save a round from reading every Member."""
    inactive_members: dict[str, MemberEntry] = field(default_factory=dict)
    """The members that are not Active."""
    stop_deadlines: dict[str, float] = field(default_factory=dict)
    """For each recently deleted member, when it must have stopped, even if its lease was revoked early."""
    slices: dict[int, SliceEntry] = field(default_factory=dict)
    """All slices, by index. The subsets below are keyed by index too."""
    never_owned: dict[int, SliceEntry] = field(default_factory=dict)
    """The Pending slices that have never had an owner and are not pinned. They are interchangeable."""
    pending: dict[int, SliceEntry] = field(default_factory=dict)
    """The other Pending slices, except for those in `crash_loops`."""
    last_identities: Counter[str] = field(default_factory=Counter)
    """How many of `pending` each identity was the last to own."""
    active_slices: dict[str, dict[int, SliceEntry]] = field(default_factory=dict)
    """The Active slices, by their owner's uid, except for those in `crash_loops`."""
    owned_counts: dict[str, int] = field(default_factory=dict)
    """How many slices each owner has in any phase, by its uid."""
    targeted_counts: dict[str, int] = field(default_factory=dict)
    """How many slices are moving to each member, by its uid."""
    moving: dict[int, SliceEntry] = field(default_factory=dict)
    """The Warming and Draining slices."""
    moving_since: dict[int, float] = field(default_factory=dict)
    pinned: dict[int, SliceEntry] = field(default_factory=dict)
    crash_loops: dict[int, SliceEntry] = field(default_factory=dict)
    """The slices that have a crash loop record."""
    recorded_at: dict[int, float] = field(default_factory=dict)
    """When each of those records last changed."""
    to_retry: dict[int, SliceEntry] = field(default_factory=dict)
    """The slices that have the retry annotation."""
    deaths: Deaths = field(default_factory=Deaths)
    failovers: Failovers = field(default_factory=Failovers)
    called_off_at: dict[int, float] = field(default_factory=dict)
    """When each slice last returned from Draining to Active in its current epoch."""
    busy: dict[int, None] = field(default_factory=dict)
    """The slices whose work has outlasted the balance timeout in their current epoch, the latest last."""
    backoffs: dict[str, Backoff] = field(default_factory=dict)
    health: HealthIndex = field(default_factory=HealthIndex)
    costs: CostTable = field(default_factory=CostTable)
    move_times: deque[float] = field(default_factory=deque)
    """When recent moves away from Active members began. Like `costs`, it is kept only to balance by load."""
    has_members_since: float = float("-inf")
    """When a member last joined the ring while it had no other."""
    last_rejoin: float = float("-inf")
    """When a process that had lost its lease last registered again."""
    ever_owned: bool = False
    first_join: float = float("-inf")
    last_join: float = float("-inf")
    """The times of the first and the last join in the latest burst of joins."""
    joins_began_without_owners: bool = False
    status_written_at: float = float("-inf")

    @property
    def empty(self) -> bool:
        return not (self.ring or self.members or self.slices)

    @property
    def by_load(self) -> bool:
        return self.ring is not None and self.ring.obj.spec.balance_by == "Load"

    @property
    def spec(self) -> RingSpec:
        return self.ring.obj.spec if self.ring else RingSpec()

    def live_member(self, holder: Holder | None) -> MemberEntry | None:
        return self.members.get(holder.uid) if holder else None

    def starts_without_owners(self) -> bool:
        """Whether the ring has no live owner, or had none when the latest burst of joins began."""
        return self.joins_began_without_owners or not self._has_live_owner()

    def has_survivors(self) -> bool:
        """Whether a process that had lost its lease has registered since the ring was last empty."""
        return self.last_rejoin >= self.has_members_since

    def withheld(self) -> list[int]:
        """The slices that get no owner for now, because they are suspected or held back."""
        return [index for index, vslice in self.crash_loops.items() if vslice.obj.status.owner is None]

    def problems(self) -> Problems:
        return self.health.problems(self.owned_counts, self._owns)

    def waiting_for_work(self, now: float) -> list[int]:
        """The slices whose deferrable drain has lasted longer than it would with an idle owner."""
        return [
            index
            for index, vslice in self.moving.items()
            if vslice.obj.status.deferrable and self.moving_since[index] + WAITING_SECONDS <= now
        ]

    def warm_deadline(self, target: Holder, since: float) -> float:
        """When a target is too late. The timeout starts again at the end of a slow list that it reported."""
        timeout = self.spec.warm_timeout_seconds
        start = max(since, self.health.listed_until.get(target.uid, -math.inf))
        return min(start + timeout, since + _MAX_WARM_FACTOR * timeout)

    def settled_at(self, extra_periods: int = 0) -> float:
        """When the latest burst of joins has settled, so that slices may move to the new members.

        A ring that has lost every owner waits longer, and longer still while an outage's survivors are
        returning. The absent ones' keys wait too, so a stream of joins delays it by at most a lease.
        """
        period = self.ring.obj.spec.settle_seconds if self.ring else 0
        longest = _MAX_SETTLE_FACTOR * period
        if self.ever_owned and self.starts_without_owners():
            former_owners = len(self.owned_counts) + len(self.last_identities)
            returning = self.has_survivors() and 0 < len(self.members) < former_owners
            least = _OWNERLESS_SETTLE_FACTOR * period
            period = _OUTAGE_SETTLE_FACTOR * period if returning else least
            longest = max(least, min(_MAX_SETTLE_FACTOR * period, self.spec.lease_duration_seconds))
        return min(self.last_join + period, self.first_join + longest + extra_periods * period)

    def restart_move_timeouts(self, now: float) -> None:
        """Restart the timeout of every move, because the members' reports could not be written."""
        self.moving_since = dict.fromkeys(self.moving_since, now)

    def ring_changed(self, ring: RingEntry | None) -> None:
        self.ring = ring
        if not self.by_load:
            self.costs.by_index.clear()

    def member_changed(self, before: MemberEntry | None, after: MemberEntry | None, now: float) -> None:
        if before and (after is None or after.obj.metadata.uid != before.obj.metadata.uid):
            for by_uid in (self.members, self.weights, self.inactive_members, self.backoffs):
                by_uid.pop(before.obj.metadata.uid, None)
            self._record_stop_deadline(before, now)
            self.health.member_changed(before.obj, None, now)
            self.deaths.member_removed(before, self.slices, now)
            owned = self.active_slices.get(before.obj.metadata.uid, ())
            self.failovers.owner_expired(owned, before.obj.status.lease_duration_seconds, now)
            before = None
        if after:
            uid = after.obj.metadata.uid
            if uid not in self.members:
                # Under a steady stream of joins, leave the planner time for a round before delaying it again.
                if now >= self.settled_at(extra_periods=1):
                    self.first_join = now
                    self.joins_began_without_owners = self.ever_owned and not self._has_live_owner()
                self.last_join = now
                if after.obj.spec.replaces:
                    self.last_rejoin = now
                if not self.members:
                    self.has_members_since = now
                self.deaths.member_joined(after)
            self.members[uid] = after
            if is_active(after):
                self.weights[uid] = after.obj.spec.weight
            else:
                self.weights.pop(uid, None)
                self.inactive_members[uid] = after
            self.health.member_changed(before.obj if before else None, after.obj, now)
            load = after.obj.status.load
            if load and self.by_load and (before is None or before.obj.status.load != load):
                self.costs.record(load, self.active_slices.get(uid, ()), now)

    def slice_changed(self, before: SliceEntry | None, after: SliceEntry | None, now: float) -> None:
        since = now
        self._track_crash_loop(before, after, now)
        if before:
            self._track_failover(before, after, now)
            began = self.moving_since.get(before.obj.spec.index, now)
            self._remove_slice(before)
            if after and _handoff_state(after.obj.status) == _handoff_state(before.obj.status):
                since = began  # Only a label or a pin has changed, so the timeout keeps running.
            elif after:
                self._update_backoff(before.obj.spec.index, before.obj.status, after.obj.status, began, now)
                self._record_call_off(before.obj.spec.index, before.obj.status, after.obj.status, began, now)
                self._count_move(before.obj.status, after.obj.status, now)
            else:
                for by_index in (self.costs.by_index, self.called_off_at, self.busy):
                    by_index.pop(before.obj.spec.index, None)
        if after:
            self._add_slice(after, since)

    def _has_live_owner(self) -> bool:
        return any(uid in self.members for uid in self.owned_counts)

    def _owns(self, uid: str, report: Report) -> bool:
        """The slice's name was checked when the report was stored, and it ends in the slice's index."""
        suffix = report.slice.rpartition("-")[2]
        vslice = self.slices.get(int(suffix)) if suffix.isdecimal() else None
        if vslice is None or not is_of_epoch(report, vslice):
            return False
        return vslice.obj.status.owner is not None and vslice.obj.status.owner.uid == uid

    def _count_holders(self, status: SliceStatus, change: int) -> None:
        for holder, counts in ((status.owner, self.owned_counts), (status.target, self.targeted_counts)):
            if holder:
                counts[holder.uid] = counts.get(holder.uid, 0) + change
                if not counts[holder.uid]:
                    del counts[holder.uid]
        if status.owner:
            self.health.slices_changed(status.owner.uid)

    def _track_crash_loop(self, before: SliceEntry | None, after: SliceEntry | None, now: float) -> None:
        if vslice := after or before:
            index = vslice.obj.spec.index
            old, new = before.obj.status if before else None, after.obj.status if after else None
            self.deaths.slice_changed(index, old, new, now)
            if new is None or new.crash_loop is None:
                self.recorded_at.pop(index, None)
            elif old is None or old.crash_loop != new.crash_loop:
                self.recorded_at[index] = now

    def _track_failover(self, before: SliceEntry, after: SliceEntry | None, now: float) -> None:
        old, new = before.obj.status.owner, after.obj.status.owner if after else None
        if old != new:
            failover = bool(old and new and not self.live_member(old))
            self.failovers.owner_changed(before.obj.spec.index, now, failover=failover)

    def _record_stop_deadline(self, member: MemberEntry, now: float) -> None:
        for uid in list(takewhile(lambda uid: self.stop_deadlines[uid] <= now, self.stop_deadlines)):
            del self.stop_deadlines[uid]
        self.stop_deadlines[member.obj.metadata.uid] = now + member.obj.status.lease_duration_seconds

    def _add_slice(self, vslice: SliceEntry, since: float) -> None:
        index, status = vslice.obj.spec.index, vslice.obj.status
        self.slices[index] = vslice
        self._count_holders(status, 1)
        self.ever_owned |= status.epoch > 0
        if vslice.obj.spec.pinned_to:
            self.pinned[index] = vslice
        if RETRY_ANNOTATION in vslice.obj.metadata.annotations:
            self.to_retry[index] = vslice
        if status.crash_loop:
            self.crash_loops[index] = vslice
        if status.phase in ("Warming", "Draining"):
            self.moving[index], self.moving_since[index] = vslice, since
        elif status.crash_loop:
            return
        elif status.owner is None:
            (self.pending if status.epoch or vslice.obj.spec.pinned_to else self.never_owned)[index] = vslice
            if status.last_identity:
                self.last_identities[status.last_identity] += 1
        else:
            self.active_slices.setdefault(status.owner.uid, {})[index] = vslice

    def _remove_slice(self, vslice: SliceEntry) -> None:
        index, status = vslice.obj.spec.index, vslice.obj.status
        if index in self.pending and status.last_identity:
            self.last_identities[status.last_identity] -= 1
            if not self.last_identities[status.last_identity]:
                del self.last_identities[status.last_identity]
        for by_index in (
            self.slices,
            self.never_owned,
            self.pending,
            self.moving,
            self.moving_since,
            self.pinned,
            self.crash_loops,
            self.to_retry,
        ):
            by_index.pop(index, None)
        self._count_holders(status, -1)
        if status.owner and status.phase == "Active" and not status.crash_loop:
            del self.active_slices[status.owner.uid][index]
            if not self.active_slices[status.owner.uid]:
                del self.active_slices[status.owner.uid]

    def _update_backoff(
        self, index: int, before: SliceStatus, after: SliceStatus, began: float, now: float
    ) -> None:
        """Back off a member that could not warm or open a slice, and reset the backoff once it can."""
        same_epoch = after.owner == before.owner and after.epoch == before.epoch
        if not same_epoch:
            # An owner may have closed the slice just before its move was called off.
            asked_until = self.called_off_at.get(index, -math.inf) + self.spec.drain_timeout_seconds
            if before.owner and before.phase != "Draining" and now >= asked_until:
                self._back_off(before.owner, now)  # The owner released the slice without being asked.
        elif before.phase == "Warming" and before.target:
            if after.phase == "Draining":
                if self.backoffs.get(before.target.uid, Backoff(now, 0)).until <= now:
                    self.backoffs.pop(before.target.uid, None)
            elif now >= self.warm_deadline(before.target, began):
                self._back_off(before.target, now)

    def _record_call_off(
        self, index: int, before: SliceStatus, after: SliceStatus, began: float, now: float
    ) -> None:
        if after.owner != before.owner or after.epoch != before.epoch:
            self.called_off_at.pop(index, None)
            self.busy.pop(index, None)
        elif before.phase == "Draining" and after.phase == "Active":
            self.called_off_at[index] = now
            if now >= began + self.spec.balance_timeout_seconds:
                self.busy.pop(index, None)
                self.busy[index] = None

    def _count_move(self, before: SliceStatus, after: SliceStatus, now: float) -> None:
        if self.by_load and after.phase == "Warming" and is_active(self.live_member(before.owner)):
            while self.move_times and self.move_times[0] + CHURN_WINDOW_SECONDS <= now:
                self.move_times.popleft()
            self.move_times.append(now)

    def _back_off(self, holder: Holder, now: float) -> None:
        last = self.backoffs.get(holder.uid)
        if is_active(self.live_member(holder)) and (last is None or last.until <= now):
            seconds = min(2 * last.seconds, MAX_BACKOFF_SECONDS) if last else FIRST_BACKOFF_SECONDS
            self.backoffs[holder.uid] = Backoff(now + seconds, seconds)


def _handoff_state(status: SliceStatus) -> tuple[object, ...]:
    return status.phase, status.epoch, status.target, status.deferrable
