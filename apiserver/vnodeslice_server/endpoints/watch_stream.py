"""Streams a watch: initial or past events first, then live events and bookmarks until it times out."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Callable, Iterable
from itertools import starmap
from typing import Generic

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from vnodeslice_server.endpoints.negotiation import JSON
from vnodeslice_server.endpoints.read_options import WatchOptions
from vnodeslice_server.endpoints.rendering import Renderer, error_event
from vnodeslice_server.endpoints.request_context import Call
from vnodeslice_server.endpoints.responses import CHUNK_BYTES, disconnected
from vnodeslice_server.endpoints.watch_budget import WatchBudget
from vnodeslice_server.storage.entries import Selection
from vnodeslice_server.storage.errors import TooNew, TooOld
from vnodeslice_server.storage.records import ObjectT
from vnodeslice_server.storage.store import Store, Subscription

_DEFAULT_TIMEOUT_SECONDS = (1_800, 3_600)
_MAX_TIMEOUT_SECONDS = 7 * 86_400
_BOOKMARK_SECONDS = 60.0
_LAST_BOOKMARK_SECONDS = 2.0
"""The last bookmark is sent this long before the end, so that the next watch starts from a recent version."""
_GRACE_SECONDS = 2.0
"""How long a client that has stopped reading can keep a finished watch open."""
_EVENTS_BETWEEN_YIELDS = 500
_MAX_PART_BYTES = 64 << 10
_TIMER_SLACK_SECONDS = 0.005
"""uvloop rounds its timers to whole milliseconds, so they can fire early."""
_BATCH_FROM_WATCHERS = 20
_BATCH_SECONDS_PER_WATCHER = 0.000_3
_MAX_BATCH_SECONDS = 0.3
"""After an event that went to many watchers, the following events are batched for a while. Otherwise each
event of a burst would cost every watcher one socket write. A single event is never delayed."""


class WatchResponse(Response, Generic[ObjectT]):
    def __init__(
        self,
        store: Store,
        selection: Selection[ObjectT],
        options: WatchOptions,
        renderer: Renderer[ObjectT],
        budget: WatchBudget | None = None,
    ) -> None:
        self.raw_headers = [(b"content-type", JSON.encode())]
        self._store, self._selection, self._options, self._renderer = store, selection, options, renderer
        self._budget = budget
        self._loop = asyncio.get_running_loop()
        self._woken: asyncio.Future[None] | None = None
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0
        self._member_changed = False
        self.listen_to_member: Callable[[Callable[[], None]], contextlib.AbstractContextManager[object]]
        self.listen_to_member = contextlib.nullcontext
        """A member's watch on its slices gets an annotated bookmark when its Member changes."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, self._call = send, Call.of(scope)
        seconds = self._options.timeout_seconds or random.uniform(*_DEFAULT_TIMEOUT_SECONDS)
        self._call.streams_seconds = max(0, min(seconds, _MAX_TIMEOUT_SECONDS))
        self._ends_at = self._loop.time() + self._call.streams_seconds
        try:
            await self._store.prepare_watch(self._options.version)
            with (
                self._store.subscribe(
                    self._selection, self._options.version, with_state=self._options.with_state
                ) as subscription,
                self._admitted(scope, subscription),
            ):
                async with self._supervised(subscription, receive):
                    await self._start()
                    await self._stream(subscription)
                    await self._flush(more=False)
        except (TooOld, TooNew) as error:
            await self._start()
            self._unsent = [error_event(error.as_status())]
            await self._flush(more=False)

    def _admitted(
        self, scope: Scope, subscription: Subscription[ObjectT]
    ) -> contextlib.AbstractContextManager[None]:
        def end() -> None:
            """The delay lets the watch deliver the deletion of its Member."""
            self._loop.call_later(_GRACE_SECONDS, subscription.watcher.close)

        return self._budget.admit(scope, self._selection, end) if self._budget else contextlib.nullcontext()

    @contextlib.asynccontextmanager
    async def _supervised(self, subscription: Subscription[ObjectT], receive: Receive) -> AsyncIterator[None]:
        """Wake the stream on events and on close, and cancel it if it has ended but is stuck in a write."""
        watcher = subscription.watcher
        disconnect = asyncio.create_task(disconnected(receive))
        disconnect.add_done_callback(lambda _: watcher.close())
        try:
            async with asyncio.timeout_at(self._ends_at + _GRACE_SECONDS) as timeout:

                def on_close() -> None:
                    self._wake()
                    if not timeout.expired():
                        timeout.reschedule(self._loop.time() + _GRACE_SECONDS)

                watcher.on_event, watcher.on_close = self._wake, on_close
                try:
                    with self.listen_to_member(self._on_member_changed):
                        yield
                finally:
                    watcher.close()  # Closing reschedules the timeout, which fails outside its block.
        except TimeoutError:
            pass
        finally:
            disconnect.cancel()

    async def _stream(self, subscription: Subscription[ObjectT]) -> None:
        watcher, renderer, bookmarks = subscription.watcher, self._renderer, self._options.bookmarks
        sent_revision = subscription.past[-1].revision if subscription.past else subscription.revision
        if not await self._catch_up(subscription):
            return
        self._call.release_seats()
        bookmark_at = self._next_bookmark()
        timer = self._loop.call_at(bookmark_at, self._wake)
        try:
            while not self._has_ended(subscription):
                if events := watcher.take_all():
                    sent_revision, watchers = events[-1][1].revision, events[-1][1].watcher_count
                    if not await self._buffer(starmap(renderer.event, events), subscription):
                        return
                    del events  # Do not keep them in memory while waiting for a slow client.
                    await self._flush()
                    if watchers >= _BATCH_FROM_WATCHERS:
                        await asyncio.sleep(min(_MAX_BATCH_SECONDS, watchers * _BATCH_SECONDS_PER_WATCHER))
                elif self._unsent:
                    await self._flush()
                elif self._member_changed or self._loop.time() >= bookmark_at - _TIMER_SLACK_SECONDS:
                    # No event is queued, so the client has every event up to the cache's revision.
                    revision = self._store.cache.revision
                    if bookmarks and (revision > sent_revision or self._options.bookmark_seconds):
                        sent_revision = max(sent_revision, revision)
                        self._unsent.append(
                            renderer.bookmark(sent_revision, member_changed=self._member_changed)
                        )
                    self._member_changed = False
                    timer.cancel()
                    bookmark_at = self._next_bookmark()
                    timer = self._loop.call_at(bookmark_at, self._wake)
                else:
                    self._woken = self._loop.create_future()
                    await self._woken
        finally:
            timer.cancel()

    def _on_member_changed(self) -> None:
        self._member_changed = True
        self._wake()

    def _wake(self) -> None:
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)

    async def _catch_up(self, subscription: Subscription[ObjectT]) -> bool:
        """Send the initial events or the past events. Return False if the watch ended first."""
        if subscription.state is not None:
            async for batch in subscription.state:
                added = self._renderer.added(batch)
                if not await self._buffer(added, subscription) or self._has_ended(subscription):
                    return False
            if self._options.bookmarks:
                self._unsent.append(self._renderer.bookmark(subscription.revision, ends_initial_events=True))
        for at in range(0, len(subscription.past), _EVENTS_BETWEEN_YIELDS):
            if at:
                await asyncio.sleep(0)
            lines = (
                self._renderer.event(change, event)
                for event in subscription.past[at : at + _EVENTS_BETWEEN_YIELDS]
                if (change := event.change_for(self._selection))
            )
            if self._has_ended(subscription) or not await self._buffer(lines, subscription):
                return False
        subscription.past.clear()  # Otherwise a long watch would keep the past events in memory.
        return True

    def _has_ended(self, subscription: Subscription[ObjectT]) -> bool:
        return subscription.watcher.closed or self._loop.time() >= self._ends_at - _TIMER_SLACK_SECONDS

    def _next_bookmark(self) -> float:
        now, last = self._loop.time(), self._ends_at - _LAST_BOOKMARK_SECONDS
        latest = min(now + _BOOKMARK_SECONDS, last) if now < last - _TIMER_SLACK_SECONDS else self._ends_at
        return min(latest, now + (self._options.bookmark_seconds or _BOOKMARK_SECONDS))

    async def _start(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})

    async def _buffer(self, lines: Iterable[bytes], subscription: Subscription[ObjectT]) -> bool:
        """Buffer lines, since a socket write costs more than a line. Return False if the watch ended."""
        for line in lines:
            if self._unsent_bytes + len(line) < CHUNK_BYTES:
                self._unsent.append(line)
                self._unsent_bytes += len(line)
            else:
                await self._send_in_parts(line)
                await asyncio.sleep(0)
                if self._has_ended(subscription):
                    return False
        return True

    async def _flush(self, *, more: bool = True) -> None:
        body, self._unsent, self._unsent_bytes = b"".join(self._unsent), [], 0
        await self._send({"type": "http.response.body", "body": body, "more_body": more})

    async def _send_in_parts(self, line: bytes) -> None:
        """Watchers share a line. Sent whole, a large one would be copied for each client that has stalled."""
        for at in range(0, len(line), _MAX_PART_BYTES):
            self._unsent.append(line[at : at + _MAX_PART_BYTES])
            await self._flush()
