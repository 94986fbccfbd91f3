"""The one list-and-watch loop. It makes the lists, probes and watch requests that a store asks for."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from random import SystemRandom
from typing import Any, Literal

import msgspec

from vnodeslice import _clock
from vnodeslice._api.ranges import EVERYTHING
from vnodeslice._informer.cache import Change
from vnodeslice._informer.codec import Placement, decode_page
from vnodeslice._informer.collection_reader import CollectionReader, ListTarget, decode_line
from vnodeslice._informer.listing import Listing, Purpose
from vnodeslice._informer.probes import Probe
from vnodeslice._informer.shard_selector import shard_selector
from vnodeslice._informer.store import InformerStore
from vnodeslice._informer.watch_timing import RECONNECT_POLL_SECONDS, ReconnectDelay, WatchTiming
from vnodeslice._kube.backoff import backoff, retry_after
from vnodeslice._kube.connection import Transport
from vnodeslice._kube.errors import ApiError, ConfigurationError, Unreachable, printable
from vnodeslice._logging import RateLimitedWarning

log = logging.getLogger("vnodeslice")

Operation = Literal["list", "probe", "watch"]

# A quiet watch looks like a dead one. So each watch has a timeout, and is dropped if it outlasts that.
WATCH_SECONDS = 45.0
SILENCE_MARGIN_SECONDS = 10.0
_WATCH_HEALTHY_SECONDS = 1.0  # A watch can be accepted and then end with an error.
_NOT_SERVED = "the API server does not serve it. Was its CRD deleted, or is this version no longer served?"
_RNG = SystemRandom()


class Reflector:
    """Its owner calls `sync` after each call of `wake`, after changing the store, and at `store.wake_at()`.

    `on_status` is called with True whenever a watch is established, and with False whenever a request fails.
    A reflector with `rediscover` calls it before it lists again, and is given the collection's new target.
    """

    def __init__(
        self,
        transport: Transport,
        target: ListTarget,
        store: InformerStore,
        placement: Callable[[], Placement],
        wake: Callable[[], object],
        *,
        timing: WatchTiming | None = None,
        on_status: Callable[[bool], object] = lambda healthy: None,
        rediscover: Callable[[], Awaitable[ListTarget]] | None = None,
    ) -> None:
        self.store = store
        self.warning = RateLimitedWarning()
        self.lists = 0
        self.connected = False
        self._name = target.name
        self.reader = CollectionReader(transport, target, store, placement, partial(self._back_off, "list"))
        self._rediscover = rediscover
        self._was_behind = False
        self._placement = placement
        self._wake = wake
        self._on_status = on_status
        self._timing = timing or WatchTiming(WATCH_SECONDS)
        self._reconnect_delay = ReconnectDelay(self._timing, _RNG)
        self._waiting_to_reconnect = False
        self._failures: Counter[Operation] = Counter()
        self._warned_of: Operation | None = None
        self._stopped = False
        # Each task is stored with the listing, probe or watch id that it serves.
        self._tasks: dict[Operation, tuple[object, asyncio.Task[None]]] = {}

    def sync(self, now: float) -> None:
        """Start the requests that the store wants, and cancel those that it no longer wants."""
        if self._stopped:
            return
        store = self.store
        listing, probe = store.begin_list(now), store.begin_probe()
        if not store.behind:
            store.status.succeeded("list")
            if store.position is None:  # With no range to cache, nothing is read, and so nothing fails.
                store.status.succeeded("watch")
        elif not self._was_behind or ((listing or probe) and store.status.failure is None):
            store.status.active_at = now
        self._was_behind = store.behind
        watch_id = store.watch_id if store.position is not None else None
        wanted = {"list": store.listing, "probe": store.probe, "watch": watch_id}
        for operation in [each for each, (serves, _) in self._tasks.items() if serves != wanted[each]]:
            self._tasks.pop(operation)[1].cancel()
        if listing is not None:
            self._start("list", listing, self._list(listing))
        if probe is not None:
            self._start("probe", probe, self._probe(probe))
        if watch_id is not None and "watch" not in self._tasks:
            self._start("watch", watch_id, self._watch())

    def reconnect(self) -> None:
        """Resume the watch on a new connection, as the old one may have died silently."""
        if "watch" in self._tasks:
            self._tasks.pop("watch")[1].cancel()
            self._note_outage()

    def skip_reconnect_delay(self) -> None:
        if self._waiting_to_reconnect:
            self.reconnect()

    def stop(self) -> None:
        self._stopped, self.connected = True, False
        for _, task in self._tasks.values():
            task.cancel()

    async def close(self) -> None:
        self.stop()
        await asyncio.gather(*(task for _, task in self._tasks.values()), return_exceptions=True)

    def _note_outage(self) -> None:
        if self._rediscover is not None:  # Our own server refuses a watch from the future by itself.
            self.store.watch_interrupted()
            self._wake()

    def _start(self, operation: Operation, serves: object, job: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(job, name=f"vnodeslice {operation} {self._name}")
        task.add_done_callback(lambda _: self._wake())
        self._tasks[operation] = serves, task

    async def _probe(self, probe: Probe) -> None:
        try:
            self.store.finish_probe(probe, await self.reader.current_version(), _clock.now())
            self._succeeded("probe")
        except Exception as error:
            await self._back_off("probe", error)
            self.store.abandon_probe(probe)

    async def _list(self, listing: Listing) -> None:
        self.lists += 1
        try:
            if self._rediscover is not None and listing.purpose is Purpose.RELIST and self.lists > 1:
                self.reader.set_target(await self._rediscover())
            self.store.finish_list(listing, await self.reader.list(listing))
            self._succeeded("list")
        except Exception as error:
            await self._back_off("list", error)
            self.store.abandon_list(listing)
            if _is_not_served(error):
                self.store.gap()

    async def _watch(self) -> None:
        while True:
            began, seconds = _clock.now(), self._timing.timeout_seconds * _RNG.uniform(0.7, 1.3)
            must_relist, interrupted = self._timing.relist, False
            try:
                await self._watch_once(seconds)
                if (ended := _clock.now()) - began < 1.0:
                    raise Unreachable("the server ended the watch at once")
                self._succeeded("watch")
            except Exception as error:
                if (ended := _clock.now()) - began > SILENCE_MARGIN_SECONDS:
                    self._failures["watch"] = 0
                must_relist, interrupted = must_relist or _cannot_resume(error), True
                await self._back_off("watch", error)
                if _is_not_served(error):
                    self.store.gap()
                    return
            if must_relist:
                self.store.watch_expired()
                return
            if interrupted or ended - began < seconds - 2.0:
                self._note_outage()
            delay = self._reconnect_delay.after(began, seconds, ended)
            self.connected = self.connected and not delay
            self._waiting_to_reconnect = True
            try:
                await asyncio.sleep(delay)
                while not self._timing.may_reconnect(_clock.now()):
                    self.connected = False
                    await asyncio.sleep(RECONNECT_POLL_SECONDS)
            finally:
                self._waiting_to_reconnect = False

    async def _watch_once(self, seconds: float) -> None:
        store, placement = self.store, self._placement()
        params = {"resourceVersion": str(store.position), "timeoutSeconds": str(max(1, int(seconds)))}
        if store.watched_ranges:
            params["shardSelector"] = shard_selector(store.watched_ranges.ranges)
        async with self.reader.stream(params, read_timeout=seconds + SILENCE_MARGIN_SECONDS) as lines:
            self._set_connected(True)
            self._reconnect_delay.opened(_clock.now())
            healthy = asyncio.get_running_loop().call_later(_WATCH_HEALTHY_SECONDS, self._watch_recovered)
            try:
                while batch := await lines.batch():
                    progress = store.progress
                    with self.reader.decoding():
                        self._apply(batch, placement)
                    if store.progress != progress:
                        self._wake()
                    # A read that finds bytes waiting does not yield to the event loop.
                    await asyncio.sleep(0)
            finally:
                healthy.cancel()

    def _apply(self, lines: list[bytes], placement: Placement) -> None:
        store = self.store
        if store.waits_for_watch:
            store.status.active_at = _clock.now()
        for event in map(decode_line, lines):
            if event.type == "BOOKMARK":
                store.bookmark(decode_page(event.object).version)
            else:
                kind = event.type
                store.apply(placement.entry(event.object), deleted=kind == "DELETED", added=kind == "ADDED")

    def _watch_recovered(self) -> None:
        self.store.status.succeeded("watch")
        if self._warned_of == "watch":
            self.warning.clear(f"Watching {self._name} again")

    def _set_connected(self, connected: bool) -> None:
        self.connected = connected
        self._on_status(connected)

    def _succeeded(self, operation: Operation) -> None:
        self._failures[operation] = 0
        self.store.status.succeeded(operation)
        if operation == "list" and self.store.listing is None and self.store.position is not None:
            self.store.status.forget_refusals()
        if self._warned_of == operation:
            self.warning.clear(f"Reading {self._name} again")

    async def _back_off(self, operation: Operation, error: Exception) -> None:
        name = self._name
        self._failures[operation] += 1
        self._set_connected(False)
        message = _NOT_SERVED if getattr(error, "code", 0) == 404 else printable(str(error))
        refused = _is_not_served(error) or getattr(error, "code", 0) == 403
        if operation != "probe":  # A list takes the place of a probe that fails.
            self.store.status.failed(operation, message, _clock.now(), refused=refused)
            self._wake()
        if not isinstance(error, ApiError | Unreachable | ConfigurationError | msgspec.DecodeError):
            log.error("Failed to %s %s", operation, name, exc_info=error)
        elif self._failures[operation] == 1 and getattr(error, "code", 410) == 410 and not refused:
            # One broken connection or one expired version is normal.
            log.debug("Cannot %s %s: %s", operation, name, error)
        else:
            self._warned_of = operation
            self.warning.warn(f"Cannot {operation} {name}, retrying: {message}")
        delay = backoff(self._failures[operation], _RNG, first=0.1, most=5.0)
        await asyncio.sleep(max(delay, retry_after(error, most=60.0)))


class CollectionWatch(Reflector):
    """A reflector that keeps a whole collection in a store of its own, and needs no calls to `sync`."""

    def __init__(
        self,
        transport: Transport,
        target: ListTarget,
        on_change: Callable[[Change], None],
        *,
        timing: WatchTiming | None = None,
        on_status: Callable[[bool], object] = lambda healthy: None,
    ) -> None:
        store = InformerStore(sharded=False)
        store.cache.subscribe(on_change)
        super().__init__(
            transport, target, store, lambda: Placement(None), self.start, timing=timing, on_status=on_status
        )

    @property
    def has_synced(self) -> bool:
        return self.store.is_warm(EVERYTHING)

    def start(self) -> None:
        self.sync(_clock.now())


def _is_not_served(error: Exception) -> bool:
    return isinstance(error, ConfigurationError) or (isinstance(error, ApiError) and error.code == 404)


def _cannot_resume(error: Exception) -> bool:
    """Whether the server has compacted our version or, as after a restore, has never seen it."""
    return isinstance(error, ApiError) and (
        error.code == 410 or "Too large resource version" in error.message
    )
