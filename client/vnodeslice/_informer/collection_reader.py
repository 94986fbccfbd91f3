"""The requests that read one collection: probes of its version, lists, and the opening of watches."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import NamedTuple

from vnodeslice import _clock
from vnodeslice._api.kinds import BUDGET_EXCEEDED
from vnodeslice._informer.cache import Version
from vnodeslice._informer.codec import Placement, WatchEvent, decode_event, decode_page
from vnodeslice._informer.listing import Listing, Purpose
from vnodeslice._informer.shard_selector import cover, shard_selector
from vnodeslice._informer.store import InformerStore
from vnodeslice._kube.connection import JSON, LineStream, Params, Transport
from vnodeslice._kube.errors import ApiError, Unreachable, first_cause, parse_error

log = logging.getLogger("vnodeslice")

_PAGE_SECONDS = 65.0  # kube-apiserver itself gives up after 60 s.
_PAGE_ATTEMPTS = 6
_WATCH_LIST_SECONDS = 3600  # A streamed list may take this long, if it is never silent for `_PAGE_SECONDS`.
_PROBE_SECONDS = 10.0
_PAGE_BYTES = 4 << 20
_FIRST_PAGE_ITEMS = 25
_MAX_PAGE_ITEMS = 500
_FIRST_AUDIT_ITEMS = 1000
_MAX_AUDIT_ITEMS = 10_000
_YIELD_ITEMS = 1000

METADATA = f"{JSON};as=PartialObjectMetadata;g=meta.k8s.io;v=v1,{JSON}"
METADATA_LIST = f"{JSON};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,{JSON}"


class ListTarget(NamedTuple):
    """The collection to list and watch. `name` is used in log lines."""

    name: str
    path: str
    label_selector: str = ""
    field_selector: str = ""
    metadata_only: bool = False
    probe_path: str = ""  # This is the collection in one namespace, where a probe can ask for a single name.


class CollectionReader:
    """`back_off` is awaited before a page that has failed is asked for again."""

    def __init__(
        self,
        transport: Transport,
        target: ListTarget,
        store: InformerStore,
        placement: Callable[[], Placement],
        back_off: Callable[[Exception], Awaitable[None]],
    ) -> None:
        self.set_target(target)
        self._transport = transport
        self._store = store
        self._placement = placement
        self._back_off = back_off
        selectors = {"labelSelector": target.label_selector, "fieldSelector": target.field_selector}
        self._selectors: Params = {name: value for name, value in selectors.items() if value}
        self._audit_limit = _FIRST_AUDIT_ITEMS
        self._use_watch_list = True

    def set_target(self, target: ListTarget) -> None:
        self.target = target
        self._probe_path = "" if "metadata.name" in target.field_selector else target.probe_path

    async def try_list(self, **selectors: str) -> Version:
        """List one item with the informer's selectors, and return the version of that consistent read."""
        return await self._read_version(self.target.path, {**self._selectors, **selectors})

    @contextmanager
    def decoding(self) -> Iterator[None]:
        status, began = self._store.status, time.thread_time()
        try:
            yield
        finally:
            status.cpu_seconds += time.thread_time() - began

    async def current_version(self) -> Version:
        """Ask for one name if possible: kube-apiserver looks that up, but scans all objects for `limit=1`."""
        if self._probe_path:
            fields = ",".join(filter(None, [self.target.field_selector, "metadata.name=vnodeslice-probe"]))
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

    async def list(self, listing: Listing) -> Version:
        """Pass the collection's items to the store, and return the version of the list."""
        if not self._store.keeps_objects:
            return await self.current_version()
        streamed = self._use_watch_list and listing.purpose is not Purpose.AUDIT
        version = await self._watch_list(listing) if streamed else None
        return await self._list_by_pages(listing) if version is None else version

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
            async with self.stream(params, read_timeout=_PAGE_SECONDS) as lines:
                while batch := await lines.batch():
                    self._store.status.active_at = _clock.now()
                    with self.decoding():
                        for event in map(decode_line, batch):
                            if event.type == "ADDED":
                                self._store.listed(listing, placement.entry(event.object))
                            elif event.type != "BOOKMARK":
                                raise ApiError(400, message="a change came before the initial events ended")
                            elif (bookmark := decode_page(event.object)).ends_initial_events:
                                return bookmark.version
                    await asyncio.sleep(0)
        except ApiError as error:
            # kube-apiserver answers 422 without the feature, and 500 or 504 if its etcd is too old for it.
            # The vnodeslice server has a budget for watches, but none for lists.
            if error.code not in (400, 422, 500, 504) and first_cause(error) != BUDGET_EXCEEDED:
                raise
            log.debug("Listing %s by pages: %s", self.target.name, error)
        self._use_watch_list = False
        listing.items.clear()
        listing.moved.clear()
        return None

    async def _list_by_pages(self, listing: Listing) -> Version:
        placement = self._placement()
        audit = listing.purpose is Purpose.AUDIT
        accept = METADATA_LIST if audit or self.target.metadata_only else JSON
        limit = self._audit_limit if audit else _FIRST_PAGE_ITEMS
        params: dict[str, str | int] = {**self._selectors, **self._shards(listing)}
        while True:
            body = await self._read_page({**params, "limit": limit}, accept)
            with self.decoding():
                page = decode_page(body)
            items = page.items or []
            for start in range(0, len(items), _YIELD_ITEMS):
                self._store.status.active_at = _clock.now()
                with self.decoding():
                    for item in items[start : start + _YIELD_ITEMS]:
                        self._store.listed(listing, placement.entry(item))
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
                    "GET", self.target.path, params=params, accept=accept, timeout=_PAGE_SECONDS
                )
            except (ApiError, Unreachable) as error:
                attempts -= 1
                if not attempts or (isinstance(error, ApiError) and error.code < 500 and error.code != 429):
                    raise
                await self._back_off(error)
                self._store.status.succeeded("list")

    def _shards(self, listing: Listing) -> dict[str, str]:
        if not self._store.watched_ranges:
            return {}
        return {"shardSelector": shard_selector(cover(segment.range for segment in listing.grants))}

    def stream(self, params: Params, *, read_timeout: float) -> AbstractAsyncContextManager[LineStream]:
        return self._transport.stream(
            self.target.path,
            params={**self._selectors, "watch": "true", "allowWatchBookmarks": "true", **params},
            accept=METADATA if self.target.metadata_only else JSON,
            read_timeout=read_timeout,
        )


def decode_line(line: bytes) -> WatchEvent:
    event = decode_event(line)
    if event.type == "ERROR":
        raise parse_error(bytes(event.object))
    return event
