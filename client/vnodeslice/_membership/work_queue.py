"""A controller's work queue. It holds only keys of open slices, and hands each out through the gate."""

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from random import Random

from vnodeslice._informer.cache import Revision
from vnodeslice._kube.backoff import backoff
from vnodeslice._membership.actions import MoveDeferred, Notification, SliceClosed, SliceReleased
from vnodeslice._membership.gate import Gate, Hold, Ownership, Stage

FIRST_RETRY_SECONDS = 0.05
MAX_RETRY_SECONDS = 300.0
_MAX_REVISIONS = 1024  # A key remembers so many of its writes, and of the changes that came while it ran.
MAX_ABSENT_KEYS = 10_000  # A paused member keeps so many keys whose objects came and went unreconciled.
_LOW_PRIORITY_TURN = 8  # Every eighth key is a low-priority one, so that those cannot starve.
FAILING_ATTEMPTS = 3
FAILING_SECONDS = 5.0
"""A key is reported as failing after so many failures in a row, over at least this long."""

Fifo = OrderedDict["WorkItem", None]


def is_failing(failures: int, seconds: float) -> bool:
    """Whether a key that has had an error for so long is reported. A permanent error has no count."""
    return not failures or (failures >= FAILING_ATTEMPTS and seconds >= FAILING_SECONDS)


@dataclass(eq=False, slots=True)
class WorkItem:
    """The pending work for one key. On a ring sharded by UID, each uid of a name has its own item."""

    key: str
    point: int
    ownership: Ownership
    uid: str = ""  # This is the uid that the key's object had when it was last seen.
    fifo: Fifo | None = None
    queued_at: float = math.inf
    waiting: bool = False  # Its `fifo` holds keys that may not start yet.
    hold: Hold | None = None  # This is set while the key is being reconciled.
    # These changes came while the key was being reconciled. None stands for any of unknown origin.
    changes: set[Revision | None] | None = None
    written: set[Revision] | None = None  # The latest reconcile made these changes itself.
    deleted: bool = False  # The object's deletion has not been reconciled yet.
    existed: bool = True  # The object existed before the key was queued, so it may have been worked on.
    final_delete: bool = False  # The item counts among the pending deletes of its closed slice.
    due: float = math.inf
    low_priority: bool = False
    failures: int = 0
    permanent_failures: int = 0
    error: str = ""

    @property
    def dirty(self) -> bool:
        return bool(self.changes)

    def note_change(self, cause: Revision | None) -> None:
        self.changes = self.changes or set()
        self.changes.add(cause if len(self.changes) < _MAX_REVISIONS else None)

    def note_write(self, revision: Revision) -> None:
        self.written = self.written or set()
        if len(self.written) < _MAX_REVISIONS:
            self.written.add(revision)

    def backs_off_despite(self, changes: Iterable[Revision | None]) -> bool:
        """A failed reconcile's own writes are no reason to think that it would now succeed."""
        return bool(self.error) and all(change in (self.written or ()) for change in changes)

    @property
    def state(self) -> str:
        if self.hold is not None:
            return "running"
        if self.fifo is not None:
            return "waiting" if self.waiting else "queued"
        if self.due < math.inf:
            return "retrying" if self.failures else "delayed"
        return "failed" if self.error else "idle"


