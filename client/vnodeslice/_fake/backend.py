"""The backend of a FakeRequest: a gate that the test controls, and a record of what the handler did."""

import asyncio
import inspect
import math
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import msgspec

from vnodeslice._api.labels import LabelSelector
from vnodeslice._arguments import is_async
from vnodeslice._controller.backend import ObjectId, Read, RecordedEvent, Write
from vnodeslice._controller.gated_backend import ONLY_A_RECONCILE_WATCHES
from vnodeslice._controller.held import Held
from vnodeslice._controller.objects import as_object, key_of
from vnodeslice._controller.thread_call import ThreadCall
from vnodeslice._controller.write_warnings import WriteWarnings, ignored_part
from vnodeslice._fake.cache import FakeCache, Setup
from vnodeslice._fake.cluster import Address
from vnodeslice._informer.codec import Placement
from vnodeslice._informer.dependency_watch import DependencyWatch, Query
from vnodeslice._informer.plain import to_plain
from vnodeslice._informer.resource import Object
from vnodeslice._logging import LIBRARY_LOGGER
from vnodeslice._membership.gate import NotOwned

_POLL_SECONDS = 0.001
_WRITE_SECONDS = 4.0


class FakeBackend:
    def __init__(self, setup: Setup, cache: FakeCache) -> None:
        self.token = setup.token
        self.controller = setup.controller
        self.writes: list[Write] = []
        self._warnings = WriteWarnings()
        self.events: list[RecordedEvent] = []
        self.errors: list[Exception] = []
        self.lost_at = math.inf
        self.charged = 0.0
        self.drained = False
        self._cluster = setup.cluster
        self._cache = cache
        self._lock = threading.Lock()  # A handler's threads each run their calls on a loop of their own.
        self._watched: list[tuple[str, Query, list[str]]] = []
        self._daemon: _RunningDaemon | None = None

    @property
    def draining(self) -> bool:
        return self.drained or bool(self._lost_because())

    async def wait_draining(self) -> None:
        while not self.draining:
            await asyncio.sleep(_POLL_SECONDS)

    def check(self) -> None:
        if reason := self._lost_because():
            raise NotOwned(reason)

    def charge(self, cost: float) -> None:
        self.charged += cost

    def start_thread(self, call: Callable[[], Any]) -> asyncio.Future[Any]:
        self.check()
        return ThreadCall(call, None, set())

    def run_on_loop(self, call: Coroutine[Any, Any, Any]) -> Any:
        if _is_on_loop():
            return call
        # A new event loop leaves the thread's own loop setting untouched.
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            return runner.run(call)

    async def sleep(self, seconds: float) -> None:
        if (daemon := self._daemon) is not None:
            daemon.sleeps_left -= 1
            if self._lost_because():
                daemon.cancel()
        await asyncio.sleep(0)
        self.check()

    async def is_namespaced(self, api_version: str, kind: str) -> bool:
        discovery = self._cluster.discovery
        return discovery.is_namespaced(discovery.resource_of(api_version, kind))

    def cached_version(self, api_version: str, kind: str, key: str) -> tuple[str, str] | None:
        return self._cache.cached_version(api_version, kind, key)

    async def send(self, write: Write) -> Object:
        with self._lock:
            self.check()
            if self.errors:
                raise self.errors.pop(0)
            answer = self._cluster.write(replace(write, body=to_plain(write.body)))
            self.writes.append(write)
            for warning in self._warnings.new(ignored_part(write, answer)):
                LIBRARY_LOGGER.warning("%s", warning)
            return as_object(answer)

    @contextmanager
    def outside_write(self, timeout: float | None) -> Iterator[float]:
        if not _is_on_loop():
            raise RuntimeError("outside_write() works only in an `async def`, on the member's event loop")
        self.check()
        yield timeout or _WRITE_SECONDS

    async def read(self, read: Read) -> list[Object]:
        with self._lock:
            self.check()
            if not read.watch:
                return self._cluster.read(read)
            if self._daemon is not None:
                raise ValueError(ONLY_A_RECONCILE_WATCHES)
            resource, namespace, name = self._cluster.address(read.resource.name, read.namespace, read.name)
            query = Query(namespace, name, LabelSelector.parse(read.resource.label_selector))
            values = self._cluster.read(read)
            self._watched.append((resource, query, [key_of(value) for value in values]))
            return values

    async def read_before_write(self, target: ObjectId, subresource: str) -> Object | None:
        self.check()
        value = self._cluster.objects.get(self._cluster.address_of(target))
        return None if value is None else as_object(value)

    def record_event(self, about: ObjectId, uid: str, event: RecordedEvent) -> None:
        self.events.append(event)

    def watches(self, address: Address, value: Object) -> bool:
        """Show a change to the watch of a real member, and return whether that wakes the key."""
        watch = DependencyWatch(address.resource)
        causes: list[object] = []
        for resource, query, keys in self._watched:
            if resource == address.resource:
                watch.finish_read(watch.begin_read(query, causes.append), None, keys)
        metadata = {**value["metadata"], "namespace": address.namespace}
        watch.apply(
            Placement(None).entry(msgspec.Raw(msgspec.json.encode({"metadata": metadata}))), deleted=False
        )
        return bool(causes)

    async def call(self, function: Callable[[Any], Any], held: Held) -> Any:
        """Run an `async def` on the event loop, or a plain `def` on a thread."""
        self._cluster.strict = True
        self.check()
        result = function(held) if is_async(function) else await held.to_thread(function, held)
        if inspect.isawaitable(result):
            result = await result
        held._unawaited.check()
        return result

    async def call_daemon(
        self, function: Callable[[Any], Any], held: Held, cache: FakeCache, sleeps: int
    ) -> Any:
        task = asyncio.create_task(self.call(function, held))
        daemon = self._daemon = _RunningDaemon(task, cache, sleeps)
        try:
            while not (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
                if self._lost_because():
                    daemon.cancel()
            if self._lost_because() and (task.cancelled() or isinstance(task.exception(), NotOwned)):
                return None
            return task.result()
        finally:
            daemon.sleeps_left = -1
            task.cancel()
            await asyncio.wait([task])
            self._daemon = None

    def _lost_because(self) -> str:
        if len(self.writes) >= self.lost_at:
            return "the test has taken its ownership away"
        return "" if self._daemon is None else self._daemon.stopped_because()


class _RunningDaemon:
    def __init__(self, task: asyncio.Task[Any], cache: FakeCache, sleeps: int) -> None:
        self.sleeps_left = sleeps
        self._task = task
        self._cache = cache
        self._cancelled = False

    def stopped_because(self) -> str:
        own = self._cache.own()
        if own is None or own["metadata"].get("deletionTimestamp") or not self._cache.is_selected(own):
            return "its object is being deleted"
        return "the daemon has slept as often as the test allows" if self.sleeps_left < 0 else ""

    def cancel(self) -> None:
        """Any thread may call this. Only the first call counts, so that the daemon can clean up."""
        if not self._cancelled:
            self._cancelled = True
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)


def _is_on_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
