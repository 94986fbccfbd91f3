"""The real backend of `Held`: one hold on the gate, and the writes that pass through it."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from typing import Any, TypeVar

import msgspec

from vnodeslice import _clock
from vnodeslice._arguments import is_async
from vnodeslice._core.gate import Hold, NotOwned, Stage
from vnodeslice._held import Held, Write, outlast
from vnodeslice._kube.connection import JSON
from vnodeslice._kube.errors import ApiError
from vnodeslice._resource import Object
from vnodeslice._runtime import Runtime

H = TypeVar("H", bound=Held)
T = TypeVar("T")

_METHODS = {"create": "POST", "patch": "PATCH", "apply": "PATCH", "delete": "DELETE"}
_CONTENT_TYPES = {
    ("patch", "merge"): "application/merge-patch+json",
    ("patch", "strategic"): "application/strategic-merge-patch+json",
    ("patch", "json"): "application/json-patch+json",
    ("apply", ""): "application/apply-patch+yaml",
}
_POLL_SECONDS = 0.05


class Gated:
    def __init__(self, runtime: Runtime, hold: Hold, executor: Executor | None = None) -> None:
        self.token = hold.tenure.epoch
        self._executor = executor
        self._runtime = runtime
        self._hold = hold
        self._threads: set[asyncio.Future[Any]] = set()
        self._finishing = False

    def check(self) -> None:
        self._runtime.gate.check(self._hold, _clock.now())
        if self._finishing:
            raise NotOwned("the work that held it has ended")

    def start_thread(self, call: Callable[[], T]) -> asyncio.Future[T]:
        future = asyncio.get_running_loop().run_in_executor(self._executor, call)
        self._threads.add(future)
        future.add_done_callback(self._threads.discard)
        return future

    async def finish(self) -> None:
        """Rule 3: before the hold ends, stop the threads that its work left behind, as `gather` does."""
        self._finishing = True
        await outlast(self._threads)

    def charge(self, cost: float) -> None:
        self._hold.usage.charge(cost)

    def bridge(self, call: Coroutine[Any, Any, Any]) -> Any:
        loop = self._runtime.loop
        if loop is None or self._runtime.on_loop():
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
        return (await self._runtime.discovery.by_kind(api_version, kind)).namespaced

    def cached_version(self, api_version: str, kind: str, key: str) -> tuple[str, str] | None:
        for feed in self._runtime.feeds:
            same = feed.api is not None and (feed.api.api_version, feed.api.kind) == (api_version, kind)
            if same and (entry := feed.store.cache.get(key)) is not None:
                return entry.uid, str(entry.version)
        return None

    async def send(self, write: Write) -> Object:
        self.check()
        api = await self._runtime.discovery.by_kind(write.api_version, write.kind)
        if api.namespaced and not write.namespace:
            raise ValueError(f"the {write.kind} to write needs metadata.namespace")
        path = api.path(write.namespace, "" if write.verb == "create" else write.name, write.subresource)
        # A write runs to its end even if its caller is cancelled: a known outcome frees the slice sooner.
        task = self._runtime.spawn(self._send(write, path))
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        answer: Object = msgspec.json.decode(await asyncio.shield(task))
        return answer

    async def _send(self, write: Write, path: str) -> bytes:
        runtime = self._runtime
        body = msgspec.json.encode(write.body)
        params = {} if write.verb == "delete" else {"fieldManager": runtime.settings.spec.ring}
        if write.force:
            params["force"] = "true"
        ticket = runtime.gate.begin_write(self._hold, _clock.now())
        known = False
        try:
            answer = await runtime.connection.request(
                _METHODS[write.verb],
                path,
                params={**params, "timeout": f"{int(ticket.timeout * 1000)}ms"},
                body=body,
                content_type=_CONTENT_TYPES.get((write.verb, write.patch_type or ""), JSON),
                timeout=ticket.timeout,
            )
            known = True
            return answer
        except ApiError as error:
            known = 400 <= error.code < 500 and error.code != 408  # a write can commit after its own 504
            raise
        finally:
            runtime.gate.end_write(ticket, _clock.now(), outcome_known=known)
            if ticket.tenure.stage is Stage.DRAINING:
                runtime.wake()


async def call_handler(function: Callable[[H], Any], held: H, gated: Gated) -> Any:
    """An `async def` on the loop, and a plain `def` on a thread."""
    try:
        held.check()  # the loop may have been blocked since the gate let it through
        result = function(held) if is_async(function) else await held.to_thread(function, held)
        return await result if inspect.isawaitable(result) else result
    finally:
        await gated.finish()