class WorkQueue:
    """Changed objects go before resyncs, and before the initial reconciles of a newly opened slice."""

    def __init__(
        self,
        gate: Gate,
        rng: Random,
        *,
        resync: float | None = None,
        backoff: tuple[float, float] = (FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS),
        is_filled: Callable[[int], bool] = lambda point: True,
        exists: Callable[[WorkItem], bool] = lambda item: True,
        daemons: bool = False,
    ) -> None:
        """`is_filled` says whether all of the controller's informers have passed the barrier at a hash."""
        self._gate = gate
        self._is_filled = is_filled
        self._exists = exists
        self._rng = rng
        self._resync = resync
        self._backoff = backoff
        self._daemons = daemons
        self._items: dict[Ownership, dict[tuple[str, int], WorkItem]] = {}
        self._normal: Fifo = OrderedDict()
        self._low_priority: Fifo = OrderedDict()
        # Keys wait for their slice to admit work, for its move to succeed or stall, or for another uid.
        self._not_admitted: dict[Ownership, Fifo] = {}
        self._stopped_early: dict[Ownership, Fifo] = {}
        self._running: dict[str, Fifo] = {}
        self._failing: dict[WorkItem, float] = {}  # Each value is the time of the first failure in a row.
        self._now = math.inf  # This is the latest time that the queue was told.
        # An entry is stale once its item's `due` differs.
        self._timers: list[tuple[float, int, WorkItem]] = []
        self._order = itertools.count()
        self._turn = 0
        self._prune_at = MAX_ABSENT_KEYS
        self.delayed = 0
        self.dropped_keys = 0

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def depth(self) -> int:
        return len(self._normal) + len(self._low_priority) + sum(map(len, self._not_admitted.values()))

    @property
    def has_ready_keys(self) -> bool:
        return bool(self._normal or self._low_priority)

    def longest_wait(self, now: float) -> float:
        """For how long the oldest queued key has waited for a worker. Call it every second or so."""
        self._now = now
        heads = (next(iter(fifo)).queued_at for fifo in (self._normal, self._low_priority) if fifo)
        return now - min(heads, default=now)

    def failing(self, now: float) -> Iterator[WorkItem]:
        for item, since in self._failing.items():
            if is_failing(item.failures, now - since):
                yield item

    def has_deletions(self, ownership: Ownership) -> bool:
        items = self._items.get(ownership, {}).values()
        return any(item.deleted and item.state == "queued" for item in items)

    def add(
        self,
        key: str,
        point: int,
        *,
        low_priority: bool = False,
        deleted: bool | None = None,
        existed: bool = True,
        uid: str = "",
        cause: Revision | None = None,
    ) -> None:
        """Queue a key once. A key of a slice that is not open is dropped, as opening the slice queues it."""
        ownership = self._gate.ownerships.at(point)
        if ownership is None or ownership.stage is not Stage.OPEN:
            return
        items = self._items.setdefault(ownership, {})
        item = items.get((key, point))
        if item is None:
            item = items[key, point] = WorkItem(key, point, ownership, existed=existed)
        item.uid = uid or item.uid
        if deleted is not None:
            item.deleted = deleted
        if item.hold is not None:
            item.note_change(cause)
        elif item.fifo is None and item.backs_off_despite([cause]):
            self._retry_after_own_write(item)
        else:
            self._enqueue(item, low_priority=low_priority)

    def take(self, now: float) -> tuple[WorkItem, Hold] | None:
        """Return the next key with its hold on the gate. Finish it with `done`, `failed` or `interrupted`."""
        if not self._gate.in_time(now):
            self._drop_absent_keys()
            return None
        self._now, self._prune_at = now, MAX_ABSENT_KEYS
        if self._not_admitted or self._stopped_early:
            self._resume_slices()
        while self._timers and self._timers[0][0] <= now:
            due, _, item = heapq.heappop(self._timers)
            if item.due == due:
                self._enqueue(item, low_priority=item.low_priority)
        while self._normal or self._low_priority:
            self._turn += 1
            low_priority_turn = self._low_priority and self._turn % _LOW_PRIORITY_TURN == 0
            item, _ = (self._low_priority if low_priority_turn or not self._normal else self._normal).popitem(
                last=False
            )
            item.fifo = None
            ownership = item.ownership
            if not ownership.revoked and (fifo := self._must_wait_in(item)) is not None:
                self._wait(item, fifo)
                continue
            ownership.pending_deletes -= item.final_delete
            item.final_delete = False
            if not ownership.revoked:
                item.hold = self._gate.hold(item.point, now, final_delete=item.deleted, daemon=self._daemons)
                item.written, item.existed = None, True
                self._running[item.key] = OrderedDict()
                return item, item.hold
        return None

    def wake_at(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    def done(
        self, item: WorkItem, now: float, *, exists: bool, after: float | None = None, error: str = ""
    ) -> None:
        """The reconcile succeeded or, with an `error`, failed in a way that no retry can fix."""
        item.failures = 0
        item.error = error if exists else ""
        item.permanent_failures = item.permanent_failures + 1 if item.error else 0
        item.deleted = item.deleted and item.dirty
        self._note_failure(item, now)
        resync = math.inf
        if self._resync is not None and exists:
            resync = self._resync * self._rng.uniform(0.9, 1.1)
        if after is not None and after < resync:
            self._finish(item, now, now + after, low_priority=False)
        else:
            self._finish(item, now, now + resync, low_priority=True)

    def failed(self, item: WorkItem, now: float, error: str, retry_after: float | None = None) -> float:
        """Schedule a retry, and return its delay."""
        item.failures += 1
        item.error = error
        self._note_failure(item, now)
        delay = max(self._delay(item.failures), min(retry_after or 0.0, MAX_RETRY_SECONDS))
        self._finish(item, now, now + delay, low_priority=False)
        return delay

    def stopped_early(self, item: WorkItem, now: float) -> None:
        """The handler saw that its slice wants to move. If the slice cannot move yet, the key runs again."""
        item.failures, item.error = 0, ""
        self._note_failure(item, now)
        self._finish(item, now, now, low_priority=False)
        if item.due < math.inf and item.ownership.asks_work_to_stop:
            self._wait(item, self._stopped_early.setdefault(item.ownership, OrderedDict()))

    def recovered(self, item: WorkItem) -> None:
        """A daemon has run for a while, so it is no longer failing. Its next backoff still doubles."""
        item.error = ""
        self._failing.pop(item, None)

    def interrupted(self, item: WorkItem, now: float) -> None:
        """The gate stopped the reconcile. If the slice stays, the key runs again when the gate allows."""
        self._finish(item, now, now + FIRST_RETRY_SECONDS, low_priority=False)

    def observe(self, notification: Notification) -> None:
        if isinstance(notification, MoveDeferred):
            for item in self._items.get(notification.ownership, {}).values():
                if item.deleted and item.hold is None:
                    self._enqueue_first(item)
        elif isinstance(notification, SliceClosed):
            self._closed(notification.ownership)
        elif isinstance(notification, SliceReleased):
            for item in self._items.pop(notification.ownership, {}).values():
                self._unschedule(item)
                self._failing.pop(item, None)
            self._not_admitted.pop(notification.ownership, None)

    def find(self, key: str, point: int) -> WorkItem | None:
        ownership = self._gate.ownerships.at(point)
        return self._items.get(ownership, {}).get((key, point)) if ownership is not None else None

    def _drop_absent_keys(self) -> None:
        """A pause can last for ever, while objects go on being created and deleted."""
        if len(self._normal) > self._prune_at:
            absent = [each for each in self._normal if not (each.existed or each.final_delete)]
            for item in [each for each in absent if not self._exists(each)][:-MAX_ABSENT_KEYS]:
                self._unschedule(item)
                self._remove(item)
                self.dropped_keys += 1
            self._prune_at = len(self._normal) + MAX_ABSENT_KEYS

    def _remove(self, item: WorkItem) -> None:
        items = self._items[item.ownership]
        del items[item.key, item.point]
        if not items:
            del self._items[item.ownership]  # An empty dict would keep its memory.

    def _resume_slices(self) -> None:
        for ownership in [each for each in self._not_admitted if each.revoked or self._admits(each)]:
            self._resume(self._not_admitted.pop(ownership))
        for ownership in [each for each in self._stopped_early if not each.asks_work_to_stop]:
            self._resume(self._stopped_early.pop(ownership))

    def _admits(self, ownership: Ownership) -> bool:
        return not ownership.paused and self._is_filled(ownership.range.start)

    def _must_wait_in(self, item: WorkItem) -> Fifo | None:
        """A deletion runs even while its slice is paused, because the next owner could not see it."""
        if (item.ownership.paused and not item.deleted) or not self._is_filled(item.point):
            return self._not_admitted.setdefault(item.ownership, OrderedDict())
        return self._running.get(item.key)

    def _wait(self, item: WorkItem, fifo: Fifo) -> None:
        self._unschedule(item)
        item.fifo, item.waiting, fifo[item] = fifo, True, None

    def _resume(self, waiting: Fifo) -> None:
        """Put keys that had to wait back at the front of their queues."""
        for item in list(reversed(waiting)):
            self._enqueue_first(item, low_priority=item.low_priority)

    def _delay(self, failures: int) -> float:
        first, most = self._backoff
        return backoff(failures, self._rng, first=first, most=most)

    def _retry_after_own_write(self, item: WorkItem) -> None:
        """A write that changed nothing returns another's change, so even a permanent error is retried."""
        if not item.failures and (due := self._now + self._delay(item.permanent_failures)) < item.due:
            self._unschedule(item)
            self._set_timer(item, due, low_priority=False)

    def _note_failure(self, item: WorkItem, now: float) -> None:
        if item.error:
            self._failing.setdefault(item, now)
        else:
            self._failing.pop(item, None)

    def _closed(self, ownership: Ownership) -> None:
        """Drop the slice's keys, except queued deletes: the next owner's list cannot show it those."""
        for item in list(self._items.get(ownership, {}).values()):
            self._unschedule(item)
            item.changes = item.changes if item.deleted else None
            if item.deleted and not ownership.revoked and (item.hold is None or item.dirty):
                item.final_delete = True
                ownership.pending_deletes += 1
                if item.hold is None:
                    self._enqueue_first(item)

    def _finish(self, item: WorkItem, now: float, due: float, *, low_priority: bool) -> None:
        if item.hold is not None:
            self._gate.end(item.hold, now)
        item.hold = None
        self._now = now
        if waiting := self._running.pop(item.key):
            self._resume(waiting)
        changes, item.changes = item.changes, None
        if item.ownership.stage is not Stage.OPEN:
            if item.final_delete:
                self._enqueue_first(item)
        elif changes and not item.backs_off_despite(changes):
            self._enqueue(item, low_priority=False)
        elif due < math.inf or item.error:
            if due < math.inf:
                self._set_timer(item, due, low_priority)
            if changes:
                self._retry_after_own_write(item)
        else:
            self._remove(item)

    def _enqueue(self, item: WorkItem, *, low_priority: bool) -> None:
        if item.fifo is self._normal or (low_priority and item.fifo is self._low_priority):
            return
        self._unschedule(item)
        item.fifo = self._low_priority if low_priority else self._normal
        item.fifo[item] = None
        item.low_priority, item.queued_at = low_priority, self._now

    def _enqueue_first(self, item: WorkItem, *, low_priority: bool = False) -> None:
        self._enqueue(item, low_priority=low_priority)
        (self._low_priority if low_priority else self._normal).move_to_end(item, last=False)

    def _set_timer(self, item: WorkItem, due: float, low_priority: bool) -> None:
        if len(self._timers) > 2 * self.delayed + 64:
            live = {timer[2]: timer for timer in self._timers if timer[2].due == timer[0]}
            self._timers = sorted(live.values())
        item.due, item.low_priority = due, low_priority
        self.delayed += 1
        heapq.heappush(self._timers, (due, next(self._order), item))

    def _unschedule(self, item: WorkItem) -> None:
        if item.fifo is not None:
            del item.fifo[item]
            item.fifo, item.waiting = None, False
        if item.due < math.inf:
            item.due = math.inf
            self.delayed -= 1
