"""A member's side of the protocol: slices as its watch shows them in, tenures and reports out.

Feed it with `register`, `observe`, `forget`, `lose` and `leave`. Call `advance` after any of those, after
a store's progress, when work or a write ends on a draining tenure, and at `wake_at`.
"""

import math
from dataclasses import dataclass
from typing import Protocol

from vnodeslice._api.hashing import parse_bound
from vnodeslice._api.kinds import LoadReport, Report, Ring, RingSpec, SlicePhase, VirtualNodeSlice
from vnodeslice._core.gate import Gate, Stage, Tenure
from vnodeslice._core.intake import Intake, Way
from vnodeslice._core.lease import Lease, Reports
from vnodeslice._core.ranges import Range
from vnodeslice._core.store import Store

LEAVE_WARMING_SECONDS = 10.0


class Listener(Protocol):
    def opened(self, tenure: Tenure, now: float) -> None: ...

    def closed(self, tenure: Tenure, now: float) -> None:
        """The last chance to add to the tenure's debts."""

    def released(self, tenure: Tenure, now: float) -> None: ...


@dataclass(frozen=True, slots=True)
class View:
    """What the watch last showed of a slice."""

    range: Range
    epoch: int
    phase: SlicePhase
    owned: bool
    targeted: bool
    since: float  # when this phase was first seen


