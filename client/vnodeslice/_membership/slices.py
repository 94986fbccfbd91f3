"""Tracks the slices that a member owns or is warming: which to cache, open and close, and what to report.

This is the part of the state machine that deals with single slices.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import replace

from vnodeslice._api.hashing import parse_bound
from vnodeslice._api.kinds import LoadReport, Report, Ring, RingSpec, SlicePhase, VirtualNodeSlice
from vnodeslice._api.ranges import Range
from vnodeslice._informer.store import InformerStore
from vnodeslice._membership.actions import (
    Action,
    CancelWork,
    MoveDeferred,
    SliceClosed,
    SliceOpened,
    SliceReleased,
)
from vnodeslice._membership.barrier import Barrier
from vnodeslice._membership.deferred_move import FIRST_PAUSE_SECONDS
from vnodeslice._membership.gate import Gate, Ownership, Stage
from vnodeslice._membership.handoff_batcher import HandoffBatcher, Progress
from vnodeslice._membership.heartbeats import Reports
from vnodeslice._membership.lease import Lease

LEAVE_WARMING_SECONDS = 10.0
_HANDED_OVER = "it is being handed over"


@dataclass(frozen=True, slots=True)
class ObservedSlice:
    """A slice as the watch last showed it."""

    range: Range
    epoch: int
    phase: SlicePhase
    owned: bool
    targeted: bool
    since: float  # The slice was first seen in this phase at this time.
    deferrable: bool  # It is draining only for balance, so its work must not be cancelled.


class SliceTracker:
    def __init__(self, *, shutdown_timeout: float = 25.0) -> None:
        self.gate = Gate()
        self.barrier = Barrier()
        self.deletion_checks: list[Callable[[Ownership], bool]] = []
        """Each work queue says here whether a deletion in that slice is waiting for a worker."""
        self.spec = RingSpec()
        self.ring_uid = ""
        self.uid = ""  # This is the Member's uid, or empty while there is no registration.
        self.observed: dict[str, ObservedSlice] = {}
        self.leaving = False
        self._shutdown_timeout = shutdown_timeout
        self._close_all_at = math.inf
        self._actions: list[Action] = []
        self._may_release = False  # A close has been announced since the last `advance`.
        self._stores = self.barrier.stores
        self._advanced_at = -math.inf
        self._warming: dict[str, Report] = {}
        self._batcher = HandoffBatcher()
        self._released: dict[str, Report] = {}
        self._load: LoadReport | None = None
        self._load_at = -math.inf
        self._cached: dict[str, Range] = {}
        self._retained: dict[str, Range] = {}  # These stay cached after a lost lease, as they may return.
        self._retained_until = math.inf

    @property
    def stopped(self) -> bool:
        """Whether a leaving member has released all its slices. It accepts no new ones."""
        return self.leaving and not self.gate.owned

    def add_store(self, store: InformerStore, now: float, *, late: bool = False) -> None:
        """Add an informer's store. A late one holds up no work but that which reads it."""
        for span in self._cached.values():
            store.keep(span, now)
        self.barrier.add_store(store, list(self.gate.owned.values()), now, late=late)

    def set_ring(self, ring: Ring) -> None:
        """A Ring with another uid empties the caches. The member must own no slice at that point."""
        if ring.metadata.uid != self.ring_uid:
            if self.gate.owned:
                raise RuntimeError("the ring cannot change while slices of the old one are held")
            self._retained.clear()
            for name in list(self._cached):
                self._cache(name, None, 0.0)
            for store in self._stores:
                if store.sharded:
                    store.gap()
        self.ring_uid = ring.metadata.uid
        self.spec = ring.spec
        self.gate.set_drain_timeout(ring.spec.drain_timeout_seconds)

    def set_timeouts(self, *, warm: int, drain: int) -> None:
        if (warm, drain) != (self.spec.warm_timeout_seconds, self.spec.drain_timeout_seconds):
            self.spec = replace(self.spec, warm_timeout_seconds=warm, drain_timeout_seconds=drain)
            self.gate.set_drain_timeout(drain)

    def register(self, uid: str, lease: Lease, now: float) -> None:
        if self.gate.owned:
            raise RuntimeError("cannot register while slices of the last registration are held")
        self.uid = uid
        self.gate.register(lease)
        self._retained_until = now + self.spec.warm_timeout_seconds

    def lose(self, now: float) -> None:
        """Stop all work, because the registration is gone or evicted."""
        self.uid = ""
        self._load = None
        self.gate.meter.schedule(None, now)
        self._retained = dict(self._cached)
        self._retained_until = math.inf
        names = list(self.observed)
        self.observed.clear()
        for name in names:
            self._sync(name, now)

    def leave(self, now: float, *, at_once: bool = False) -> None:
        """Keep working for a limited time while the successors warm their caches, unless `at_once` is set."""
        timeout = self._shutdown_timeout
        warming = 0.0 if at_once else min(LEAVE_WARMING_SECONDS, 0.4 * timeout)
        self._close_all_at = min(self._close_all_at, now + warming)
        self.gate.shut_down(cancel_at=now if at_once else now + 0.8 * timeout, give_up_at=now + timeout)
        if not self.leaving:
            self.leaving = True
            for name in list(self.observed):
                self._sync(name, now)

    def observe(self, vslice: VirtualNodeSlice, now: float) -> None:
        name, status = vslice.metadata.name, vslice.status
        old = self.observed.get(name)
        if not self.uid or (old is not None and status.epoch < old.epoch):
            return
        self.observed[name] = ObservedSlice(
            range=Range(parse_bound(vslice.spec.start), parse_bound(vslice.spec.end)),
            epoch=status.epoch,
            phase=status.phase,
            owned=status.owner is not None and status.owner.uid == self.uid,
            targeted=status.target is not None and status.target.uid == self.uid,
            since=old.since if old is not None and old.phase == status.phase else now,
            deferrable=status.deferrable,
        )
        self._sync(name, now, paused_since=_paused_since(old, now))

    def forget(self, vslice: VirtualNodeSlice, now: float) -> None:
        """The slice has left the watch, so this member is neither its owner nor its target."""
        name = vslice.metadata.name
        if name in self.observed and vslice.status.epoch >= self.observed[name].epoch:
            del self.observed[name]
            # Only a lost lease takes a slice without a release. The heartbeat that says so may come later.
            if ownership := self.gate.owned.get(name):
                self._retained[name] = ownership.range
                self._retained_until = now + self.spec.warm_timeout_seconds
            self._sync(name, now)

    def advance(self, now: float) -> None:
        gate, self._may_release, self._advanced_at = self.gate, False, now
        # Without a renewed lease no work runs, so waiting for the successors would gain nothing.
        if self.leaving and (now >= self._close_all_at or not gate.in_time(now)):
            for ownership in gate.owned.values():
                self._close(ownership, now, "the member is leaving")
        self._advance_barrier(now)
        for ownership in gate.idle_moves(now):
            if not any(has_deletions(ownership) for has_deletions in self.deletion_checks):
                self._close(ownership, now, _HANDED_OVER)
        for ownership in gate.advance(now):
            self.barrier.release(ownership)
            self._actions.append(SliceReleased(ownership))
            self._sync(ownership.slice, now)
        if now >= self._retained_until:
            names, self._retained, self._retained_until = list(self._retained), {}, math.inf
            for name in names:
                self._sync(name, now)
        if now >= gate.meter.due_at:
            self._load, self._load_at = gate.meter.report(now, self._count_objects), now
        self._batcher.advance(
            now,
            self._warming,
            is_warm=self._is_warm,
            progress=self._progress,
            proofs_need_lists=any(store.proofs_need_lists for store in self._stores),
            warm_timeout=self.spec.warm_timeout_seconds,
        )
        if self._batcher.at_barrier:
            for store in self._stores:
                store.expect_grants(now, more=self._batcher.grants_pending)

    def take_actions(self) -> list[Action]:
        """A closed slice is released only after its SliceClosed was taken, so no queued deletion is lost."""
        actions, self._actions = self._actions, []
        for action in actions:
            if isinstance(action, SliceClosed):
                self.gate.allow_release(action.ownership)
                self._may_release = True
        return [*map(CancelWork, self.gate.take_revoked()), *actions]

    def reports(self) -> Reports:
        """Return what heartbeats should say now. A report stays until the watch shows its effect."""
        ready = tuple(self._warming[name] for name in self._batcher.requested if self._is_warm(name))
        return Reports(ready, tuple(self._released.values()), self.stopped, self._load, self._load_at)

    def is_warming_slowly(self, now: float) -> bool:
        """Whether a list for arriving slices is making progress, but may outlast the warm timeout."""
        timeout = self.spec.warm_timeout_seconds
        slow = any(now - self.observed[name].since >= timeout / 4 for name in self._warming)
        return slow and self.barrier.listing_since(now - timeout / 2)

    def wake_at(self, now: float) -> float:
        if self._may_release:
            return now
        times = [self._close_all_at, self._retained_until, self._batcher.wake_at, self.gate.meter.due_at]
        times += (self._warm_timeout_at(ownership) for ownership in islice(self.barrier.waiting, 1))
        return min(self.gate.wake_at(now), min((time for time in times if time > now), default=math.inf))

    def _advance_barrier(self, now: float) -> None:
        self._actions += self.barrier.advance(now)
        for ownership in list(self.barrier.waiting):
            if self.barrier.passed(ownership, now):
                self.gate.open(ownership, now)
                self._actions += [SliceOpened(ownership), *self.barrier.open(ownership)]
            elif now >= self._warm_timeout_at(ownership):
                self._close(ownership, now, "its caches could not be filled within the warm timeout")

    def _warm_timeout_at(self, ownership: Ownership) -> float:
        return self.barrier.stalled_since(ownership) + self.spec.warm_timeout_seconds

    def _drain(self, ownership: Ownership, vslice: ObservedSlice, now: float) -> None:
        if not vslice.deferrable or self.leaving or ownership.stage is not Stage.OPEN:
            self._close(ownership, now, _HANDED_OVER)
        elif ownership.move is None:
            self.gate.defer_move(ownership, now)
            self._actions.append(MoveDeferred(ownership))

    def _sync(self, name: str, now: float, paused_since: float | None = None) -> None:
        """Bring one slice's ownership, reports and caches in line with what the watch last showed."""
        vslice, ownership = self.observed.get(name), self.gate.owned.get(name)
        if ownership is not None:
            if vslice is None or not vslice.owned or vslice.epoch != ownership.epoch:
                self._close(ownership, now, "it is no longer this member's", revoke=True)
            elif vslice.phase == "Draining":
                self._drain(ownership, vslice, now)
            else:
                self.gate.call_off_move(ownership)
        elif vslice is not None and vslice.owned and self.gate.may_open(name, vslice.epoch):
            if vslice.phase == "Draining" or self.leaving or self.gate.ownerships.overlapping(vslice.range):
                self.gate.decline(name, vslice.epoch)
            else:
                ownership = self._grant(name, vslice, now, now if paused_since is None else paused_since)

        self._released.pop(name, None)
        self._warming.pop(name, None)
        wanted = ownership.range if ownership is not None else None
        if vslice is not None and ownership is None:
            if vslice.owned:
                self._released[name] = Report(slice=name, epoch=vslice.epoch)
            elif vslice.targeted and not self.leaving:
                wanted = vslice.range
                if vslice.phase == "Warming":
                    self._warming[name] = Report(slice=name, epoch=vslice.epoch)
        if name not in self._warming:
            self._batcher.withdraw(name)
        if wanted is not None and vslice is not None:
            self._retained.pop(name, None)
        self._cache(name, wanted or self._retained.get(name), now)

    def _cache(self, name: str, span: Range | None, now: float) -> None:
        old = self._cached.get(name)
        if old == span:
            return
        for store in self._stores:
            if old is not None:
                store.drop(old)
            if span is not None:
                store.keep(span, now)
        if span is None:
            del self._cached[name]
        else:
            self._cached[name] = span

    def _grant(self, name: str, vslice: ObservedSlice, now: float, paused_since: float) -> Ownership:
        ownership = Ownership(name, vslice.range, vslice.epoch, paused_since)
        self.gate.grant(ownership)
        self._cache(name, vslice.range, now)
        self.barrier.grant(ownership, now)
        return ownership

    def _close(self, ownership: Ownership, now: float, why: str, *, revoke: bool = False) -> None:
        # If some informer has not passed the barrier, not even a final delete may run.
        if ownership.stage is Stage.OPENING or revoke:
            self.gate.revoke_all(ownership, f"slice {ownership.slice} is closed: {why}")
        if ownership.stage is Stage.DRAINING:
            return
        self.gate.close(ownership, now, why)
        self.barrier.close(ownership)
        self._actions.append(SliceClosed(ownership))

    def _count_objects(self, name: str) -> int:
        start = self.gate.owned[name].range.start
        segments = (store.cache.segments.at(start) for store in self._stores if store.sharded)
        return sum(len(segment.entries) for segment in segments if segment is not None)

    def _is_warm(self, name: str) -> bool:
        vslice = self.observed[name]
        return self.barrier.is_warm(vslice.range, self._advanced_at - vslice.since)

    def _progress(self, name: str) -> Progress:
        if self.gate.owned.get(name) in self.barrier.waiting:
            return Progress.AT_BARRIER
        vslice = self.observed.get(name)
        if vslice is None or not vslice.targeted:
            return Progress.DONE
        return Progress.DRAINING if vslice.phase == "Draining" else Progress.REQUESTED


def _paused_since(before_grant: ObservedSlice | None, now: float) -> float:
    """When the last owner stopped work. One that deferred the move for long worked until about now."""
    if before_grant is None or before_grant.phase != "Draining":
        return now
    deferred = before_grant.deferrable and now - before_grant.since > FIRST_PAUSE_SECONDS
    return now if deferred else before_grant.since
