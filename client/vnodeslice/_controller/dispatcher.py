"""Runs one controller: it queues the keys whose objects change, and calls the reconcile function for them."""

import asyncio
import logging
import math
import reprlib
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from random import Random

from vnodeslice import _clock
from vnodeslice._api.kinds import RingSpec
from vnodeslice._api.ranges import point_of
from vnodeslice._controller.cache_reader import KeyReader
from vnodeslice._controller.gated_backend import BackendFactory, GatedBackend
from vnodeslice._controller.informer import NotReady
from vnodeslice._controller.request import PermanentError, Request, Requeue
from vnodeslice._informer.cache import Change
from vnodeslice._informer.factory import InformerFactory
from vnodeslice._informer.resource import Object
from vnodeslice._informer.shared import SharedInformer
from vnodeslice._kube.errors import ApiError, ConfigurationError, Unreachable, describe_error
from vnodeslice._membership.gate import Hold, NotOwned, Stage
from vnodeslice._membership.list_priority import ListPriority
from vnodeslice._membership.slices import SliceTracker
from vnodeslice._membership.start_limit import StartLimit
from vnodeslice._membership.ticker import Ticker
from vnodeslice._membership.work_queue import WorkItem, WorkQueue

log = logging.getLogger("vnodeslice")

Reconcile = Callable[[Request], Awaitable[Requeue | None] | Requeue | None]
Predicate = Callable[[Object | None, Object | None], bool]

_CONTENTION_POLL_SECONDS = 0.05
_QUIET_CONFLICTS = 6  # More conflicts in a row than this are no ordinary race, and are logged as errors.


