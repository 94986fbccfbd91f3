"""Lists and watches etcd to keep the cache in sync, and lets callers wait until the cache is fresh."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from vnodeslice_server.storage.cache import WatchCache, is_control_key
from vnodeslice_server.storage.entries import CacheEntry
from vnodeslice_server.storage.errors import StorageError, TooOld, Unavailable, UnknownFormat
from vnodeslice_server.storage.etcd import Etcd
from vnodeslice_server.storage.records import GuardedWrite, Record
from vnodeslice_server.storage.tasks import first_of

log = logging.getLogger(__name__)

FORMAT_KEY = "format"
FORMAT_VERSION = b"1"

CATCH_UP_SECONDS = 3.0
_PROBE_SECONDS = 1.0
_OUT_OF_SYNC_SECONDS = 8.0
_RETRY_SECONDS = 0.2
_FIRST_LOAD_RETRY_SECONDS = 0.5
_LOAD_PAGE = 1_000


class _RevisionWentBack(Exception):
    """etcd is at an older revision than the cache, so it was wiped or restored."""


class EtcdReflector:
    def __init__(self, etcd: Etcd, cache: WatchCache) -> None:
        self.loaded = asyncio.Event()
        self._etcd = etcd
        self._cache = cache
        self._cache_waiters: dict[asyncio.Future[None], Callable[[], bool]] = {}
        self._revision_waiters: list[asyncio.Future[int]] = []
        self._revision_task: asyncio.Task[None] | None = None
        self._went_back = False
        self._confirmed_at = float("-inf")

    @property
    def in_sync(self) -> bool:
        return time.monotonic() - self._confirmed_at < _OUT_OF_SYNC_SECONDS

    async def load(self) -> None:
        """Fill the cache from one revision of etcd. The old contents stay until the list is complete."""
        await self._check_format()
        entries: list[CacheEntry[Any]] = []
        control_keys: list[Record] = []
        start, revision = "", 0
        while True:
            page = await self._etcd.range(start, None, revision=revision, limit=_LOAD_PAGE)
            revision = page.revision
            entries += filter(None, map(self._cache.decode_or_reuse, page.records))
            control_keys += filter(is_control_key, page.records)
            if not page.remaining:
                break
            start = page.records[-1].key + "\0"
        self._cache.reset(entries, control_keys, revision, time.monotonic())
        self._went_back = False
        self._confirmed_at = time.monotonic()
        self.loaded.set()
        self._wake_waiters()
        log.info("loaded %d objects at revision %d", len(entries), revision)

    async def run(self) -> None:
        """List and watch etcd until cancelled. Raises UnknownFormat if a newer release wrote the data."""
        await self._first_load()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._clean_up_periodically())
            reload = warned = False
            while True:
                confirmed_at = self._confirmed_at
                try:
                    if reload:
                        await self.load()
                        reload = False
                    # This detects a restored etcd, whose watch would wait silently for the cache's revision.
                    await self.latest_revision()
                    await first_of(self._watch(), self._probe())
                except UnknownFormat:
                    raise
                except (TooOld, _RevisionWentBack):
                    log.warning("etcd was compacted past the cache's revision, or restored; relisting it")
                    reload = True
                except StorageError as error:
                    if not warned or self._confirmed_at > confirmed_at:
                        log.warning("lost the watch on etcd, and will resume it: %s", error)
                    warned = True
                await asyncio.sleep(_RETRY_SECONDS)

    async def wait_until(self, condition: Callable[[], bool], seconds: float | None) -> bool:
        """Wait until a condition on the cache holds. Return False if the wait timed out."""
        if condition():
            return True
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._cache_waiters[waiter] = condition
        try:
            await asyncio.wait([waiter], timeout=seconds)
            return waiter.done()
        finally:
            del self._cache_waiters[waiter]

    async def wait_for_revision(self, revision: int) -> bool:
        return await self.wait_until(
            lambda: self._cache.revision >= revision and not self._went_back, CATCH_UP_SECONDS
        )

    async def latest_revision(self) -> int:
        """Return etcd's revision, from a request sent after this call began. Waiting callers share it."""
        waiter: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._revision_waiters.append(waiter)
        if self._revision_task is None or self._revision_task.done():
            self._revision_task = asyncio.create_task(self._fetch_revisions())
        return await waiter

    async def _fetch_revisions(self) -> None:
        while self._revision_waiters:
            waiters, self._revision_waiters = self._revision_waiters, []
            cached = self._cache.revision
            try:
                revision = await self._etcd.revision()
            except StorageError as error:
                for waiter in waiters:
                    if not waiter.done():
                        waiter.set_exception(Unavailable(str(error)))
            else:
                self._went_back |= revision < min(cached, self._cache.revision)
                for waiter in waiters:
                    if not waiter.done():
                        waiter.set_result(revision)

    async def _first_load(self) -> None:
        last_error = ""
        while not self.loaded.is_set():
            try:
                await self.load()
            except UnknownFormat:
                raise
            except StorageError as error:
                if last_error != (last_error := str(error)):
                    log.warning("waiting for etcd: %s", error)
                await asyncio.sleep(_FIRST_LOAD_RETRY_SECONDS)

    async def _watch(self) -> None:
        async with aclosing(self._etcd.watch(self._cache.revision)) as batches:
            async for batch in batches:
                self._cache.apply(batch.records, batch.revision, time.monotonic())
                _require_known_format(self._cache.control_keys.get(FORMAT_KEY))
                self._wake_waiters()

    async def _probe(self) -> None:
        """A watch can go silent without failing, so compare the cache's revision with etcd's periodically."""
        while not self._went_back:
            asked_at, before = time.monotonic(), self._cache.revision
            if await self.wait_for_revision(await self.latest_revision()):
                self._confirmed_at = asked_at
                await asyncio.sleep(_PROBE_SECONDS)
            elif self._cache.revision == before and not self._went_back:
                raise Unavailable("the watch delivers nothing, although etcd has newer revisions")
        raise _RevisionWentBack

    async def _clean_up_periodically(self) -> None:
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            for collection in self._cache:
                collection.trim(time.monotonic())
                collection.close_lagging_watchers()
            if not self.in_sync:
                self._cache.close_watchers()  # Their clients move to a replica that can still reach etcd.

    async def _check_format(self) -> None:
        page = await self._etcd.range(FORMAT_KEY, FORMAT_KEY + "\0")
        if not page.records and await self._etcd.commit(GuardedWrite(FORMAT_KEY, FORMAT_VERSION, 0)) is None:
            page = await self._etcd.range(FORMAT_KEY, FORMAT_KEY + "\0")
        for record in page.records:
            _require_known_format(record)

    def _wake_waiters(self) -> None:
        for waiter, condition in self._cache_waiters.items():
            if not waiter.done() and condition():
                waiter.set_result(None)


def _require_known_format(record: Record | None) -> None:
    if record is not None and record.value != FORMAT_VERSION:
        found = (record.value or b"")[:20].decode(errors="replace")
        raise UnknownFormat(
            f"etcd holds data of storage format {found!r}, but this release knows only format "
            f"{FORMAT_VERSION.decode()}; run the newer release that wrote it"
        )
