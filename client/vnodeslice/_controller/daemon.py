"""Runs a long task for each of a controller's objects, beside its reconciles."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from random import Random
from typing import Any

from vnodeslice import _clock
from vnodeslice._arguments import is_async
from vnodeslice._controller.cache_reader import ControllerCaches, KeyReader
from vnodeslice._controller.daemon_request import BlockingDaemonRequest, DaemonRequest
from vnodeslice._controller.gated_backend import GatedBackend, Services, WorkOptions
from vnodeslice._controller.outcomes import Outcomes, outcome_of
from vnodeslice._controller.results import Requeue
from vnodeslice._informer.cache import Change, Entry
from vnodeslice._membership.gate import Hold
from vnodeslice._membership.work_queue import FAILING_SECONDS, WorkItem, WorkQueue

_STARTS_PER_TICK = 64
_BACKOFF = (0.5, 60.0)


@dataclass(slots=True)
class _Running:
    hold: Hold
    task: asyncio.Task[object]
    uid: str
    deleted: bool = False


class Daemon:
    """Its queue holds the keys whose daemon has to start or to be looked at. A running one stays in it."""

    def __init__(
        self,
        services: Services,
        caches: ControllerCaches,
        options: WorkOptions,
        name: str,
        function: Callable[..., Any],
    ) -> None:
        self.name = name
        self.caches = caches
        self.queue = WorkQueue(
            services.gate,
            Random(),
            backoff=_BACKOFF,
            is_filled=caches.is_filled,
            exists=caches.exists,
            daemons=True,
        )
        self.on_reconciled: Callable[[str, float], None] = lambda result, seconds: None
        self._services = services
        self._options = options
        self._function = function
        self._request = DaemonRequest if is_async(function) else BlockingDaemonRequest
        self._outcomes = Outcomes(services.gate, self.queue, caches.name, f"The daemon {name} of")
        self._running: dict[str, _Running] = {}

    def start(self) -> None:
        self.caches.primary.subscribe(self._object_changed)

    def stopping_for_deletion(self, key: str) -> asyncio.Task[object] | None:
        running = self._running.get(key)
        return running.task if running is not None and running.deleted else None

    def start_work(self, now: float) -> float | None:
        """This is a step of the ticker."""
        queue, gate = self.queue, self._services.gate
        for _ in range(_STARTS_PER_TICK):
            if (taken := queue.take(now)) is None:
                return queue.wake_at() if gate.in_time(now) else None
            item, hold = taken
            if self._is_wanted(self.caches.entry_of(item)):
                self._begin(item, hold)
            else:
                queue.done(item, now, exists=False)
        return now

    def _is_wanted(self, entry: Entry | None) -> bool:
        return entry is not None and not self.caches.primary.first.is_deleting(entry)

    def _object_changed(self, change: Change) -> None:
        wanted, entry = self._is_wanted(change.new), change.entry
        if wanted != self._is_wanted(change.old):
            self.queue.add(entry.key, entry.point, existed=not change.created, uid=entry.uid)
            if not wanted and (running := self._running.get(entry.key)) and running.uid == entry.uid:
                self._stop_for_deletion(running)
            self._services.ticker.wake()
        elif wanted and (item := self.queue.find(entry.key, entry.point)) and item.state == "failed":
            self.queue.add(entry.key, entry.point, cause=change.revision)
            self._services.ticker.wake()

    def _stop_for_deletion(self, running: _Running) -> None:
        """Cancel it at once. A cancellation that came after a NotOwned would interrupt its own cleanup."""
        hold, running.deleted = running.hold, True
        if not hold.revoked_because and (cancel := hold.cancel) is not None:
            self._services.gate.revoke(hold, "its object is being deleted")
            hold.cancel = None
            cancel()

    def _begin(self, item: WorkItem, hold: Hold) -> None:
        reader, began = KeyReader(self.caches, item), _clock.now()
        reader.load()
        # Each daemon has threads of its own, so that none waits for another's.
        executor = ThreadPoolExecutor(thread_name_prefix="vnodeslice-daemon")
        backend = GatedBackend(self._services, item.key, hold, executor, self._options, item=item)
        task = asyncio.create_task(self._run(backend, self._request(item.key, backend, reader)))
        backend.cancel_through(task)
        hold.heeds_draining = True  # It will be cancelled for a move, so other work may as well give way.
        self._running[item.key] = _Running(hold, task, reader.uid())
        loop = asyncio.get_running_loop()
        recovery = loop.call_later(FAILING_SECONDS, self.queue.recovered, item) if item.error else None

        def ended(_: object) -> None:
            now, outcome = _clock.now(), outcome_of(task)
            del self._running[item.key]
            executor.shutdown(wait=False)
            if recovery is not None:
                recovery.cancel()
            if now - began > _BACKOFF[1]:
                item.failures = 0
            exists = self._is_wanted(self.caches.entry_of(item))
            result = self._outcomes.record(
                item, hold, outcome, now, exists=exists, gave_way=backend.saw_draining
            )
            self.on_reconciled(result, now - began)
            self._services.ticker.wake()

        task.add_done_callback(ended)

    async def _run(self, backend: GatedBackend, request: DaemonRequest) -> object:
        result = await backend.attempt(self._function, request)
        return result if isinstance(result, Requeue | SystemExit) else None
