"""The I/O around one store: it carries out the lists, the probes and the watch that the store asks for."""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from random import Random
from typing import Any

import msgspec

from vnodeslice import _clock
from vnodeslice._core.backoff import backoff
from vnodeslice._core.cache import Version
from vnodeslice._core.codec import Event, Page, Placement, decode_event, decode_page
from vnodeslice._core.coverage import cover, shard_selector
from vnodeslice._core.pacing import Pace, Rests
from vnodeslice._core.store import Listing, Probe, Purpose, Store
from vnodeslice._kube.connection import JSON, Connection, Lines, Params
from vnodeslice._kube.errors import ApiError, Unreachable, parse_error, printable
from vnodeslice._narration import Complaint
from vnodeslice._resource import Resource

log = logging.getLogger("vnodeslice")

# A quiet watch cannot be told from a dead one, so each is asked to end, and given up if it does not.
WATCH_SECONDS = 45.0
SILENCE_MARGIN_SECONDS = 10.0
_PAGE_SECONDS = 65.0  # kube-apiserver gives up at 60
_PROBE_SECONDS = 10.0
_PAGE_BYTES = 4 << 20
_FIRST_PAGE_ITEMS = 25
_MOST_PAGE_ITEMS = 500
_FIRST_AUDIT_ITEMS = 1000
_MOST_AUDIT_ITEMS = 10_000
_YIELD_ITEMS = 1000

_METADATA = f"{JSON};as=PartialObjectMetadata;g=meta.k8s.io;v=v1,{JSON}"
_METADATA_LIST = f"{JSON};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,{JSON}"


