"""The one list-and-watch loop. It makes the lists, probes and watch requests that a store asks for."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from random import SystemRandom
from typing import Any, Literal, NamedTuple

import msgspec

from vnodeslice import _clock
from vnodeslice._api.ranges import EVERYTHING
from vnodeslice._informer.cache import Change, Version
from vnodeslice._informer.codec import Placement, WatchEvent, decode_event, decode_page
from vnodeslice._informer.shard_selector import cover, shard_selector
from vnodeslice._informer.store import InformerStore, Listing, Probe, Purpose
from vnodeslice._informer.watch_timing import ReconnectDelay, WatchTiming
from vnodeslice._kube.backoff import backoff, retry_after
from vnodeslice._kube.connection import JSON, LineStream, Params, Transport
from vnodeslice._kube.errors import ApiError, ConfigurationError, Unreachable, parse_error, printable
from vnodeslice._logging import RateLimitedWarning

log = logging.getLogger("vnodeslice")

Operation = Literal["list", "probe", "watch"]

# A quiet watch looks like a dead one. So each watch has a timeout, and is dropped if it outlasts that.
WATCH_SECONDS = 45.0
SILENCE_MARGIN_SECONDS = 10.0
_PAGE_SECONDS = 65.0  # kube-apiserver itself gives up after 60 s.
_PAGE_ATTEMPTS = 6
_WATCH_LIST_SECONDS = 3600  # A streamed list may take this long, if it is never silent for `_PAGE_SECONDS`.
_PROBE_SECONDS = 10.0
_WATCH_HEALTHY_SECONDS = 1.0  # A watch can be accepted and then end with an error.
_PAGE_BYTES = 4 << 20
_FIRST_PAGE_ITEMS = 25
_MAX_PAGE_ITEMS = 500
_FIRST_AUDIT_ITEMS = 1000
_MAX_AUDIT_ITEMS = 10_000
_YIELD_ITEMS = 1000

METADATA = f"{JSON};as=PartialObjectMetadata;g=meta.k8s.io;v=v1,{JSON}"
METADATA_LIST = f"{JSON};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,{JSON}"
_NOT_SERVED = "the API server does not serve it. Was its CRD deleted, or is this version no longer served?"
_RNG = SystemRandom()


class ListTarget(NamedTuple):
    """The collection to list and watch. `name` is used in log lines."""

    name: str
    path: str
    label_selector: str = ""
    field_selector: str = ""
    metadata_only: bool = False
    probe_path: str = ""  # This is the collection in one namespace, where a probe can ask for a single name.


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
        self._transport = transport
        self._set_target(target)
        self._rediscover = rediscover
        self._was_behind = False
        self._audit_limit = _FIRST_AUDIT_ITEMS
        self._placement = placement
        self._wake = wake
        self._on_status = on_status
        self._timing = timing or WatchTiming(WATCH_SECONDS)
        self._reconnect_delay = ReconnectDelay(self._timing, _RNG)
        self._waiting_to_reconnect = False
        selectors = {"labelSelector": target.label_selector, "fieldSelector": target.field_selector}
        self._selectors: Params = {name: value for name, value in selectors.items() if value}
        self._failures: Counter[Operation] = Counter()
        self._warned_of: Operation | None = None
        self._use_watch_list = True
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

    async def try_list(self, **selectors: str) -> Version:
        """List one item with the informer's selectors, and return the version of that consistent read."""
        return await self._read_version(self._target.path, {**self._selectors, **selectors})

    def _set_target(self, target: ListTarget) -> None:
        self._target = target
        self._probe_path = "" if "metadata.name" in target.field_selector else target.probe_path

    def _note_outage(self) -> None:
        if self._rediscover is not None:  # Our own server refuses a watch from the future by itself.
            self.store.watch_interrupted()
            self._wake()

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        status, began = self.store.status, time.thread_time()
        try:
            yield
        finally:
            status.cpu_seconds += time.thread_time() - began

    async def _current_version(self) -> Version:
        """Ask for one name if possible: kube-apiserver looks that up, but scans all objects for `limit=1`."""
        if self._probe_path:
            fields = ",".join(filter(None, [self._target.field_selector, "metadata.name=vnodeslice-probe"]))
            try:
                return await self._read_version(
                    self._probe_path, {**self._selectors, "fieldSelector": fields}
                )
            except ApiError as error:
                if error.code not in (400, 403, 404, 422):
                    raise
                self._probe_path = ""
        return await self.try_list()

    async def _read_version(self, path: str, selectors: Params) -> Version:
        body = await self._transport.request(
            "GET", path, params={**selectors, "limit": 1}, accept=METADATA_LIST, timeout=_PROBE_SECONDS
        )
        return decode_page(body).version

    def _start(self, operation: Operation, serves: object, job: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(job, name=f"vnodeslice {operation} {self._target.name}")
        task.add_done_callback(lambda _: self._wake())
        self._tasks[operation] = serves, task

    async def _probe(self, probe: Probe) -> None:
        try:
            self.store.finish_probe(probe, await self._current_version(), _clock.now())
            self._succeeded("probe")
        except Exception as error:
            await self._back_off("probe", error)
            self.store.abandon_probe(probe)

    async def _list(self, listing: Listing) -> None:
        self.lists += 1
        try:
            if self._rediscover is not None and listing.purpose is Purpose.RELIST and self.lists > 1:
                self._set_target(await self._rediscover())
            version = None if self.store.keeps_objects else await self._current_version()
            if version is None and self._use_watch_list and listing.purpose is not Purpose.AUDIT:
                version = await self._watch_list(listing)
            if version is None:
                version = await self._list_by_pages(listing)
            self.store.finish_list(listing, version)
            self._succeeded("list")
        except Exception as error:
            await self._back_off("list", error)
            self.store.abandon_list(listing)
            if _is_not_served(error):
                self.store.gap()

    async def _watch_list(self, listing: Listing) -> Version | None:
        """List by streaming the initial events. Return None if the server does not support that."""
        placement = self._placement()
        params = {
            "sendInitialEvents": "true",
            "resourceVersionMatch": "NotOlderThan",
            "timeoutSeconds": str(_WATCH_LIST_SECONDS),
            **self._shards(listing),
        }
        try:
            async with self._stream(params, _PAGE_SECONDS) as lines:
                while batch := await lines.batch():
                    self.store.status.active_at = _clock.now()
                    with self._decoding():
                        for event in map(_decode, batch):
                            if event.type == "ADDED":
                                self.store.listed(listing, placement.entry(event.object))
                            elif event.type != "BOOKMARK":
                                raise ApiError(400, message="a change came before the initial events ended")
                            elif (bookmark := decode_page(event.object)).ends_initial_events:
                                return bookmark.version
                    await asyncio.sleep(0)
        except ApiError as error:
            # kube-apiserver answers 422 without the feature, and 500 or 504 if its etcd is too old for it.
            if error.code not in (400, 422, 500, 504):
                raise
            log.debug("Listing %s by pages: %s", self._target.name, error)
        self._use_watch_list = False
        listing.items.clear()
        listing.moved.clear()
        return None

    async def _list_by_pages(self, listing: Listing) -> Version:
        placement = self._placement()
        audit = listing.purpose is Purpose.AUDIT
        accept = METADATA_LIST if audit or self._target.metadata_only else JSON
        limit = self._audit_limit if audit else _FIRST_PAGE_ITEMS
        params: dict[str, str | int] = {**self._selectors, **self._shards(listing)}
        while True:
            body = await self._read_page({**params, "limit": limit}, accept)
            with self._decoding():
                page = decode_page(body)
            items = page.items or []
            for start in range(0, len(items), _YIELD_ITEMS):
                self.store.status.active_at = _clock.now()
                with self._decoding():
                    for item in items[start : start + _YIELD_ITEMS]:
                        self.store.listed(listing, placement.entry(item))
                if len(items) > _YIELD_ITEMS:
                    await asyncio.sleep(0)
            if not page.metadata.next:
                return page.version
            params["continue"] = page.metadata.next
            if page.items:  # Pages are sized in bytes, because 500 large objects might not fit in memory.
                most = _MAX_AUDIT_ITEMS if audit else _MAX_PAGE_ITEMS
                limit = max(1, min(most, _PAGE_BYTES * len(page.items) // len(body)))
                if audit:
                    self._audit_limit = limit

    async def _read_page(self, params: Params, accept: str) -> bytes:
        """A later page is asked for again after a passing failure, so that the earlier ones are not lost."""
        attempts = _PAGE_ATTEMPTS if "continue" in params else 1
        while True:
            try:
                return await self._transport.request(
                    "GET", self._target.path, params=params, accept=accept, timeout=_PAGE_SECONDS
                )
            except (ApiError, Unreachable) as error:
                attempts -= 1
                if not attempts or (isinstance(error, ApiError) and error.code < 500 and error.code != 429):
                    raise
                await self._back_off("list", error)
                self.store.status.succeeded("list")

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
            finally:
                self._waiting_to_reconnect = False

    async def _watch_once(self, seconds: float) -> None:
        store, placement = self.store, self._placement()
        params = {"resourceVersion": str(store.position)}
        if store.watched_ranges:
            params["shardSelector"] = shard_selector(store.watched_ranges.ranges)
        async with self._stream(params, seconds) as lines:
            self._set_connected(True)
            self._reconnect_delay.opened(_clock.now())
            healthy = asyncio.get_running_loop().call_later(_WATCH_HEALTHY_SECONDS, self._watch_recovered)
            try:
                while batch := await lines.batch():
                    progress = store.progress
                    with self._decoding():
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
        for event in map(_decode, lines):
            if event.type == "BOOKMARK":
                store.bookmark(decode_page(event.object).version)
            else:
                kind = event.type
                store.apply(placement.entry(event.object), deleted=kind == "DELETED", added=kind == "ADDED")

    def _watch_recovered(self) -> None:
        self.store.status.succeeded("watch")
        if self._warned_of == "watch":
            self.warning.clear(f"Watching {self._target.name} again")

    def _shards(self, listing: Listing) -> dict[str, str]:
        if not self.store.watched_ranges:
            return {}
        return {"shardSelector": shard_selector(cover(segment.range for segment in listing.grants))}

    def _stream(self, params: Params, seconds: float) -> AbstractAsyncContextManager[LineStream]:
        common: Params = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "timeoutSeconds": max(1, int(seconds)),
        }
        return self._transport.stream(
            self._target.path,
            params={**self._selectors, **common, **params},
            accept=METADATA if self._target.metadata_only else JSON,
            read_timeout=seconds + SILENCE_MARGIN_SECONDS,
        )

    def _set_connected(self, connected: bool) -> None:
        self.connected = connected
        self._on_status(connected)

    def _succeeded(self, operation: Operation) -> None:
        self._failures[operation] = 0
        self.store.status.succeeded(operation)
        if operation == "list" and self.store.listing is None and self.store.position is not None:
            self.store.status.forget_refusals()
        if self._warned_of == operation:
            self.warning.clear(f"Reading {self._target.name} again")

    async def _back_off(self, operation: Operation, error: Exception) -> None:
        name = self._target.name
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


def _decode(line: bytes) -> WatchEvent:
    event = decode_event(line)
    if event.type == "ERROR":
        raise parse_error(bytes(event.object))
    return event


def _is_not_served(error: Exception) -> bool:
    return isinstance(error, ConfigurationError) or (isinstance(error, ApiError) and error.code == 404)


def _cannot_resume(error: Exception) -> bool:
    """Whether the server has compacted our version or, as after a restore, has never seen it."""
    return isinstance(error, ApiError) and (
        error.code == 410 or "Too large resource version" in error.message
    )
