"""The gate, through which all work and every gated write must pass.

An ownership is this member's possession of one slice in one epoch. Its stage never goes back:

    OPENING ── barrier passed ──► OPEN ── closed ──► DRAINING ── all work has ended ──► RELEASED
       └───────────────────── closed ──────────────────┘

A slice that is draining only for balance stays OPEN, with a `move`, until none of its work runs.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum

from vnodeslice._api.ranges import Range, RangeMap
from vnodeslice._kube.errors import VnodesliceError
from vnodeslice._membership.deferred_move import DeferredMove
from vnodeslice._membership.lease import Lease
from vnodeslice._membership.load_meter import LoadMeter, Usage

MAX_WRITE_SECONDS = 10.0
MIN_WRITE_SECONDS = 0.05
LEASE_NOT_RENEWED = "the lease has not been renewed in time"


class NotOwned(VnodesliceError):
    """This member may not work on the key now. The message says why."""

    def __init__(self, *args: object, paused: bool = False) -> None:
        super().__init__(*args)
        self.paused = paused
        """Whether the key's slice is this member's all the same, so that work may be allowed again soon."""


class Stage(Enum):
    OPENING = "opening"
    OPEN = "open"
    DRAINING = "draining"
    RELEASED = "released"


@dataclass(eq=False, slots=True)
class Ownership:
    slice: str
    range: Range
    epoch: int
    paused_since: float  # The previous owner stopped work at this time, as far as this member can tell.
    stage: Stage = Stage.OPENING
    closed_at: float = math.inf
    closed_because: str = ""
    revoked: bool = False  # Running work is cancelled, and is not allowed to finish.
    close_announced: bool = False  # The work queues have had the chance to add to `pending_deletes`.
    pending_deletes: int = 0  # So many queued deletions must still be reconciled before the release.
    move: DeferredMove | None = None  # This is set while the open slice is draining only for balance.
    holds: "dict[Hold, None]" = field(default_factory=dict)
    writes: "dict[PendingWrite, None]" = field(default_factory=dict)

    @property
    def draining(self) -> bool:
        return self.move is not None or self.stage in (Stage.DRAINING, Stage.RELEASED)

    @property
    def asks_work_to_stop(self) -> bool:
        """Whether work that began now would be asked to stop early, for a deferred move."""
        return self.move is not None and not self.move.blocked

    @property
    def paused(self) -> bool:
        """Whether the open slice admits no new work for a moment, in order to move."""
        return self.move is not None and self.move.paused

    @property
    def closed_message(self) -> str:
        return f"slice {self.slice} is closed: {self.closed_because}"


@dataclass(eq=False, slots=True)
class Hold:
    """One running handler, daemon, singleton or `hold` block."""

    ownership: Ownership
    usage: Usage
    began: float
    daemon: bool = False  # It may run for ever, so it is told to stop once a move waits for nothing else.
    graceful: bool = False  # A daemon that is told to stop for a move keeps its rights until it has ended.
    stopped_because: str = ""  # A graceful daemon has been told to stop.
    cancel: Callable[[], object] | None = None  # The driver calls this for a CancelWork action.
    revoked_because: str = ""
    heeds_draining: bool = False  # The work has looked at `draining`. Its own thread may set this.
    asked_at: float = math.inf  # A deferred move asked the work to stop early at this time.

    @property
    def draining(self) -> bool:
        ownership = self.ownership
        return self.asked_at < math.inf if ownership.move is not None else ownership.draining


@dataclass(eq=False, slots=True)
class PendingWrite:
    """A write that is in flight, or whose outcome is unknown. Client and server both use its `timeout`."""

    ownership: Ownership
    timeout: float
    settled_at: float


class Gate:
    """Decides whether work may run. Only `check` and `exit_at` may be called from other threads."""

    def __init__(self) -> None:
        self.lease = Lease(0)
        self.give_up_at = math.inf  # The shutdown timeout ends at this time.
        self.owned: dict[str, Ownership] = {}  # The keys are the names of the slices.
        self.ownerships: RangeMap[Ownership] = RangeMap()
        self.open_count = 0
        self.meter = LoadMeter()
        self.on_shut_down: Callable[[], object] = lambda: None
        self.cancel_all_at = math.inf
        self._drain_timeout = 30.0
        self._closed_epochs: dict[str, int] = {}
        self._draining: dict[Ownership, None] = {}
        self._deferred: dict[Ownership, None] = {}
        self._holds: dict[Hold, None] = {}
        self._to_cancel: list[Hold] = []

    # Safety rule 3: a closed epoch stays closed, and it is released only after its work has really ended.

    def may_open(self, name: str, epoch: int) -> bool:
        """A closed epoch is never opened again, whatever a lagging watch replays."""
        return epoch > self._closed_epochs.get(name, -1)

    def work_has_ended(self, ownership: Ownership) -> bool:
        """Work that was cancelled counts as running until it has returned."""
        return not ownership.holds

    def writes_have_settled(self, ownership: Ownership, now: float) -> bool:
        """A slice is not released while one of its writes may still be committed."""
        return all(now >= write.settled_at for write in ownership.writes)

    def write_timeout(self, ownership: Ownership, now: float, wanted: float | None = None) -> float:
        """A write gets half of the time left, since it may take one timeout to arrive and one to run.

        A timeout that the user has chosen may outlast the lease, but never the time allowed for a drain.
        """
        end = min(self._cancel_at(ownership), now + self._drain_timeout)
        if wanted is None:
            wanted = min(MAX_WRITE_SECONDS, (self.lease.deadline - now) / 2)
        return min(wanted, (end - now) / 2)

    # Safety rule 4: a member works only before its deadline.

    def in_time(self, now: float) -> bool:
        """Work is stopped early enough that it has ended by the deadline."""
        return now < self.lease.stop_at

    @property
    def exit_at(self) -> float:
        """The process must end if work still runs at the deadline, or at the end of the shutdown timeout."""
        return min(self.lease.deadline, self.give_up_at)

    # Handlers and their writes call these methods.

    @property
    def working(self) -> bool:
        return bool(self._holds)

    def refusal(self, point: int, now: float, *, final_delete: bool = False) -> str:
        """Return why no work may begin on that hash, or "". A draining slice still admits a final delete."""
        return self._refusal(self.ownerships.at(point), now, final_delete)

    def _refusal(self, ownership: Ownership | None, now: float, final_delete: bool) -> str:
        if ownership is None:
            return "its slice is not this member's"
        if ownership.stage is Stage.OPENING:
            return f"slice {ownership.slice} is waiting at the freshness barrier"
        if ownership.stage is not Stage.OPEN and (not final_delete or ownership.revoked):
            return ownership.closed_message
        if ownership.paused and not final_delete:
            return f"slice {ownership.slice} is about to be handed over"
        return "" if self.in_time(now) else LEASE_NOT_RENEWED

    def hold(self, point: int, now: float, *, final_delete: bool = False, daemon: bool = False) -> Hold:
        ownership = self.ownerships.at(point)
        why = self._refusal(ownership, now, final_delete)
        if why or ownership is None:
            raise NotOwned(why, paused=ownership is not None and ownership.stage is not Stage.DRAINING)
        hold = Hold(ownership, self.meter.begin(ownership.slice, now, timed=not daemon), now, daemon)
        ownership.holds[hold] = self._holds[hold] = None
        if ownership.asks_work_to_stop:
            hold.asked_at = now
        return hold

    def check(self, hold: Hold, now: float) -> None:
        if hold.revoked_because:
            raise NotOwned(hold.revoked_because)
        if not self.in_time(now):
            raise NotOwned(LEASE_NOT_RENEWED)
        if now >= self._cancel_at(hold.ownership):
            raise NotOwned(f"slice {hold.ownership.slice} has run out of time to drain")

    def revoke(self, hold: Hold, why: str) -> None:
        """Have the work cancelled. It counts as running until `end` is called."""
        if not hold.revoked_because:
            hold.revoked_because = why
            self._to_cancel.append(hold)

    def end(self, hold: Hold, now: float) -> None:
        self.meter.end(hold.usage, now)
        hold.revoked_because = hold.revoked_because or "the work that held it has ended"
        hold.cancel = None
        del hold.ownership.holds[hold], self._holds[hold]
        self._update_move(hold.ownership, now)  # A pause must begin before the next key can start.

    def begin_write(self, hold: Hold, now: float, wanted_timeout: float | None = None) -> PendingWrite:
        self.check(hold, now)
        ownership = hold.ownership
        timeout = self.write_timeout(ownership, now, wanted_timeout)
        if timeout < MIN_WRITE_SECONDS and timeout != wanted_timeout:
            raise NotOwned("too little time is left for a write")
        for settled in [write for write in ownership.writes if now >= write.settled_at]:
            del ownership.writes[settled]
        write = PendingWrite(ownership, timeout, settled_at=now + 2 * timeout)
        ownership.writes[write] = None
        return write

    def end_write(self, write: PendingWrite, now: float, *, outcome_known: bool) -> None:
        if outcome_known:
            write.ownership.writes.pop(write, None)
        else:
            write.settled_at = now + write.timeout

    # The slice tracker calls these methods.

    def register(self, lease: Lease) -> None:
        self.lease = lease
        # The closed epochs belonged to another registration, and a wiped etcd starts its epochs again.
        self._closed_epochs.clear()

    def set_drain_timeout(self, seconds: float) -> None:
        self._drain_timeout = seconds

    def shut_down(self, *, cancel_at: float, give_up_at: float) -> None:
        """A later call can only bring these times forward."""
        self.cancel_all_at = min(self.cancel_all_at, cancel_at)
        self.give_up_at = min(self.give_up_at, give_up_at)
        self.on_shut_down()

    def grant(self, ownership: Ownership) -> None:
        self.ownerships.add(ownership.range, ownership)
        self.owned[ownership.slice] = ownership

    def decline(self, name: str, epoch: int) -> None:
        """Close an epoch that was never opened."""
        self._closed_epochs[name] = epoch

    def open(self, ownership: Ownership, now: float) -> None:
        ownership.stage = Stage.OPEN
        self.open_count += 1
        self.meter.open(ownership.slice, ownership.epoch, now)

    def defer_move(self, ownership: Ownership, now: float) -> None:
        """Have the open slice move at the first moment when that cancels nothing."""
        if ownership.move is None:
            ownership.move, self._deferred[ownership] = DeferredMove(), None
            for hold in ownership.holds:
                hold.asked_at = now
            self._update_move(ownership, now)

    def call_off_move(self, ownership: Ownership) -> None:
        ownership.move = None
        self._deferred.pop(ownership, None)

    def idle_moves(self, now: float) -> list[Ownership]:
        """Return the slices with a deferred move that can be closed without cancelling anything."""
        for ownership in self._deferred:
            self._update_move(ownership, now)
        return [each for each in self._deferred if each.paused and self.is_idle(each, now)]

    def is_idle(self, ownership: Ownership, now: float) -> bool:
        return self.work_has_ended(ownership) and self.writes_have_settled(ownership, now)

    def close(self, ownership: Ownership, now: float, why: str) -> None:
        self.call_off_move(ownership)
        self.open_count -= ownership.stage is Stage.OPEN
        ownership.stage = Stage.DRAINING
        ownership.closed_at = now
        ownership.closed_because = why
        self._draining[ownership] = None
        self.meter.close(ownership.slice)
        for hold in ownership.holds:
            if hold.daemon:
                self._stop_daemon(hold, ownership.closed_message)

    def allow_release(self, ownership: Ownership) -> None:
        ownership.close_announced = True

    def revoke_all(self, ownership: Ownership, why: str) -> None:
        ownership.revoked = True
        for hold in ownership.holds:
            self.revoke(hold, why)

    def take_revoked(self) -> list[Hold]:
        """Return the holds that have been revoked since the last call."""
        holds, self._to_cancel = self._to_cancel, []
        return holds

    def advance(self, now: float) -> list[Ownership]:
        """Revoke the work whose time is up, and release and return the ownerships that have drained."""
        if not self.in_time(now):
            for hold in self._holds:
                self.revoke(hold, LEASE_NOT_RENEWED)
        released = []
        for ownership in list(self._draining):
            if now >= self._cancel_at(ownership):
                self.revoke_all(ownership, f"slice {ownership.slice} has run out of time to drain")
            if not ownership.close_announced or (ownership.pending_deletes and not ownership.revoked):
                continue
            if self.work_has_ended(ownership) and self.writes_have_settled(ownership, now):
                ownership.stage = Stage.RELEASED
                del self._draining[ownership], self.owned[ownership.slice]
                self.ownerships.remove(ownership.range)
                self._closed_epochs[ownership.slice] = ownership.epoch
                released.append(ownership)
        return released

    def wake_at(self, now: float) -> float:
        """Return when `advance` next has something to do, unless something else happens first."""
        times = [self.lease.stop_at, self.give_up_at]
        for ownership in self._draining | self._deferred:
            times.append(ownership.move.pause_ends_at if ownership.move else self._cancel_at(ownership))
            times.extend(write.settled_at for write in ownership.writes)
        return min((time for time in times if time > now), default=math.inf)

    def _update_move(self, ownership: Ownership, now: float) -> None:
        if ownership.move is None:
            return
        awaited: dict[Hashable, float] = {
            hold: hold.began
            for hold in ownership.holds
            if hold.revoked_because or hold.stopped_because or not hold.daemon
        }
        move = ownership.move
        move.update(awaited, now)
        move.blocked = any(
            not hold.heeds_draining or now - hold.asked_at > self._drain_timeout
            for hold in ownership.holds
            if hold in move.waiting_for
        )
        for hold in () if move.blocked else ownership.holds:
            hold.asked_at = min(hold.asked_at, now)
        if ownership.paused and not awaited:
            for hold in ownership.holds:
                hold.asked_at = now
                self._stop_daemon(hold, f"slice {ownership.slice} is being handed over")

    def _stop_daemon(self, hold: Hold, why: str) -> None:
        if not hold.graceful:
            self.revoke(hold, why)
        elif not hold.stopped_because and not hold.revoked_because:
            hold.stopped_because = why
            self._to_cancel.append(hold)

    def _cancel_at(self, ownership: Ownership) -> float:
        return min(ownership.closed_at + self._drain_timeout, self.cancel_all_at)