class Reflector:
    def __init__(
        self,
        connection: Connection,
        resource: Resource,
        path: str,
        store: Store,
        placement: Callable[[], Placement],
        wake: Callable[[], None],
        *,
        pace: Pace | None = None,
        probe_path: str = "",
    ) -> None:
        self.store = store
        self.trouble = Complaint()
        self.lists = 0
        self.failing_since = math.inf  # the first failure since a watch last opened
        self._connection = connection
        self._resource = resource
        self._path = path
        self._probe_path = "" if "metadata.name" in resource.field_selector else probe_path
        self._audit_limit = _FIRST_AUDIT_ITEMS
        self._placement = placement
        self._wake = wake
        self._pace = pace or Pace(WATCH_SECONDS)
        self._resting = False
        selectors = {"labelSelector": resource.label_selector, "fieldSelector": resource.field_selector}
        self._selectors: Params = {name: value for name, value in selectors.items() if value}
        self._rng = Random()
        self._rests = Rests(self._pace, self._rng)
        self._failures = {"list": 0, "probe": 0, "watch": 0}
        self._streams_lists = True
        self._jobs: dict[str, tuple[object, asyncio.Task[None]]] = {}  # each with what it is for

    def drive(self, now: float) -> None:
        """Bring the running tasks in line with what the store wants."""
        store = self.store
        listing, probe = store.begin_list(now), store.begin_probe()
        watch_id = store.watch_id if store.position is not None else None
        for name, wanted in (("list", store.listing), ("probe", store.probe), ("watch", watch_id)):
            if name in self._jobs and self._jobs[name][0] != wanted:
                self._jobs.pop(name)[1].cancel()
        if listing is not None:
            self._start("list", listing, self._list(listing))
        if probe is not None:
            self._start("probe", probe, self._probe(probe))
        if watch_id is not None and "watch" not in self._jobs:
            self._start("watch", watch_id, self._watch())

    def reconnect(self) -> None:
        """Resume the watch on a new connection, as the old one may have died without a word."""
        if "watch" in self._jobs:
            self._jobs.pop("watch")[1].cancel()

    def hurry(self) -> None:
        """Resume a broken watch now, if it is waiting for others to go first."""
        if self._resting:
            self.reconnect()

    async def close(self) -> None:
        tasks = [task for _, task in self._jobs.values()]
        self._jobs.clear()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def try_list(self) -> Version:
        """A consistent list of one item, just as the informer would list."""
        return await self._version(self._path, self._selectors)

    async def _current_version(self) -> Version:
        """kube-apiserver walks all objects even for `limit=1`, but looks one name up directly."""
        if self._probe_path:
            fields = ",".join(filter(None, [self._resource.field_selector, "metadata.name=vnodeslice-probe"]))
            try:
                return await self._version(self._probe_path, {**self._selectors, "fieldSelector": fields})
            except ApiError as error:
                if error.code not in (400, 403, 404, 422):
                    raise
                self._probe_path = ""
        return await self.try_list()

    async def _version(self, path: str, selectors: Params) -> Version:
        body = await self._connection.request(
            "GET", path, params={**selectors, "limit": 1}, accept=_METADATA_LIST, timeout=_PROBE_SECONDS
        )
        return decode_page(body).version

    def _start(self, name: str, purpose: object, job: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(job, name=f"vnodeslice {name} {self._resource.name}")
        task.add_done_callback(lambda _: self._wake())
        self._jobs[name] = purpose, task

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
            version = None
            if self._streams_lists and listing.purpose is not Purpose.AUDIT:
                version = await self._list_by_stream(listing)
            if version is None:
                version = await self._list_by_pages(listing)
            self.store.finish_list(listing, version)
            self._succeeded("list")
        except Exception as error:
            await self._back_off("list", error)
            self.store.abandon_list(listing)

    async def _list_by_stream(self, listing: Listing) -> Version | None:
        """WatchList. None if this server cannot do it."""
        placement = self._placement()
        params = {"sendInitialEvents": "true", "resourceVersionMatch": "NotOlderThan", **self._only(listing)}
        try:
            async with self._stream(params, _PAGE_SECONDS) as lines:
                while batch := await lines.batch():
                    for event in map(_decode, batch):
                        if event.type == "ADDED":
                            self.store.listed(listing, placement.entry(event.object))
                        elif (
                            event.type == "BOOKMARK"
                            and (end := decode_page(event.object)).ends_initial_events
                        ):
                            return end.version
                        elif event.type != "BOOKMARK":
                            raise ApiError(400, message="a change came before the initial events had ended")
                    await asyncio.sleep(0)
        except ApiError as error:
            # kube-apiserver answers 422 without the feature, and 500 or 504 on an etcd too old for it.
            if error.code not in (400, 422, 500, 504):
                raise
            log.debug("Listing %s by pages: %s", self._resource.name, error)
        self._streams_lists = False
        listing.items.clear()
        return None

    async def _list_by_pages(self, listing: Listing) -> Version:
        placement = self._placement()
        audit = listing.purpose is Purpose.AUDIT
        accept = _METADATA_LIST if audit or self._resource.metadata_only else JSON
        limit = self._audit_limit if audit else _FIRST_PAGE_ITEMS
        params: dict[str, str | int] = {**self._selectors, **self._only(listing)}
        while True:
            body = await self._connection.request(
                "GET", self._path, params={**params, "limit": limit}, accept=accept, timeout=_PAGE_SECONDS
            )
            page: Page = decode_page(body)
            for count, item in enumerate(page.items or (), 1):
                self.store.listed(listing, placement.entry(item))
                if count % _YIELD_ITEMS == 0:
                    await asyncio.sleep(0)
            if not page.metadata.next:
                return page.version
            params["continue"] = page.metadata.next
            if page.items:  # size pages by their bytes, as 500 large objects would not fit in memory
                most = _MOST_AUDIT_ITEMS if audit else _MOST_PAGE_ITEMS
                limit = max(1, min(most, _PAGE_BYTES * len(page.items) // len(body)))
                if audit:
                    self._audit_limit = limit

    async def _watch(self) -> None:
        while True:
            began, seconds = _clock.now(), self._pace.seconds * self._rng.uniform(0.7, 1.3)
            try:
                await self._watch_once(seconds)
                if _clock.now() - began < 1.0:
                    raise Unreachable("the server ended the watch at once")
                self._succeeded("watch")
                ended = _clock.now()
            except Exception as error:
                if (ended := _clock.now()) - began > SILENCE_MARGIN_SECONDS:
                    self._failures["watch"] = 0
                lost = isinstance(error, ApiError) and (error.code == 410 or _too_large(error))
                await self._back_off("watch", error)
                if lost:
                    self.store.gap()
                    return
            self._resting = True
            try:
                await asyncio.sleep(self._rests.after(began, seconds, ended))
            finally:
                self._resting = False

    async def _watch_once(self, seconds: float) -> None:
        store, placement = self.store, self._placement()
        params = {"resourceVersion": str(store.position)}
        if store.coverage:
            params["shardSelector"] = shard_selector(store.coverage.ranges)
        async with self._stream(params, seconds) as lines:
            self.failing_since = math.inf
            self._rests.opened(_clock.now())
            if self.trouble.text.startswith("Cannot watch"):
                self.trouble.clear(f"Watching {self._resource.name} again")
            while batch := await lines.batch():
                progress = store.progress
                for line in batch:
                    event = _decode(line)
                    if event.type == "BOOKMARK":
                        store.bookmark(decode_page(event.object).version)
                    else:
                        store.apply(placement.entry(event.object), deleted=event.type == "DELETED")
                if store.progress != progress:
                    self._wake()
                await asyncio.sleep(0)  # a read that finds bytes waiting does not yield

    def _only(self, listing: Listing) -> dict[str, str]:
        if not self.store.coverage:
            return {}
        return {"shardSelector": shard_selector(cover(segment.range for segment in listing.demands))}

    def _stream(self, params: Params, seconds: float) -> AbstractAsyncContextManager[Lines]:
        common: Params = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "timeoutSeconds": max(1, int(seconds)),
        }
        return self._connection.stream(
            self._path,
            params={**self._selectors, **common, **params},
            accept=_METADATA if self._resource.metadata_only else JSON,
            read_timeout=seconds + SILENCE_MARGIN_SECONDS,
        )

    def _succeeded(self, what: str) -> None:
        self._failures[what] = 0
        if self.trouble.text.startswith(f"Cannot {what}"):
            self.trouble.clear(f"Reading {self._resource.name} again")

    async def _back_off(self, what: str, error: Exception) -> None:
        self._failures[what] += 1
        self.failing_since = min(self.failing_since, _clock.now())
        if not isinstance(error, ApiError | Unreachable | msgspec.DecodeError):
            log.error("Failed to %s %s", what, self._resource.name, exc_info=error)
        elif self._failures[what] == 1 and getattr(error, "code", 410) == 410:
            log.debug("Cannot %s %s: %s", what, self._resource.name, error)  # once is routine
        else:
            self.trouble.say(f"Cannot {what} {self._resource.name}, retrying: {printable(str(error))}")
        delay = backoff(self._failures[what], self._rng, first=0.1, most=5.0)
        await asyncio.sleep(max(delay, min(getattr(error, "retry_after", None) or 0.0, 60.0)))


def _decode(line: bytes) -> Event:
    event = decode_event(line)
    if event.type == "ERROR":
        raise parse_error(bytes(event.object))
    return event


def _too_large(error: ApiError) -> bool:
    """The server has never seen our version, as after a restore."""
    return "Too large resource version" in error.message
