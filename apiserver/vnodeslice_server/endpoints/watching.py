"""A watch: its initial state or past events, then live events and bookmarks, until its time is up."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator
from typing import Generic

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from vnodeslice_server.endpoints.call import Call
from vnodeslice_server.endpoints.negotiation import JSON
from vnodeslice_server.endpoints.read_options import WatchOptions
from vnodeslice_server.endpoints.rendering import Renderer, error_event
from vnodeslice_server.endpoints.responses import CHUNK_BYTES, disconnected
from vnodeslice_server.storage.entries import Selection
from vnodeslice_server.storage.errors import TooNew, TooOld
from vnodeslice_server.storage.records import ObjectT
from vnodeslice_server.storage.store import Store, Subscription

_DEFAULT_TIMEOUT_SECONDS = (1_800, 3_600)
_MAX_TIMEOUT_SECONDS = 7 * 86_400
_BOOKMARK_SECONDS = 60.0
_LAST_BOOKMARK_SECONDS = 2.0
"""Before the end, so that the next watch starts from a recent version."""
_GRACE_SECONDS = 2.0
"""How long a client that has stopped reading can hold a watch that is over."""
_EVENTS_BETWEEN_YIELDS = 500


class Watch(Response, Generic[ObjectT]):
    def __init__(
        self, store: Store, selection: Selection[ObjectT], options: WatchOptions, renderer: Renderer[ObjectT]
    ) -> None:
        self.raw_headers = [(b"content-type", JSON.encode())]
        self._store, self._selection, self._options, self._renderer = store, selection, options, renderer
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, self._call = send, Call.of(scope)
        seconds = self._options.timeout_seconds or random.uniform(*_DEFAULT_TIMEOUT_SECONDS)
        self._ends_at = self._loop.time() + max(0, min(seconds, _MAX_TIMEOUT_SECONDS))
        try:
            await self._store.prepare_watch(self._options.version)
            with self._store.subscribe(
                self._selection, self._options.version, with_state=self._options.with_state
            ) as subscription:
                async with self._supervised(subscription, receive):
                    await self._start()
                    await self._stream(subscription)
                    await self._flush(more=False)
        except (TooOld, TooNew) as error:
            await self._start()
            self._unsent = [error_event(error.as_status())]
            await self._flush(more=False)

    @contextlib.asynccontextmanager
    async def _supervised(self, subscription: Subscription[ObjectT], receive: Receive) -> AsyncIterator[None]:
        """Wake the stream for whatever concerns it, and cut it off if it is over and cannot be sent."""
        watcher = subscription.watcher
        hung_up = asyncio.create_task(disconnected(receive))
        hung_up.add_done_callback(lambda _: watcher.close())
        try:
            async with asyncio.timeout_at(self._ends_at + _GRACE_SECONDS) as cut_off:

                def closing() -> None:
                    self._woken.set()
                    if not cut_off.expired():
                        cut_off.reschedule(self._loop.time() + _GRACE_SECONDS)

                watcher.on_event, watcher.on_close = self._woken.set, closing
                try:
                    yield
                finally:
                    watcher.close()  # now, as the timeout cannot be moved once it has been left
        except TimeoutError:
            pass
        finally:
            hung_up.cancel()

    async def _stream(self, subscription: Subscription[ObjectT]) -> None:
        watcher, renderer, bookmarks = subscription.watcher, self._renderer, self._options.bookmarks
        if not await self._catch_up(subscription):
            return
        self._call.release_seats()
        told = subscription.past[-1].revision if subscription.past else subscription.revision
        bookmark_at = self._next_bookmark()
        while not self._over(subscription):
            if taken := watcher.take():
                told = taken[1].revision
                await self._put(renderer.event(*taken))
            elif self._unsent:
                await self._flush()
            elif self._loop.time() >= bookmark_at:
                # Nothing is waiting, so this watcher has been sent all up to the cache's revision.
                if bookmarks and self._store.cache.revision > told:
                    told = self._store.cache.revision
                    await self._put(renderer.bookmark(told))
                bookmark_at = self._next_bookmark()
            else:
                self._woken.clear()
                alarm = self._loop.call_at(bookmark_at, self._woken.set)
                try:
                    await self._woken.wait()
                finally:
                    alarm.cancel()

    async def _catch_up(self, subscription: Subscription[ObjectT]) -> bool:
        """Send what came before the subscription. False if the watch ended first."""
        if subscription.state is not None:
            async for batch in subscription.state:
                for entry in batch:
                    await self._put(self._renderer.added(entry))
                if self._over(subscription):
                    return False
            if self._options.bookmarks:
                await self._put(self._renderer.bookmark(subscription.revision, ends_initial_events=True))
        for number, event in enumerate(subscription.past, 1):
            if change := event.change_for(self._selection):
                await self._put(self._renderer.event(change, event))
            if number % _EVENTS_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)
                if self._over(subscription):
                    return False
        del subscription.past[:-1]  # or a long watch would keep them all alive
        return True

    def _over(self, subscription: Subscription[ObjectT]) -> bool:
        return subscription.watcher.closed or self._loop.time() >= self._ends_at

    def _next_bookmark(self) -> float:
        now, last = self._loop.time(), self._ends_at - _LAST_BOOKMARK_SECONDS
        return min(now + _BOOKMARK_SECONDS, last) if now < last else self._ends_at

    async def _start(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})

    async def _put(self, line: bytes) -> None:
        """Events that are ready together share a write, which is most of what one costs."""
        self._unsent.append(line)
        self._unsent_bytes += len(line)
        if self._unsent_bytes >= CHUNK_BYTES:
            await self._flush()
            await asyncio.sleep(0)

    async def _flush(self, *, more: bool = True) -> None:
        body, self._unsent, self._unsent_bytes = b"".join(self._unsent), [], 0
        await self._send({"type": "http.response.body", "body": body, "more_body": more})
