"""The backend of a real `Held`: one hold on the gate, with the threads and writes that belong to it."""

import asyncio
import concurrent.futures
import inspect
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from vnodeslice import _clock
from vnodeslice._arguments import is_async
from vnodeslice._controller.forks import ending_children
from vnodeslice._controller.held import Held, Write, wait_uninterrupted
from vnodeslice._controller.writer import GatedWriter
from vnodeslice._informer.factory import InformerFactory
from vnodeslice._informer.resource import Object
from vnodeslice._membership.deadline_guard import DeadlineGuard
from vnodeslice._membership.gate import Gate, Hold, NotOwned
from vnodeslice._membership.running_work import RunningWork
from vnodeslice._membership.ticker import Ticker

H = TypeVar("H", bound=Held)
T = TypeVar("T")

_POLL_SECONDS = 0.05
_THREAD_POLL_SECONDS = 0.1

current_backend: ContextVar["GatedBackend | None"] = ContextVar("vnodeslice_backend", default=None)
"""The work that the current task or thread belongs to."""


class GatedBackend:
    def __init__(
        self,
        gate: Gate,
        guard: DeadlineGuard,
        ticker: Ticker,
        informers: InformerFactory,
        writer: GatedWriter,
        key: str,
        hold: Hold,
        executor: Executor | None,
    ) -> None:
        self.token = hold.ownership.epoch
        self.saw_draining = False
        self._gate = gate
        self._guard = guard
        self._key = key
        self._pid = os.getpid()
        self._ticker = ticker
        self._informers = informers
        self._writer = writer
        self._hold = hold
        self._executor = executor
        # A thread and a cancellation race for each call's lock, and the winner decides whether it runs.
        self._threads: dict[asyncio.Future[Any], threading.Lock] = {}
        self._finishing = False

    @property
    def draining(self) -> bool:
        draining = self._is_draining()
        self.saw_draining |= draining
        return draining

    async def wait_draining(self) -> None:
        await self._ticker.until(self._is_draining)
        self.saw_draining = True

    async def call_handler(self, function: Callable[[H], Any], held: H) -> Any:
        """Run an `async def` on the event loop, or a plain `def` on a thread."""
        current_backend.set(self)
        try:
            pending = None
            if not is_async(function):
                pending = await held.to_thread(function, held)
                if not inspect.isawaitable(pending):
                    return pending
            with self.running(asyncio.current_task()), ending_children():
                return await (function(held) if pending is None else pending)
        finally:
            await self.finish()

    @contextmanager
    def running(self, task: asyncio.Task[Any] | None) -> Iterator[None]:
        """Run the user's code in this block. It may have waited long for the event loop or for a thread."""
        self.check()
        with self._guard.running(RunningWork(self._key, task)):
            yield

    async def finish(self) -> None:
        """Stop and wait for the threads that the work left running, as a failed `gather` does."""
        self._finishing = True
        for thread in self._threads:
            self.cancel_if_queued(thread)
        await wait_uninterrupted(self._threads)

    def check(self) -> None:
        self._gate.check(self._hold, _clock.now())
        if self._finishing:
            raise NotOwned("the work that held it has ended")

    def start_thread(self, call: Callable[[], T]) -> asyncio.Future[T]:
        claim = threading.Lock()

        def run() -> T:
            if not claim.acquire(blocking=False):
                raise NotOwned("the call was cancelled before it began")
            with self.running(None), ending_children():
                return call()

        future = asyncio.get_running_loop().run_in_executor(self._executor, run)
        self._threads[future] = claim
        future.add_done_callback(self._threads.pop)
        return future

    def cancel_if_queued(self, thread: asyncio.Future[Any]) -> None:
        if thread in self._threads and self._threads[thread].acquire(blocking=False):
            thread.cancel()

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
            while not concurrent.futures.wait([future], _THREAD_POLL_SECONDS).done:
                self.check()
            return future.result()
        finally:
            future.cancel()

    async def sleep(self, seconds: float) -> None:
        end = _clock.now() + seconds
        self.check()
        while (left := end - _clock.now()) > 0:
            await asyncio.sleep(min(left, _POLL_SECONDS))
            self.check()

    async def is_namespaced(self, api_version: str, kind: str) -> bool:
        return await self._writer.is_namespaced(api_version, kind)

    def cached_version(self, api_version: str, kind: str, key: str) -> tuple[str, str] | None:
        for informer in sorted(self._informers, key=lambda each: not each.store.sharded):
            if informer.serves(api_version, kind) and (entry := informer.store.cache.get(key)) is not None:
                return entry.uid, str(entry.version)
        return None

    async def send(self, write: Write) -> Object:
        self.check()
        return await self._writer.send(write, self._hold)

    def _is_draining(self) -> bool:
        hold = self._hold
        hold.heeds_draining = True
        return bool(hold.draining or hold.revoked_because or not self._gate.in_time(_clock.now()))


def wait_on_thread(call: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
    """Run it on the member's loop and block. A handler's thread stops waiting once its work must stop."""
    if (backend := current_backend.get()) is not None:
        return cast(T, backend.run_on_loop(call))
    return asyncio.run_coroutine_threadsafe(call, loop).result()


BackendFactory = Callable[[str, Hold, Executor | None], GatedBackend]