class Dispatcher:
    def __init__(
        self,
        slices: SliceTracker,
        ticker: Ticker,
        informers: InformerFactory,
        new_backend: BackendFactory,
        priority: ListPriority,
        *,
        name: str,
        informer: SharedInformer,
        owned: list[SharedInformer],
        reconcile: Reconcile,
        workers: int,
        resync: float | None,
        predicate: Predicate | None,
    ) -> None:
        self.name = name
        self.informer = informer
        self.informers = [informer, *owned]
        self.queue = WorkQueue(slices.gate, Random(), resync=resync, is_filled=self._is_filled)
        self.on_reconciled: Callable[[str, float], None] = lambda result, seconds: None
        self._slices = slices
        self._gate = slices.gate
        self._ticker = ticker
        self._informers = informers
        self._new_backend = new_backend
        self._priority = priority
        self._start_limit = StartLimit(workers)
        self._owned = owned
        self._reconcile = reconcile
        self._workers = workers
        self._predicate = predicate
        # Handlers' own `to_thread` calls use this pool too, so it is larger than the number of workers.
        self._executor = ThreadPoolExecutor(max(32, 2 * workers), thread_name_prefix="vnodeslice-worker")
        self._timer: asyncio.Handle | None = None
        self._timer_at = math.inf

    def start(self) -> None:
        self._gate.meter.add_workers(self._workers)
        self.informer.store.cache.subscribe(self._object_changed)
        for informer in self._owned:
            informer.store.cache.subscribe(self._child_changed)

    def check_ring(self, spec: RingSpec) -> None:
        for informer in self._owned:
            if informer.resource.key is not None and spec.shard_by == "UID":
                raise ConfigurationError(
                    f"key= for {informer.resource.name} gives a name, but the Ring is sharded by UID; "
                    "use controller references, or a Ring sharded by Name"
                )

    def point(self, key: str) -> int | None:
        """Return the hash of a reconciled object. On a ring sharded by UID, the object must be cached."""
        shard_by = self._slices.spec.shard_by
        if shard_by != "UID":
            return point_of(shard_by, key)
        entry = self.informer.store.cache.entries.get(key)
        return None if entry is None else entry.point

    def enqueue(self, key: str) -> None:
        if (point := self.point(key)) is not None:
            self.queue.add(key, point)
            self._start_work_at(-math.inf)

    def enqueue_all(self) -> None:
        for entry in self.informer.store.cache.readable():
            self.queue.add(entry.key, entry.point, low_priority=True)
        self._start_work_at(-math.inf)

    def start_work(self) -> None:
        """Start reconciles until all workers are busy, or no key is ready."""
        queue, now = self.queue, _clock.now()
        yielding = self._informers.catching_up(now)
        while queue.running < self._workers:
            if self._start_limit.turn_is_full(one_at_a_time=yielding):
                self._start_work_at(-math.inf)
                return
            if self._start_limit.gil_is_contended(queue.running, now):
                self._time_turn(starting=0)
                self._start_work_at(now + _CONTENTION_POLL_SECONDS)
                return
            if yielding and (start_at := self._next_start(now)) > now:
                self._start_work_at(start_at)
                return
            taken = queue.take(now)
            if taken is None:
                if self._gate.in_time(now):
                    self._start_work_at(queue.wake_at())
                return
            self._begin(*taken)
            if yielding:
                self._priority.started(now)

    def _time_turn(self, *, starting: int) -> None:
        limit, began, cpu_seconds = self._start_limit, _clock.now(), time.thread_time()

        def ended() -> None:
            limit.starting -= starting
            limit.turn_took(_clock.now() - began, time.thread_time() - cpu_seconds)

        asyncio.get_running_loop().call_soon(ended)

    def _next_start(self, now: float) -> float:
        cpu_seconds = time.process_time() - self._informers.cpu_seconds
        return self._priority.next_start(now, cpu_seconds, working=self.queue.running > 0)

    def _is_filled(self, point: int) -> bool:
        return all(informer.is_filled(point) for informer in self.informers)

    def _start_work_at(self, when: float) -> None:
        loop = self._ticker.loop
        if when < self._timer_at and loop is not None and not self._ticker.stopped:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_at = when
            delay = when - _clock.now()
            self._timer = (
                loop.call_soon(self._on_timer) if delay <= 0 else loop.call_later(delay, self._on_timer)
            )

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self.start_work()

    def _object_changed(self, change: Change) -> None:
        if self._predicate is None or self._passes(self._predicate, change):
            entry = change.entry
            self.queue.add(
                entry.key,
                entry.point,
                low_priority=change.low_priority,
                deleted=change.new is None,
                uid=entry.uid,
            )
            self._start_work_at(-math.inf)

    def _child_changed(self, change: Change) -> None:
        for entry in (change.old, change.new):
            if entry is not None:
                self.queue.add(entry.parent, entry.point, low_priority=change.low_priority)
        self._start_work_at(-math.inf)

    def _passes(self, predicate: Predicate, change: Change) -> bool:
        try:
            old, new = (None if entry is None else self.informer.decode(entry) for entry in change[:2])
            return bool(predicate(old, new))
        except Exception:
            log.exception("The predicate of %s failed, so the object is reconciled", self.name)
            return True

    def _begin(self, item: WorkItem, hold: Hold) -> None:
        reader = KeyReader(self._informers, self.informer, self._owned, item)
        backend = self._new_backend(item.key, hold, self._executor)
        began = _clock.now()
        self._start_limit.started(began)
        self._time_turn(starting=1)  # Callbacks run in order, so this ends just before the task begins.
        task = asyncio.create_task(self._attempt(Request(item.key, backend, reader), backend, reader))
        hold.cancel = task.cancel  # This reference also keeps the task alive.

        def ended(_: object) -> None:
            now = _clock.now()
            outcome = _outcome(task)
            if backend.saw_draining and _runs_no_later(outcome) and not hold.revoked_because:
                self.queue.stopped_early(item, now)
                result = "success" if outcome is None else "requeue"
            else:
                result = self._record_outcome(item, hold, outcome, reader.entry is not None, now)
            self.on_reconciled(result, now - began)
            if hold.ownership.draining:
                self._ticker.wake()
            self.start_work()

        task.add_done_callback(ended)

    async def _attempt(self, request: Request, backend: GatedBackend, reader: KeyReader) -> object:
        """A SystemExit is returned rather than raised, because raising it would stop the event loop."""
        reader.load()
        try:
            return await backend.call_handler(self._reconcile, request)
        except SystemExit as error:
            return error

    def _record_outcome(self, item: WorkItem, hold: Hold, outcome: object, exists: bool, now: float) -> str:
        queue = self.queue
        if outcome is None and not hold.revoked_because:
            queue.done(item, now, exists=exists)
            return "success"
        what = f"{self.name} {item.key!r}"
        if hold.revoked_because or (isinstance(outcome, NotOwned) and self._ownership_in_doubt(hold, now)):
            log.debug("Stopped reconciling %s: %s", what, hold.revoked_because or outcome)
            queue.interrupted(item, now)
            return "interrupted"
        if isinstance(outcome, Requeue):
            queue.done(item, now, exists=exists, after=outcome.after)
            return "requeue"
        if not isinstance(outcome, BaseException):
            outcome = TypeError(f"reconcile must return None or a Requeue, not {reprlib.repr(outcome)}")
        error = describe_error(outcome)
        if isinstance(outcome, PermanentError):
            log.error("Reconciling %s failed permanently: %s", what, error)
            queue.done(item, now, exists=exists, error=error)
            return "permanent_error"
        delay = queue.failed(item, now, error, outcome.retry_after if isinstance(outcome, ApiError) else None)
        raced = isinstance(outcome, ApiError) and outcome.reason in ("Conflict", "AlreadyExists", "NotFound")
        passing = raced or isinstance(outcome, NotReady)
        level = logging.DEBUG if passing and item.failures <= _QUIET_CONFLICTS else logging.ERROR
        expected = isinstance(outcome, ApiError | Unreachable | NotOwned | ConfigurationError)
        trace = None if expected else (type(outcome), outcome, outcome.__traceback__)
        log.log(level, "Reconciling %s failed, retrying in %.3g s: %s", what, delay, error, exc_info=trace)
        return "conflict" if raced else "error"

    def _ownership_in_doubt(self, hold: Hold, now: float) -> bool:
        """Whether a NotOwned was about this key, and not about another key that the handler tried to hold."""
        return hold.ownership.stage is not Stage.OPEN or not self._gate.in_time(now)


def _runs_no_later(outcome: object) -> bool:
    """Whether the handler returned without asking for a delay."""
    return outcome is None or (isinstance(outcome, Requeue) and not outcome.after)


def _outcome(task: asyncio.Task[object]) -> object:
    """Return the task's result or its exception. An exception object may be falsy."""
    if task.cancelled():
        return asyncio.CancelledError()
    error = task.exception()
    return task.result() if error is None else error
