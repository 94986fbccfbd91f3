"""The backend of a real `Held`: one hold on the gate, with the threads and writes that belong to it."""

import asyncio
import inspect
import os
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from vnodeslice import _clock
from vnodeslice._controller.backend import ObjectId, Read, RecordedEvent, Write
from vnodeslice._controller.calls import wait_uninterrupted
from vnodeslice._controller.event_queue import Subject
from vnodeslice._controller.event_recorder import EventRecorder
from vnodeslice._controller.forks import end_child
from vnodeslice._controller.held import BlockingHeld, Held
from vnodeslice._controller.reader import ApiReader
from vnodeslice._controller.thread_call import ThreadCall
from vnodeslice._controller.write_log import WriteLog, likely_cause
from vnodeslice._controller.write_warnings import WriteWarnings, ignored_part, unwatched_child
from vnodeslice._controller.writer import GatedWriter
from vnodeslice._informer.cache import DELETED
from vnodeslice._informer.dependency_watch import Dependency, DependencyWatch, Query
from vnodeslice._informer.factory import InformerFactory
from vnodeslice._informer.resource import Object
from vnodeslice._kube.errors import ApiError, printable
from vnodeslice._logging import LIBRARY_LOGGER, WorkLogger
from vnodeslice._membership.deadline_guard import DeadlineGuard
from vnodeslice._membership.dependencies import Dependencies
from vnodeslice._membership.gate import Gate, Hold, NotOwned
from vnodeslice._membership.running_work import RunningWork
from vnodeslice._membership.ticker import Ticker
from vnodeslice._membership.work_queue import WorkItem

H = TypeVar("H", bound=Held)
T = TypeVar("T")

ONLY_A_RECONCILE_WATCHES = "watch=True reconciles the key again, so only a reconcile can use it"
_THREAD_POLL_SECONDS = 0.1

current_backend: ContextVar["GatedBackend | None"] = ContextVar("vnodeslice_backend", default=None)
"""The work that the current task or thread belongs to."""


@dataclass(frozen=True)
class Services:
    """The parts of a member that all of its work shares."""

    gate: Gate
    guard: DeadlineGuard
    ticker: Ticker
    informers: InformerFactory
    reader: ApiReader
    writer: GatedWriter
    write_log: WriteLog
    write_warnings: WriteWarnings
    events: EventRecorder


class WorkOptions(NamedTuple):
    """What a controller's reconciles, daemons and singletons have in common."""

    controller: str = ""
    field_manager: str = ""