class Membership:
    def __init__(self, *, shutdown_timeout: float = 25.0) -> None:
        self.gate = Gate()
        self.listeners: list[Listener] = []
        self.spec = RingSpec()
        self.ring_uid = ""
        self.uid = ""  # the registration's, while there is one
        self.shown: dict[str, View] = {}
        self.tenures: dict[str, Tenure] = {}
        self.leaving = False
        self.give_up_at = math.inf
        self._shutdown_timeout = shutdown_timeout
        self._close_all_at = math.inf
        self._stores: list[Store] = []
        self._closed_epochs: dict[str, int] = {}
        self._unproved: dict[Tenure, float] = {}  # with the time of the demand
        self._warming: dict[str, Report] = {}
        self._intake = Intake()
        self._released: dict[str, Report] = {}
        self._load: LoadReport | None = None
        self._load_at = -math.inf
        self._kept: dict[str, Range] = {}
        self._spare: dict[str, Range] = {}  # cached for a lost registration, in the hope of getting it back
        self._spare_until = math.inf

    # The safety and liveness rules.

    def may_open(self, name: str, epoch: int) -> bool:
        """Rule 3: a closed epoch is never reopened, whatever a lagging watch replays."""
        return epoch > self._closed_epochs.get(name, -1)

    def barrier_passed(self, tenure: Tenure) -> bool:
        """Rule 6: every informer holds the slice as fresh as a read begun after the grant."""
        return all(store.is_fresh(tenure.range) for store in self._stores)

    @property
    def stopped(self) -> bool:
        """Rule 3: `stopped` is said only once every tenure is released. None begins while leaving."""
        return self.leaving and not self.tenures

    def must_exit(self, now: float) -> bool:
        """Rule 4: whether work has outlasted the deadline or the shutdown. Any thread may ask."""
        return self.gate.overdue(now) or (self.gate.working and now >= self.give_up_at)

    def may_heartbeat(self, last_advance: float, now: float) -> bool:
        """A member whose event loop has stalled lets its lease run out. Any thread may ask."""
        return now - last_advance < self.spec.warm_timeout_seconds

    # Input.

    def add_store(self, store: Store, now: float) -> None:
        """Open slices admit no new work until the newcomer has passed the barrier too."""
        self._stores.append(store)
        for span in self._kept.values():
            store.keep(span, now)
        for tenure in self.tenures.values():
            if tenure.stage is not Stage.DRAINING:
                store.demand(tenure.range, now)
                self._unproved[tenure] = now
        self._update_block()

    def set_ring(self, ring: Ring) -> None:
        """Another uid, which only a member without tenures may bring, empties the caches."""
        if ring.metadata.uid != self.ring_uid:
            if self.tenures:
                raise RuntimeError("the ring cannot change while slices of the old one are held")
            self._spare.clear()
            for name in list(self._kept):
                self._keep(name, None, 0.0)
            for store in self._stores:
                if store.sharded:
                    store.gap()
        self.ring_uid = ring.metadata.uid
        self.spec = ring.spec
        self.gate.drain_timeout = ring.spec.drain_timeout_seconds

    def register(self, uid: str, lease: Lease, now: float) -> None:
        if self.tenures:
            raise RuntimeError("cannot register while slices of the last registration are held")
        self.uid = uid
        self.gate.lease = lease
        self._closed_epochs.clear()  # they were another uid's, and a wiped etcd starts its epochs again
        self._spare_until = now + self.spec.warm_timeout_seconds

    def lose(self, now: float) -> None:
        """The registration is gone or evicted: stop all work. Register anew once `tenures` is empty."""
        self.uid = ""
        self._load = None
        self.gate.meter.ask(None, now)
        self._spare = dict(self._kept)
        self._spare_until = math.inf
        names = list(self.shown)
        self.shown.clear()
        for name in names:
            self._sync(name, now)

    def leave(self, now: float, *, at_once: bool = False) -> None:
        """Go on working while successors warm, but not for long."""
        if not self.leaving:
            self.leaving = True
            self._close_all_at = now + min(LEAVE_WARMING_SECONDS, 0.4 * self._shutdown_timeout)
            self.gate.cancel_all_at = now + 0.8 * self._shutdown_timeout
            self.give_up_at = now + self._shutdown_timeout
            for name in list(self.shown):
                self._sync(name, now)
        if at_once:
            self._close_all_at = now
            self.gate.cancel_all_at = min(self.gate.cancel_all_at, now)

    def observe(self, shown: VirtualNodeSlice, now: float) -> None:
        name, status = shown.metadata.name, shown.status
        old = self.shown.get(name)
        if not self.uid or (old is not None and status.epoch < old.epoch):
            return
        self.shown[name] = View(
            range=Range(parse_bound(shown.spec.start), parse_bound(shown.spec.end)),
            epoch=status.epoch,
            phase=status.phase,
            owned=status.owner is not None and status.owner.uid == self.uid,
            targeted=status.target is not None and status.target.uid == self.uid,
            since=old.since if old is not None and old.phase == status.phase else now,
        )
        self._sync(name, now, paused_since=old.since if old and old.phase == "Draining" else now)

    def forget(self, last_shown: VirtualNodeSlice, now: float) -> None:
        """The slice has left the watch: this member is neither its owner nor its target."""
        name = last_shown.metadata.name
        if name in self.shown and last_shown.status.epoch >= self.shown[name].epoch:
            del self.shown[name]
            self._sync(name, now)

    def advance(self, now: float) -> None:
        # With the lease in doubt nothing is worked on, so waiting for successors would gain nothing.
        if self.leaving and (now >= self._close_all_at or not self.gate.in_time(now)):
            for tenure in list(self.tenures.values()):
                self._close(tenure, now, "the member is leaving")
        for tenure, demanded_at in list(self._unproved.items()):
            if self.barrier_passed(tenure):
                self._open(tenure, now)
            elif now - demanded_at >= self.spec.warm_timeout_seconds:
                self._close(tenure, now, "its caches could not be filled within the warm timeout")
        self._update_block()
        for tenure in self.gate.advance(now):
            del self.tenures[tenure.slice]
            self._closed_epochs[tenure.slice] = tenure.epoch
            for store in self._stores:
                store.release(tenure.range)
            for listener in self.listeners:
                listener.released(tenure, now)
            self._sync(tenure.slice, now)
        if now >= self._spare_until:
            names, self._spare, self._spare_until = list(self._spare), {}, math.inf
            for name in names:
                self._sync(name, now)
        if now >= self.gate.meter.due_at:
            self._load, self._load_at = self.gate.meter.report(now, self._count_objects), now
        self._intake.advance(
            now,
            self._warming,
            is_warm=self._is_warm,
            way=self._way,
            proofs_need_lists=any(store.proofs_need_lists for store in self._stores),
            warm_timeout=self.spec.warm_timeout_seconds,
        )
        if self._intake.at_barrier:
            for store in self._stores:
                store.expect_demands(now, more=self._intake.coming)

    # Output.

    def reports(self) -> Reports:
        """What heartbeats should say now. A report stays until the watch shows its effect."""
        ready = tuple(self._warming[name] for name in self._intake.called if self._is_warm(name))
        return Reports(ready, tuple(self._released.values()), self.stopped, self._load, self._load_at)

    def longest_at_barrier(self, since: float) -> Tenure | None:
        """The tenure that has waited longest at the barrier, if it has since that time."""
        return next((tenure for tenure, began in self._unproved.items() if began <= since), None)

    def wake_at(self, now: float) -> float:
        times = [
            self._close_all_at,
            self.give_up_at,
            self._spare_until,
            self._intake.wake_at,
            self.gate.meter.due_at,
        ]
        if self._unproved:
            times.append(min(self._unproved.values()) + self.spec.warm_timeout_seconds)
        return min(self.gate.wake_at(now), min((time for time in times if time > now), default=math.inf))

    # Bringing one slice's tenure, reports and caches in line with its view.

    def _sync(self, name: str, now: float, paused_since: float | None = None) -> None:
        view, tenure = self.shown.get(name), self.tenures.get(name)
        if tenure is not None:
            if view is None or not view.owned or view.epoch != tenure.epoch:
                self._close(tenure, now, "it is no longer this member's", revoke=True)
            elif view.phase == "Draining":
                self._close(tenure, now, "it is being handed over")
        elif view is not None and view.owned and self.may_open(name, view.epoch):
            if view.phase == "Draining" or self.leaving or self.gate.tenures.overlapping(view.range):
                self._closed_epochs[name] = view.epoch
            else:
                tenure = self._grant(name, view, now, now if paused_since is None else paused_since)

        self._released.pop(name, None)
        self._warming.pop(name, None)
        wanted = tenure.range if tenure is not None else None
        if view is not None and tenure is None:
            if view.owned:
                self._released[name] = Report(slice=name, epoch=view.epoch)
            elif view.targeted and not self.leaving:
                wanted = view.range
                if view.phase == "Warming":
                    self._warming[name] = Report(slice=name, epoch=view.epoch)
        if name not in self._warming:
            self._intake.called.pop(name, None)
        if wanted is not None and self.uid:
            self._spare.pop(name, None)
        self._keep(name, wanted or self._spare.get(name), now)

    def _keep(self, name: str, span: Range | None, now: float) -> None:
        old = self._kept.get(name)
        if old == span:
            return
        for store in self._stores:
            if old is not None:
                store.drop(old)
            if span is not None:
                store.keep(span, now)
        if span is None:
            del self._kept[name]
        else:
            self._kept[name] = span

    def _grant(self, name: str, view: View, now: float, paused_since: float) -> Tenure:
        tenure = self.tenures[name] = Tenure(name, view.range, view.epoch, paused_since)
        self.gate.tenures.add(view.range, tenure)
        self._keep(name, view.range, now)
        for store in self._stores:
            store.demand(view.range, now)
        self._unproved[tenure] = now
        return tenure

    def _open(self, tenure: Tenure, now: float) -> None:
        del self._unproved[tenure]
        if tenure.stage is Stage.OPENING:
            tenure.stage = Stage.OPEN
            self.gate.meter.open(tenure.slice, tenure.epoch, now)
            for listener in self.listeners:
                listener.opened(tenure, now)
        for store in list(self._stores):
            store.open(tenure.range)

    def _close(self, tenure: Tenure, now: float, why: str, *, revoke: bool = False) -> None:
        # A tenure that some store has not proved may take no last call.
        if self._unproved.pop(tenure, None) is not None or revoke:
            self.gate.revoke_tenure(tenure, f"slice {tenure.slice} is closed: {why}")
        if tenure.stage is Stage.DRAINING:
            return
        self.gate.close(tenure, now, why)
        for store in self._stores:
            store.close(tenure.range)
        for listener in self.listeners:
            listener.closed(tenure, now)

    def _count_objects(self, name: str) -> int:
        start = self.tenures[name].range.start
        segments = (store.cache.segments.at(start) for store in self._stores if store.sharded)
        return sum(len(segment.entries) for segment in segments if segment is not None)

    def _is_warm(self, name: str) -> bool:
        return all(store.is_warm(self.shown[name].range) for store in self._stores)

    def _way(self, name: str) -> Way:
        if self.tenures.get(name) in self._unproved:
            return Way.AT_BARRIER
        view = self.shown.get(name)
        if view is None or not view.targeted:
            return Way.OVER
        return Way.DRAINING if view.phase == "Draining" else Way.CALLED

    def _update_block(self) -> None:
        waiting = any(tenure.stage is Stage.OPEN for tenure in self._unproved)
        self.gate.blocked = "a new informer is filling its cache" if waiting else ""
