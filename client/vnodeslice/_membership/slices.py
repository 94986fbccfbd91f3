"""Tracks the slices that a member owns or is warming: which to cache, open and close, and what to report.

This is the part of the state machine that deals with single slices.
"""

import math
from dataclasses import dataclass

from vnodeslice._api.hashing import parse_bound
from vnodeslice._api.kinds import LoadReport, Report, Ring, RingSpec, SlicePhase, VirtualNodeSlice
from vnodeslice._api.ranges import Range
from vnodeslice._informer.store import InformerStore
from vnodeslice._membership.actions import (
    Action,
    CancelWork,
    OpenStore,
    SliceClosed,
    SliceOpened,
    SliceReleased,
)
from vnodeslice._membership.gate import Gate, Ownership, Stage
from vnodeslice._membership.handoff_batcher import HandoffBatcher, Progress
from vnodeslice._membership.heartbeats import Reports
from vnodeslice._membership.lease import Lease

LEAVE_WARMING_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class ObservedSlice:
    """A slice as the watch last showed it."""

    range: Range
    epoch: int
    phase: SlicePhase
    owned: bool
    targeted: bool
    since: float  # The slice was first seen in this phase at this time.


class SliceTracker:
    def __init__(self, *, shutdown_timeout: float = 25.0) -> None:
        self.gate = Gate()
        self.spec = RingSpec()
        self.ring_uid = ""
        self.uid = ""  # This is the Member's uid, or empty while there is no registration.
        self.observed: dict[str, ObservedSlice] = {}
        self.leaving = False
        self._shutdown_timeout = shutdown_timeout
        self._close_all_at = math.inf
        self._actions: list[Action] = []
        self._may_release = False  # A close has been announced since the last `advance`.
        self._stores: list[InformerStore] = []
        self._at_barrier: dict[Ownership, float] = {}  # Each value is the time when the wait began.
        self._warming: dict[str, Report] = {}
        self._batcher = HandoffBatcher()
        self._released: dict[str, Report] = {}
        self._load: LoadReport | None = None
        self._load_at = -math.inf
        self._cached: dict[str, Range] = {}
        self._retained: dict[str, Range] = {}  # These stay cached after a lost lease, as they may return.
        self._retained_until = math.inf

    def barrier_passed(self, ownership: Ownership) -> bool:
        """Whether every informer's cache of the slice is proven fresh; see safety rule 6."""
        return all(store.is_fresh(ownership.range) for store in self._stores)

    @property
    def stopped(self) -> bool:
        """Whether a leaving member has released all its slices. It accepts no new ones."""
        return self.leaving and not self.gate.owned

    def add_store(self, store: InformerStore, now: float) -> None:
        """Add an informer's store. Open slices admit no new work until it has passed the barrier too."""
        self._stores.append(store)
        for span in self._cached.values():
            store.keep(span, now)
        for ownership in self.gate.owned.values():
            if ownership.stage is not Stage.DRAINING:
                store.require_fresh(ownership.range, now)
                self._at_barrier[ownership] = now
        self._update_block()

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
        )
        self._sync(name, now, paused_since=old.since if old and old.phase == "Draining" else now)

    def forget(self, vslice: VirtualNodeSlice, now: float) -> None:
        """The slice has left the watch, so this member is neither its owner nor its target."""
        name = vslice.metadata.name
        if name in self.observed and vslice.status.epoch >= self.observed[name].epoch:
            del self.observed[name]
            self._sync(name, now)

    def advance(self, now: float) -> None:
        gate, self._may_release = self.gate, False
        # Without a renewed lease no work runs, so waiting for the successors would gain nothing.
        if self.leaving and (now >= self._close_all_at or not gate.in_time(now)):
            for ownership in gate.owned.values():
                self._close(ownership, now, "the member is leaving")
        for ownership, since in list(self._at_barrier.items()):
            if self.barrier_passed(ownership):
                self._open(ownership, now)
            elif now - since >= self.spec.warm_timeout_seconds:
                self._close(ownership, now, "its caches could not be filled within the warm timeout")
        self._update_block()
        for ownership in gate.advance(now):
            for store in self._stores:
                store.release(ownership.range)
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

    def longest_at_barrier(self, since: float) -> Ownership | None:
        """Return the slice that has waited longest at the barrier, if it has waited since that time."""
        return next((ownership for ownership, began in self._at_barrier.items() if began <= since), None)

    def wake_at(self, now: float) -> float:
        if self._may_release:
            return now
        times = [self._close_all_at, self._retained_until, self._batcher.wake_at, self.gate.meter.due_at]
        if self._at_barrier:
            times.append(min(self._at_barrier.values()) + self.spec.warm_timeout_seconds)
        return min(self.gate.wake_at(now), min((time for time in times if time > now), default=math.inf))

    def _sync(self, name: str, now: float, paused_since: float | None = None) -> None:
        """Bring one slice's ownership, reports and caches in line with what the watch last showed."""
        vslice, ownership = self.observed.get(name), self.gate.owned.get(name)
        if ownership is not None:
            if vslice is None or not vslice.owned or vslice.epoch != ownership.epoch:
                self._close(ownership, now, "it is no longer this member's", revoke=True)
            elif vslice.phase == "Draining":
                self._close(ownership, now, "it is being handed over")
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
        if wanted is not None and self.uid:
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
        for store in self._stores:
            store.require_fresh(vslice.range, now)
        self._at_barrier[ownership] = now
        return ownership

    def _open(self, ownership: Ownership, now: float) -> None:
        del self._at_barrier[ownership]
        for store in self._stores:
            store.make_readable(ownership.range)
        if ownership.stage is Stage.OPENING:
            self.gate.open(ownership, now)
            self._actions.append(SliceOpened(ownership))
        self._actions += [OpenStore(store, ownership.range) for store in self._stores]

    def _close(self, ownership: Ownership, now: float, why: str, *, revoke: bool = False) -> None:
        # If some informer has not passed the barrier, not even a final delete may run.
        if self._at_barrier.pop(ownership, None) is not None or revoke:
            self.gate.revoke_all(ownership, f"slice {ownership.slice} is closed: {why}")
        if ownership.stage is Stage.DRAINING:
            return
        self.gate.close(ownership, now, why)
        for store in self._stores:
            store.close(ownership.range)
        self._actions.append(SliceClosed(ownership))

    def _count_objects(self, name: str) -> int:
        start = self.gate.owned[name].range.start
        segments = (store.cache.segments.at(start) for store in self._stores if store.sharded)
        return sum(len(segment.entries) for segment in segments if segment is not None)

    def _is_warm(self, name: str) -> bool:
        return all(store.is_warm(self.observed[name].range) for store in self._stores)

    def _progress(self, name: str) -> Progress:
        if self.gate.owned.get(name) in self._at_barrier:
            return Progress.AT_BARRIER
        vslice = self.observed.get(name)
        if vslice is None or not vslice.targeted:
            return Progress.DONE
        return Progress.DRAINING if vslice.phase == "Draining" else Progress.REQUESTED

    def _update_block(self) -> None:
        waiting = any(ownership.stage is Stage.OPEN for ownership in self._at_barrier)
        self.gate.block("a new informer is filling its cache" if waiting else "")