class GatedBackend:
    def __init__(
        self,
        services: Services,
        key: str,
        hold: Hold,
        executor: Executor | None,
        options: WorkOptions,
        *,
        item: WorkItem | None = None,
        dependencies: Dependencies | None = None,
    ) -> None:
        self.token = hold.ownership.epoch
        self.controller = options.controller
        self.saw_draining = False
        self._services = services
        self._gate = services.gate
        self._ticker = services.ticker
        self._field_manager = options.field_manager
        self._item = item
        self._dependencies = dependencies
        self._key = key
        self._pid = os.getpid()
        self._hold = hold
        self._executor = executor
        self._threads: set[ThreadCall[Any]] = set()
        self._finishing = False
        self._stopping: asyncio.Event | None = None  # The first sleep makes this.

    @property
    def draining(self) -> bool:
        draining = self._is_draining()
        self.saw_draining |= draining
        return draining

    async def wait_draining(self) -> None:
        await self._ticker.until(self._is_draining)
        self.saw_draining = True

    def cancel_through(self, task: asyncio.Task[Any]) -> None:
        """When the work must stop, cancel this task and wake the threads that sleep."""

        def cancel() -> None:
            task.cancel()
            if self._hold.revoked_because and self._stopping is not None:
                self._stopping.set()

        self._hold.cancel = cancel  # This reference also keeps the task alive.

    async def attempt(self, function: Callable[[H], Any], held: H) -> object:
        """A SystemExit is returned rather than raised, because raising it would stop the event loop."""
        try:
            return await self.call_handler(function, held)
        except SystemExit as error:
            return error

    async def call_handler(self, function: Callable[[H], Any], held: H) -> Any:
        """Run the function on the event loop, or on a thread if `held` is a blocking one."""
        current_backend.set(self)
        try:
            pending = None
            if isinstance(held, BlockingHeld):
                pending = await held.to_thread(function, held)
                if not inspect.isawaitable(pending):
                    return pending
            with self.running(asyncio.current_task(), ends_children=True):
                result = await (function(held) if pending is None else pending)
            held._unawaited.check()
            return result
        finally:
            await self.finish()

    def running(self, task: asyncio.Task[Any] | None, *, ends_children: bool = False) -> "_Running":
        """Run the user's code in this block. It may have waited long for the event loop or for a thread."""
        self.check()
        return _Running(
            self._services.guard, RunningWork(self._key, task), self._pid if ends_children else None
        )

    async def finish(self) -> None:
        """Stop and wait for the threads that the work left running, as a failed `gather` does."""
        self._finishing = True
        if self._stopping is not None:
            self._stopping.set()
        if self._threads:
            for thread in list(self._threads):
                thread.cancel()
            await wait_uninterrupted(self._threads)

    def check(self) -> None:
        self._gate.check(self._hold, _clock.now())
        if self._finishing:
            raise NotOwned("the work that held it has ended")

    def start_thread(self, call: Callable[[], T]) -> asyncio.Future[T]:
        def run() -> T:
            with self.running(None, ends_children=True):
                return call()

        return ThreadCall(run, self._executor, self._threads)

    def charge(self, cost: float) -> None:
        self._hold.usage.charge(cost)

    def run_on_loop(self, call: Coroutine[Any, Any, Any]) -> Any:
        loop = self._ticker.loop
        if loop is None or self._ticker.on_loop():
            return call
        try:
            if os.getpid() != self._pid:
                raise RuntimeError("a forked child cannot wait or write through its parent's Held")
            self.check()
        except BaseException:
            call.close()
            raise
        # The thread watches the gate itself, since the loop or the API server may not answer in time.
        future = asyncio.run_coroutine_threadsafe(call, loop)
        try:
            while not future.done():
                try:
                    future.exception(_THREAD_POLL_SECONDS)
                except TimeoutError:
                    self.check()
            return future.result()
        finally:
            future.cancel()

    async def sleep(self, seconds: float) -> None:
        end = _clock.now() + seconds
        self.check()
        self._stopping = stopping = self._stopping or asyncio.Event()
        while (left := end - _clock.now()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await stopping.wait()
            self.check()

    async def is_namespaced(self, api_version: str, kind: str) -> bool:
        return await self._services.writer.is_namespaced(api_version, kind)

    def cached_version(self, api_version: str, kind: str, key: str) -> tuple[str, str] | None:
        for informer in sorted(self._services.informers, key=lambda each: not each.store.sharded):
            if informer.serves(api_version, kind) and (entry := informer.store.cache.get(key)) is not None:
                return entry.uid, str(entry.version)
        return None

    async def send(self, write: Write) -> Object:
        self.check()
        racing = write.verb == "create" and self._is_missing_from_cache(write._id)
        headers: list[str] = []
        try:
            answer = await self._services.writer.send(write, self._hold, self._field_manager, headers)
        except ApiError as error:
            error._lasting |= write.verb == "create" and error.reason == "AlreadyExists" and not racing
            raise
        self._note_write(write, answer)
        self._warn_of_mistakes(write, answer, headers)
        return answer

    @contextmanager
    def outside_write(self, timeout: float | None) -> Iterator[float]:
        if not self._ticker.on_loop():
            raise RuntimeError("outside_write() works only in an `async def`, on the member's event loop")
        self.check()
        with self._services.writer.outside_write(self._hold, timeout) as seconds:
            yield seconds

    async def read(self, read: Read) -> list[Object]:
        item, dependencies = self._item, self._dependencies
        self.check()
        if not read.watch:
            return await self._services.reader.read(read, None)
        if item is None or dependencies is None:
            raise ValueError(ONLY_A_RECONCILE_WATCHES)

        def depend(watch: DependencyWatch, query: Query) -> Dependency:
            self.check()  # The reconcile may have ended while the watch started.
            return dependencies.begin_read(item, watch, query)

        return await self._services.reader.read(read, depend)

    async def read_before_write(self, target: ObjectId, subresource: str) -> Object | None:
        self.check()
        return await self._services.reader.read_before_write(target, subresource)

    def record_event(self, about: ObjectId, uid: str, event: RecordedEvent) -> None:
        self._ticker.call_soon(partial(self._services.events.record, Subject(about, uid, event)))

    def _is_missing_from_cache(self, target: ObjectId) -> bool:
        """Whether this key has just written the object, and an informer has yet to show it."""
        return (
            self._services.write_log.has_written(self._key, target)
            and any(each.serves(target.api_version, target.kind) for each in self._services.informers)
            and self.cached_version(target.api_version, target.kind, target.key) is None
        )

    def _note_write(self, write: Write, answer: Object) -> None:
        metadata = answer.get("metadata") or {}
        uid = metadata.get("uid") or (answer.get("details") or {}).get("uid", "")
        version = metadata.get("resourceVersion", "")
        if self._item is not None:
            self._item.note_write((uid, version))
            if write.verb == "delete":
                self._item.note_write((uid, DELETED))
        demanded = (write.body.get("metadata") or {}) if isinstance(write.body, dict) else {}
        based_on = write._checked_version or demanded.get("resourceVersion", "")
        log = self._services.write_log
        if warning := log.note(self._key, write._id, version, _clock.now(), based_on=based_on):
            self._warn(
                warning + likely_cause(write._id, own_object=bool(self._item and self._item.uid == uid))
            )

    def _warn_of_mistakes(self, write: Write, answer: Object, headers: list[str]) -> None:
        found = [
            f"The API server warns of a write to a {write.kind}: {each.removeprefix('299 - ')}"
            for each in headers
        ]
        found += ignored_part(write, answer)
        if self._item is not None:
            found += unwatched_child(write, answer, self._item.uid, self._services.informers)
        for warning in self._services.write_warnings.new(found):
            self._warn(warning)

    def _warn(self, text: str) -> None:
        WorkLogger(LIBRARY_LOGGER, self.controller, self._key, self.token).warning("%s", printable(text))

    def _is_draining(self) -> bool:
        hold = self._hold
        hold.heeds_draining = True
        return bool(
            hold.draining
            or hold.revoked_because
            or hold.stopped_because
            or not self._gate.in_time(_clock.now())
        )


class _Running:
    """A block of the user's code, under the deadline guard. A process other than `pid` ends with it."""

    __slots__ = ("_guard", "_pid", "_work")

    def __init__(self, guard: DeadlineGuard, work: RunningWork, pid: int | None) -> None:
        self._guard, self._work, self._pid = guard, work, pid

    def __enter__(self) -> None:
        try:
            self._guard.begin(self._work)
        except BaseException:
            self._guard.end(self._work)
            raise

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._pid is not None and os.getpid() != self._pid:
            end_child(error)
        self._guard.end(self._work)


def wait_on_thread(call: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
    """Run it on the member's loop and block. A handler's thread stops waiting once its work must stop."""
    if (backend := current_backend.get()) is not None:
        return cast(T, backend.run_on_loop(call))
    return asyncio.run_coroutine_threadsafe(call, loop).result()
