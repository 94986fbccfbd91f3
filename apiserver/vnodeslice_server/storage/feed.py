"""Keeps the cache equal to etcd, and lets callers wait until it is fresh enough."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from vnodeslice_server.storage.cache import Cache, is_single
from vnodeslice_server.storage.entries import Entry
from vnodeslice_server.storage.errors import StorageError, TooOld, Unavailable, UnknownFormat
from vnodeslice_server.storage.etcd import Etcd
from vnodeslice_server.storage.records import Record, Write
from vnodeslice_server.storage.tasks import first_of

log = logging.getLogger(__name__)

FORMAT_KEY = "format"
FORMAT_VERSION = b"1"

CATCH_UP_SECONDS = 3.0
_PROBE_SECONDS = 1.0
_OUT_OF_TOUCH_SECONDS = 8.0
_RETRY_SECONDS = 0.2
_LOAD_PAGE = 1_000


class _Stalled(Exception):
    """etcd has revisions that the watch does not deliver."""


class _WentBack(Exception):
    """etcd is at an older revision than the cache: it was wiped or restored."""


class Feed:
    def __init__(self, etcd: Etcd, cache: Cache) -> None:
        self.loaded = asyncio.Event()
        self._etcd = etcd
        self._cache = cache
        self._waiters: dict[asyncio.Future[None], Callable[[], bool]] = {}
        self._askers: list[asyncio.Future[int]] = []
        self._asking: asyncio.Task[None] | None = None
        self._went_back = False
        self._confirmed_at = float("-inf")

    @property
    def in_touch(self) -> bool:
        """Whether the cache was lately seen to be level with etcd."""
        return time.monotonic() - self._confirmed_at < _OUT_OF_TOUCH_SECONDS

    async def load(self) -> None:
        """Fill the cache from one revision of etcd. Until that is whole, the old contents stay."""
        await self._check_format()
        entries: list[Entry[Any]] = []
        singles: list[Record] = []
        start, revision = "", 0
        while True:
            page = await self._etcd.range(start, None, revision=revision, limit=_LOAD_PAGE)
            revision = page.revision
            entries += filter(None, map(self._cache.decode, page.records))
            singles += filter(is_single, page.records)
            if not page.remaining:
                break
            start = page.records[-1].key + "\0"
        self._cache.reset(entries, singles, revision, time.monotonic())
        self._went_back = False
        self._confirmed_at = time.monotonic()
        self.loaded.set()
        self._wake()
        log.info("loaded %d objects at revision %d", len(entries), revision)

    async def run(self) -> None:
        """Follow etcd until cancelled, or until its data turns out to be of an unknown format."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._tend())
            reload = complained = False
            while True:
                confirmed_at = self._confirmed_at
                try:
                    if reload:
                        await self.load()
                        reload = False
                    await self._follow()
                except UnknownFormat:
                    raise
                except (TooOld, _WentBack):
                    log.warning("etcd's history does not continue the cache's; listing everything again")
                    reload = True
                except (StorageError, _Stalled) as error:
                    if not complained or self._confirmed_at > confirmed_at:
                        log.warning("lost the watch on etcd, and will resume it: %s", error)
                    complained = True
                await asyncio.sleep(_RETRY_SECONDS)

    async def until(self, condition: Callable[[], bool], seconds: float | None) -> bool:
        """Wait until a condition on the cache holds. False if it did not in time."""
        if condition():
            return True
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = condition
        try:
            await asyncio.wait([waiter], timeout=seconds)
            return waiter.done()
        finally:
            del self._waiters[waiter]

    async def reach(self, revision: int) -> bool:
        return await self.until(
            lambda: self._cache.revision >= revision and not self._went_back, CATCH_UP_SECONDS
        )

    async def sync(self) -> None:
        """Return once the cache holds every write that was acknowledged before this call."""
        if not await self.reach(await self.latest_revision()):
            raise Unavailable("this replica's cache is behind etcd")

    async def latest_revision(self) -> int:
        """etcd's revision, from a request sent after this call began. All who wait for it share it."""
        answer: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._askers.append(answer)
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask())
        return await answer

    async def _ask(self) -> None:
        while self._askers:
            askers, self._askers = self._askers, []
            cached = self._cache.revision
            try:
                revision = await self._etcd.revision()
            except StorageError as error:
                for asker in askers:
                    if not asker.done():
                        asker.set_exception(Unavailable(str(error)))
            else:
                self._went_back |= revision < min(cached, self._cache.revision)
                for asker in askers:
                    if not asker.done():
                        asker.set_result(revision)

    async def _follow(self) -> None:
        # Without this, a watch on an etcd that went back would wait for the cache's revision to come again.
        await self.latest_revision()
        await first_of(self._watch(), self._probe())

    async def _watch(self) -> None:
        async with aclosing(self._etcd.watch(self._cache.revision)) as batches:
            async for batch in batches:
                self._cache.apply(batch.records, batch.revision, time.monotonic())
                _require_known_format(self._cache.singles.get(FORMAT_KEY))
                self._wake()

    async def _probe(self) -> None:
        """A watch can go silent without failing, so compare it with etcd's revision now and then."""
        while not self._went_back:
            asked_at, before = time.monotonic(), self._cache.revision
            if await self.reach(await self.latest_revision()):
                self._confirmed_at = asked_at
                await asyncio.sleep(_PROBE_SECONDS)
            elif self._cache.revision == before and not self._went_back:
                raise _Stalled("it delivers nothing, although etcd has newer revisions")
        raise _WentBack

    async def _tend(self) -> None:
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            for collection in self._cache:
                collection.trim(time.monotonic())
            if not self.in_touch:
                self._cache.close_watchers()  # so that they move to a replica that still hears etcd

    async def _check_format(self) -> None:
        page = await self._etcd.range(FORMAT_KEY, FORMAT_KEY + "\0")
        if not page.records and await self._etcd.commit(Write(FORMAT_KEY, FORMAT_VERSION, 0)) is None:
            page = await self._etcd.range(FORMAT_KEY, FORMAT_KEY + "\0")
        for record in page.records:
            _require_known_format(record)

    def _wake(self) -> None:
        for waiter, condition in self._waiters.items():
            if not waiter.done() and condition():
                waiter.set_result(None)


def _require_known_format(record: Record | None) -> None:
    if record is not None and record.value != FORMAT_VERSION:
        found = (record.value or b"")[:20].decode(errors="replace")
        raise UnknownFormat(
            f"etcd holds data of storage format {found!r}, but this release knows only format "
            f"{FORMAT_VERSION.decode()}; run the newer release that wrote it"
        )
