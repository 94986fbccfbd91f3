"""A controller's work queue. It holds only keys of open slices, and hands each out through the gate."""

import heapq
import itertools
import math
from collections import OrderedDict
from dataclasses import dataclass
from random import Random

from vnodeslice._kube.backoff import backoff
from vnodeslice._membership.actions import Notification, SliceClosed, SliceReleased
from vnodeslice._membership.gate import Gate, Hold, Ownership, Stage

FIRST_RETRY_SECONDS = 0.05
MAX_RETRY_SECONDS = 300.0
_LOW_PRIORITY_TURN = 8  # Every eighth key is a low-priority one, so that those cannot starve.

Fifo = OrderedDict["WorkItem", None]


@dataclass(eq=False, slots=True)
class WorkItem:
    """The pending work for one key. On a ring sharded by UID, each uid of a name has its own item."""

    key: str
    point: int
    ownership: Ownership
    fifo: Fifo | None = None
    hold: Hold | None = None  # This is set while the key is being reconciled.
    dirty: bool = False  # The key was added again while it was being reconciled.
    deleted: bool = False  # The object's deletion has not been reconciled yet.
    final_delete: bool = False  # The item counts among the pending deletes of its closed slice.
    due: float = math.inf
    due_at_low_priority: bool = False
    failures: int = 0
    error: str = ""

    @property
    def state(self) -> str:
        if self.hold is not None:
            return "running"
        if self.fifo is not None:
            return "queued"
        if self.due < math.inf:
            return "retrying" if self.failures else "delayed"
        return "failed" if self.error else "idle"


class WorkQueue:
    """Changed objects go before resyncs, and before the initial reconciles of a newly opened slice."""

    def __init__(self, gate: Gate, rng: Random, *, resync: float | None = None) -> None:
        self._gate = gate
        self._rng = rng
        self._resync = resync
        self._items: dict[Ownership, dict[tuple[str, int], WorkItem]] = {}
        self._normal: Fifo = OrderedDict()
        self._low_priority: Fifo = OrderedDict()
        # An entry is stale once its item's `due` differs.
        self._timers: list[tuple[float, int, WorkItem]] = []
        self._order = itertools.count()
        self._turn = 0
        self.delayed = 0
        self.running = 0

    @property
    def depth(self) -> int:
        return len(self._normal) + len(self._low_priority)

    def add(self, key: str, point: int, *, low_priority: bool = False, deleted: bool | None = None) -> None:
        """Queue a key once. A key of a slice that is not open is dropped, as opening the slice queues it."""
        ownership = self._gate.ownerships.at(point)
        if ownership is None or ownership.stage is not Stage.OPEN:
            return
        items = self._items.setdefault(ownership, {})
        item = items.get((key, point))
        if item is None:
            item = items[key, point] = WorkItem(key, point, ownership)
        if deleted is not None:
            item.deleted = deleted
        if item.hold is not None:
            item.dirty = True
        else:
            self._enqueue(item, low_priority=low_priority)

    def take(self, now: float) -> tuple[WorkItem, Hold] | None:
        """Return the next key with its hold on the gate. Finish it with `done`, `failed` or `interrupted`."""
        if not self._gate.admits(now):
            return None
        while self._timers and self._timers[0][0] <= now:
            due, _, item = heapq.heappop(self._timers)
            if item.due == due:
                self._enqueue(item, low_priority=item.due_at_low_priority)
        while self._normal or self._low_priority:
            self._turn += 1
            low_priority_turn = self._low_priority and self._turn % _LOW_PRIORITY_TURN == 0
            item, _ = (self._low_priority if low_priority_turn or not self._normal else self._normal).popitem(
                last=False
            )
            item.fifo = None
            final_delete, item.final_delete = item.final_delete, False
            item.ownership.pending_deletes -= final_delete
            if not item.ownership.revoked:
                item.hold = self._gate.hold(item.point, now, final_delete=final_delete)
                self.running += 1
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
        item.deleted = item.deleted and item.dirty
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
        delay = backoff(item.failures, self._rng, first=FIRST_RETRY_SECONDS, most=MAX_RETRY_SECONDS)
        delay = max(delay, min(retry_after or 0.0, MAX_RETRY_SECONDS))
        self._finish(item, now, now + delay, low_priority=False)
        return delay

    def interrupted(self, item: WorkItem, now: float) -> None:
        """The gate stopped the reconcile. If the slice stays, the key runs again when the gate allows."""
        self._finish(item, now, now + FIRST_RETRY_SECONDS, low_priority=False)

    def observe(self, notification: Notification) -> None:
        if isinstance(notification, SliceClosed):
            self._closed(notification.ownership)
        elif isinstance(notification, SliceReleased):
            for item in self._items.pop(notification.ownership, {}).values():
                self._unschedule(item)

    def find(self, key: str, point: int) -> WorkItem | None:
        ownership = self._gate.ownerships.at(point)
        return self._items.get(ownership, {}).get((key, point)) if ownership is not None else None

    def _closed(self, ownership: Ownership) -> None:
        """Drop the slice's keys, except queued deletes: the next owner's list cannot show it those."""
        for item in list(self._items.get(ownership, {}).values()):
            self._unschedule(item)
            item.dirty = item.dirty and item.deleted
            if item.deleted and not ownership.revoked and (item.hold is None or item.dirty):
                item.final_delete = True
                ownership.pending_deletes += 1
                if item.hold is None:
                    self._enqueue_first(item)

    def _finish(self, item: WorkItem, now: float, due: float, *, low_priority: bool) -> None:
        if item.hold is not None:
            self._gate.end(item.hold, now)
        item.hold = None
        self.running -= 1
        dirty, item.dirty = item.dirty, False
        if item.ownership.stage is not Stage.OPEN:
            if item.final_delete:
                self._enqueue_first(item)
        elif dirty:
            self._enqueue(item, low_priority=False)
        elif due < math.inf:
            self._set_timer(item, due, low_priority)
        elif not item.error:
            items = self._items[item.ownership]
            del items[item.key, item.point]
            if not items:
                del self._items[item.ownership]  # An empty dict would keep its memory.

    def _enqueue(self, item: WorkItem, *, low_priority: bool) -> None:
        if item.fifo is self._normal or (low_priority and item.fifo is self._low_priority):
            return
        self._unschedule(item)
        item.fifo = self._low_priority if low_priority else self._normal
        item.fifo[item] = None

    def _enqueue_first(self, item: WorkItem) -> None:
        self._enqueue(item, low_priority=False)
        self._normal.move_to_end(item, last=False)

    def _set_timer(self, item: WorkItem, due: float, low_priority: bool) -> None:
        if len(self._timers) > 2 * self.delayed + 64:
            live = {timer[2]: timer for timer in self._timers if timer[2].due == timer[0]}
            self._timers = sorted(live.values())
        item.due, item.due_at_low_priority = due, low_priority
        self.delayed += 1
        heapq.heappush(self._timers, (due, next(self._order), item))

    def _unschedule(self, item: WorkItem) -> None:
        if item.fifo is not None:
            del item.fifo[item]
            item.fifo = None
        if item.due < math.inf:
            item.due = math.inf
            self.delayed -= 1
