"""Runs one controller: it queues the keys whose objects change, and calls the reconcile function for them."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from random import Random
from typing import Any

from vnodeslice import _clock
from vnodeslice._api.kinds import RingSpec
from vnodeslice._arguments import is_async
from vnodeslice._controller.cache_reader import ControllerCaches, KeyReader
from vnodeslice._controller.daemon import Daemon
from vnodeslice._controller.gated_backend import GatedBackend, Services, WorkOptions
from vnodeslice._controller.outcomes import Outcomes, outcome_of
from vnodeslice._controller.request import BlockingRequest, Request
from vnodeslice._controller.results import Requeue
from vnodeslice._informer.cache import Change
from vnodeslice._informer.codec import decode_selection
from vnodeslice._informer.resource import Object
from vnodeslice._kube.errors import ConfigurationError, VnodesliceError
from vnodeslice._logging import LIBRARY_LOGGER
from vnodeslice._membership.dependencies import Dependencies
from vnodeslice._membership.gate import Hold
from vnodeslice._membership.list_priority import ListPriority
from vnodeslice._membership.start_limit import StartLimit
from vnodeslice._membership.work_queue import WorkItem, WorkQueue

Reconcile = (
    Callable[[Request], Awaitable[Requeue | None] | Requeue | None]
    | Callable[[BlockingRequest], Requeue | None]
)
Predicate = Callable[[Object | None, Object | None], bool]

_CONTENTION_POLL_SECONDS = 0.05
_DAEMON_STOP_SECONDS = 5.0


class Dispatcher:
    def __init__(
        self,
        services: Services,
        caches: ControllerCaches,
        options: WorkOptions,
        priority: ListPriority,
        *,
        reconcile: Reconcile,
        workers: int,
        resync: float | None,
        backoff: tuple[float, float],
        predicate: Predicate | None,
    ) -> None:
        self.name = caches.name
        self.caches = caches
        self.queue = WorkQueue(
            services.gate,
            Random(),
            resync=resync,
            backoff=backoff,
            is_filled=caches.is_filled,
            exists=caches.exists,
        )
        self.dependencies = Dependencies(self.queue, lambda: self._start_work_at(-math.inf))
        self.daemons: list[Daemon] = []
        self.on_reconciled: Callable[[str, float], None] = lambda result, seconds: None
        self._services = services
        self._options = options
        self._gate = services.gate
        self._guard = services.guard
        self._ticker = services.ticker
        self._informers = services.informers
        self._priority = priority
        self._start_limit = StartLimit(workers)
        self._outcomes = Outcomes(services.gate, self.queue, self.name, f"Reconciling {self.name}")
        self._reconcile: Callable[[Any], Any] = reconcile
        self._request = Request if is_async(reconcile) else BlockingRequest
        self._workers = workers
        self._predicate = predicate
        # Handlers' own `to_thread` calls use this pool too, so it is larger than the number of workers.
        self._executor = ThreadPoolExecutor(max(32, 2 * workers), thread_name_prefix="vnodeslice-worker")
        self._timer: asyncio.Handle | None = None
        self._timer_at = math.inf

    def start(self) -> None:
        self._gate.meter.add_workers(self._workers)
        self.caches.primary.subscribe(self._object_changed)
        for group in self.caches.owned:
            group.subscribe(self._child_changed)

    def check_ring(self, spec: RingSpec) -> None:
        for group in self.caches.owned:
            if group.resource.key is not None and spec.shard_by == "UID":
                raise ConfigurationError(
                    f"key= for {group.resource.name} gives a name, but the Ring is sharded by UID; "
                    "use controller references, or a Ring sharded by Name"
                )

    def enqueue(self, key: str) -> None:
        if (point := self.caches.point(key)) is not None:
            self.queue.add(key, point)
            self._start_work_at(-math.inf)

    def enqueue_all(self) -> None:
        for entry in self.caches.primary.readable():
            self.queue.add(entry.key, entry.point, low_priority=True)
        self._start_work_at(-math.inf)

    def start_work(self) -> None:
        """Start reconciles until all workers are busy, or no key is ready."""
        limit, now = self._start_limit, _clock.now()
        starting = limit.starting
        try:
            again_at = self._begin_ready_keys(now)
        finally:
            if limit.starting > starting:
                self._time_turn(begun=limit.starting - starting)
        self._start_work_at(again_at)

    def _begin_ready_keys(self, now: float) -> float:
        """Return when to try again."""
        queue, yielding = self.queue, self._informers.catching_up(now)
        if not yielding:
            self._priority.caught_up()
        while (running := queue.running) < self._workers:
            if self._start_limit.turn_is_full(self._priority.starts_per_turn if yielding else math.inf):
                return math.inf  # The end of the turn starts more.
            if self._start_limit.gil_is_contended(running, now):
                if not self._start_limit.starting:
                    self._time_turn(begun=0)
                return now + _CONTENTION_POLL_SECONDS
            if yielding and (start_at := self._next_start(now)) > now:
                return start_at
            if (taken := queue.take(now)) is None:
                return queue.wake_at() if self._gate.in_time(now) else math.inf
            self._begin(*taken, now)
            if yielding:
                self._priority.started(now, full_list=self._informers.listing_in_full)
        return math.inf

    def _time_turn(self, *, begun: int) -> None:
        """Callbacks run in order, so this one runs right after the first steps of the new tasks."""
        began, cpu_seconds = _clock.now(), time.thread_time()

        def ended() -> None:
            self._guard.more_work_follows = False
            self._guard.update()
            self._start_limit.turn_took(_clock.now() - began, time.thread_time() - cpu_seconds, begun=begun)
            if begun and self.queue.running < self._workers:
                self._start_more_work()

        asyncio.get_running_loop().call_soon(ended)

    def _start_more_work(self) -> None:
        """All the reconciles that end in one turn of the event loop share one call of `start_work`."""
        self._start_work_at(-math.inf if self.queue.has_ready_keys else self.queue.wake_at())

    def _next_start(self, now: float) -> float:
        cpu_seconds = time.process_time() - self._informers.cpu_seconds
        return self._priority.next_start(now, cpu_seconds, working=self.queue.running > 0)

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
            entry, deleted = change.entry, change.new is None
            self.queue.add(
                entry.key,
                entry.point,
                low_priority=change.low_priority,
                deleted=deleted,
                existed=not change.created,
                uid=entry.uid,
                cause=None if deleted else change.revision,
            )
            self._start_work_at(-math.inf)

    def _child_changed(self, change: Change) -> None:
        for entry in (change.old, change.new):
            if entry is not None:
                self.queue.add(
                    entry.parent,
                    entry.point,
                    low_priority=change.low_priority,
                    existed=self.caches.primary.entry(entry.parent) is not None,
                    cause=change.revision,
                )
        self._start_work_at(-math.inf)

    def _passes(self, predicate: Predicate, change: Change) -> bool:
        """No predicate can hide that an object with the finalizer has left the selector, or come back."""
        informer = self.caches.primary.first
        if (view := informer.view) and change.old and change.new:
            before, after = (decode_selection(each.json).labels for each in (change.old, change.new))
            if view.selects(before) != view.selects(after):
                return True
        try:
            old, new = (None if entry is None else informer.decode(entry) for entry in change[:2])
            return bool(predicate(old, new))
        except Exception:
            fields = {"controller": self.name, "key": change.entry.key}
            LIBRARY_LOGGER.exception(
                "The predicate of %s failed, so the object is reconciled", self.name, extra=fields
            )
            return True

    def _begin(self, item: WorkItem, hold: Hold, began: float) -> None:
        reader, dependencies = KeyReader(self.caches, item), self.dependencies
        backend = GatedBackend(
            self._services,
            item.key,
            hold,
            self._executor,
            self._options,
            item=item,
            dependencies=dependencies,
        )
        dependencies.forget(item)
        self._start_limit.started(began)
        task = asyncio.create_task(self._attempt(self._request(item.key, backend, reader), backend, reader))
        backend.cancel_through(task)

        def ended(_: object) -> None:
            now, exists = _clock.now(), reader.entry is not None
            if not exists:
                dependencies.forget(item)
            result = self._outcomes.record(
                item, hold, outcome_of(task), now, exists=exists, gave_way=backend.saw_draining
            )
            self.on_reconciled(result, now - began)
            if hold.ownership.draining:
                self._ticker.wake()
            self._start_more_work()

        task.add_done_callback(ended)

    async def _attempt(self, request: Request, backend: GatedBackend, reader: KeyReader) -> object:
        self._guard.more_work_follows = True  # The callback of `_time_turn` is yet to run.
        reader.load()
        if self.daemons:
            await self._wait_for_stopping_daemons(request.key)
        return await backend.attempt(self._reconcile, request)

    async def _wait_for_stopping_daemons(self, key: str) -> None:
        """A cleanup must not run beside a daemon that could undo it."""
        for daemon in self.daemons:
            if (task := daemon.stopping_for_deletion(key)) is not None:
                await asyncio.wait([task], timeout=_DAEMON_STOP_SECONDS)
                if not task.done():
                    raise VnodesliceError(f"the object's cleanup waits for the daemon {daemon.name} to stop")
