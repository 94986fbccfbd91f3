"""The backend of a real `Held`: one hold on the gate, with the threads and writes that belong to it."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from typing import Any, TypeVar

from vnodeslice import _clock
from vnodeslice._arguments import is_async
from vnodeslice._controller.held import Held, Write, wait_uninterrupted
from vnodeslice._controller.writer import GatedWriter
from vnodeslice._informer.factory import InformerFactory
from vnodeslice._informer.resource import Object
from vnodeslice._membership.gate import Gate, Hold, NotOwned
from vnodeslice._membership.ticker import Ticker

H = TypeVar("H", bound=Held)
T = TypeVar("T")

_POLL_SECONDS = 0.05


class GatedBackend:
    def __init__(
        self,
        gate: Gate,
        ticker: Ticker,
        informers: InformerFactory,
        writer: GatedWriter,
        hold: Hold,
        executor: Executor | None,
    ) -> None:
        self.token = hold.ownership.epoch
        self._gate = gate
        self._ticker = ticker
        self._informers = informers
        self._writer = writer
        self._hold = hold
        self._executor = executor
        self._threads: set[asyncio.Future[Any]] = set()
        self._finishing = False

    async def call_handler(self, function: Callable[[H], Any], held: H) -> Any:
        """Run an `async def` on the event loop, or a plain `def` on a thread."""
        try:
            held.check()  # The event loop may have been blocked since the gate admitted this work.
            result = function(held) if is_async(function) else await held.to_thread(function, held)
            return await result if inspect.isawaitable(result) else result
        finally:
            await self.finish()

    async def finish(self) -> None:
        """Stop and wait for the threads that the work left running, as a failed `gather` does."""
        self._finishing = True
        await wait_uninterrupted(self._threads)

    def check(self) -> None:
        self._gate.check(self._hold, _clock.now())
        if self._finishing:
            raise NotOwned("the work that held it has ended")

    def start_thread(self, call: Callable[[], T]) -> asyncio.Future[T]:
        future = asyncio.get_running_loop().run_in_executor(self._executor, call)
        self._threads.add(future)
        future.add_done_callback(self._threads.discard)
        return future

    def charge(self, cost: float) -> None:
        self._hold.usage.charge(cost)

    def run_on_loop(self, call: Coroutine[Any, Any, Any]) -> Any:
        loop = self._ticker.loop
        if loop is None or self._ticker.on_loop():
            return call
        try:
            self.check()
        except BaseException:
            call.close()
            raise
        return asyncio.run_coroutine_threadsafe(call, loop).result()

    async def sleep(self, seconds: float) -> None:
        end = _clock.now() + seconds
        self.check()
        while (left := end - _clock.now()) > 0:
            await asyncio.sleep(min(left, _POLL_SECONDS))
            self.check()

    async def is_namespaced(self, api_version: str, kind: str) -> bool:
        return await self._writer.is_namespaced(api_version, kind)

    def cached_version(self, api_version: str, kind: str, key: str) -> tuple[str, str] | None:
        for informer in self._informers:
            api = informer.api
            same_kind = api is not None and (api.api_version, api.kind) == (api_version, kind)
            if same_kind and (entry := informer.store.cache.get(key)) is not None:
                return entry.uid, str(entry.version)
        return None

    async def send(self, write: Write) -> Object:
        self.check()
        return await self._writer.send(write, self._hold)


BackendFactory = Callable[[Hold, Executor | None], GatedBackend]
