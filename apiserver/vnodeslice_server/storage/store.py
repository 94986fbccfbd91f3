"""Reads at the version asked for: from the cache if it has that version, and from etcd if not."""

import asyncio
import enum
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from vnodeslice_server.storage.cache import Cache
from vnodeslice_server.storage.entries import Entry, Event, Selection, StoredKind
from vnodeslice_server.storage.errors import OutOfTouch, TooNew
from vnodeslice_server.storage.etcd import Etcd
from vnodeslice_server.storage.feed import Feed
from vnodeslice_server.storage.records import ObjectT, prefix_end
from vnodeslice_server.storage.sortedmap import SortedMap
from vnodeslice_server.storage.watchers import Watcher

_ETCD_PAGE = 250
_MAX_PAGE_FROM_ETCD = 500
"""A page is held whole, and one from etcd shares nothing with the cache. A short page is always allowed."""
_RUNS_BETWEEN_YIELDS = 4


class Match(enum.Enum):
    LATEST = "at least as new as etcd when the request arrived"
    ANY = "whatever the cache holds"
    NOT_OLDER = "the revision or a newer one"
    EXACT = "the revision itself"


class Version(NamedTuple):
    match: Match
    revision: int = 0


LATEST = Version(Match.LATEST)


class _Run(NamedTuple, Generic[ObjectT]):
    """Consecutive entries, and how many keys of the range follow them."""

    entries: list[Entry[ObjectT]]
    remaining: int


@dataclass(frozen=True)
class Listing(Generic[ObjectT]):
    revision: int
    batches: AsyncIterator[list[Entry[ObjectT]]]
    """The matches in key order. Each batch is small, and other tasks run between batches."""
    next_key: str | None = None
    """Where the next page starts, if there is one."""
    remaining: int = 0
    """How many keys follow the page. It counts matches only if nothing was filtered."""


@dataclass(frozen=True)
class Subscription(Generic[ObjectT]):
    """A watch: the state or the past events to send first, then whatever `watcher` collects."""

    revision: int
    state: AsyncIterator[list[Entry[ObjectT]]] | None
    past: list[Event[ObjectT]]
    watcher: Watcher[ObjectT]


class Store:
    def __init__(self, etcd: Etcd, kinds: Iterable[StoredKind[Any]]) -> None:
        self.etcd = etcd
        self.cache = Cache(kinds)
        self.feed = Feed(etcd, self.cache)
        self._stopped = False

    async def get(
        self, kind: StoredKind[ObjectT], namespace: str, name: str, version: Version = LATEST
    ) -> Entry[ObjectT] | None:
        key = kind.key(namespace, name)
        if (revision := await self._wait_for(version)) is None:
            return self.cache[kind].items.get(key)
        page = await self.etcd.range(key, key + "\0", revision=revision)
        return self.cache.decode(page.records[0]) if page.records else None

    async def list(
        self, selection: Selection[ObjectT], version: Version = LATEST, *, start: str = "", limit: int = 0
    ) -> Listing[ObjectT]:
        """`start` is a key relative to the selection's prefix, as is the result's `next_key`."""
        collection, prefix = self.cache[selection.kind], selection.kind.prefix(selection.namespace)
        first, end = prefix + start, prefix_end(prefix)
        snapshot = None
        if (revision := await self._wait_for(version)) is None:
            revision = version.revision if version.match is Match.EXACT else self.cache.revision
            snapshot = collection.snapshot(revision)
        if snapshot is None:
            runs = await _primed(self._read_etcd(first, end, revision))
            limit = min(limit, _MAX_PAGE_FROM_ETCD)
        else:
            present = snapshot is collection.items
            runs = _read_memory(collection.candidates(selection) if present else snapshot, first, end)
        if not limit:
            return Listing(revision, _matching(runs, selection))
        page, remaining = await _fill_page(runs, selection, limit)
        if not remaining:
            return Listing(revision, _in_batches(page))
        if snapshot is not None:
            collection.keep(revision, snapshot)
        return Listing(revision, _in_batches(page), page[-1].key.removeprefix(prefix) + "\0", remaining)

    async def prepare_watch(self, version: Version) -> None:
        """Bring the cache to where `subscribe` can start a watch at `version`."""
        if not self.feed.in_touch:
            raise OutOfTouch
        if version.match is Match.LATEST:
            await self.feed.sync()
        elif version.match is Match.NOT_OLDER:
            await self._wait_for(version)

    @contextmanager
    def subscribe(
        self, selection: Selection[ObjectT], version: Version, *, with_state: bool
    ) -> Iterator[Subscription[ObjectT]]:
        """Watch what happens after an EXACT version, or else after the cache's present one."""
        collection, prefix = self.cache[selection.kind], selection.kind.prefix(selection.namespace)
        revision = version.revision if version.match is Match.EXACT else self.cache.revision
        past = collection.events_after(revision, selection.index_term())
        state = None
        if with_state:
            runs = _read_memory(collection.candidates(selection), prefix, prefix_end(prefix))
            state = _matching(runs, selection)
        watcher = Watcher(selection, revision)
        collection.watchers.add(watcher)
        if self._stopped:
            watcher.close()
        try:
            yield Subscription(revision, state, past, watcher)
        finally:
            collection.watchers.remove(watcher)

    def stop_watches(self) -> None:
        """End every watch cleanly, and any later one at once."""
        self._stopped = True
        self.cache.close_watchers()

    async def _wait_for(self, version: Version) -> int | None:
        """None once the cache has reached `version`. If it lags, the revision to read from etcd instead."""
        if version.match is Match.ANY:
            return None
        revision = await self.feed.latest_revision() if version.match is Match.LATEST else version.revision
        if await self.feed.reach(revision):
            return None
        if version.match is Match.NOT_OLDER:
            raise TooNew(revision, self.cache.revision)
        return revision

    async def _read_etcd(self, start: str, end: str, revision: int) -> AsyncIterator[_Run[Any]]:
        while True:
            page = await self.etcd.range(start, end, revision=revision, limit=_ETCD_PAGE)
            yield _Run([*filter(None, map(self.cache.decode, page.records))], page.remaining)
            if not page.remaining:
                return
            start = page.records[-1].key + "\0"


async def _read_memory(
    items: SortedMap[Entry[ObjectT]], start: str, end: str
) -> AsyncIterator[_Run[ObjectT]]:
    remaining = items.count(start, end)
    for number, entries in enumerate(items.runs(start, end), 1):
        remaining -= len(entries)
        yield _Run(entries, remaining)
        if number % _RUNS_BETWEEN_YIELDS == 0:
            await asyncio.sleep(0)


async def _primed(runs: AsyncIterator[_Run[ObjectT]]) -> AsyncIterator[_Run[ObjectT]]:
    """Read the first run now, so that a compacted revision fails before any response has begun."""
    first = await anext(runs)

    async def all_runs() -> AsyncIterator[_Run[ObjectT]]:
        yield first
        async for run in runs:
            yield run

    return all_runs()


async def _matching(
    runs: AsyncIterator[_Run[ObjectT]], selection: Selection[ObjectT]
) -> AsyncIterator[list[Entry[ObjectT]]]:
    async for entries, _ in runs:
        yield [entry for entry in entries if selection.matches(entry.obj)] if selection.filtered else entries


async def _fill_page(
    runs: AsyncIterator[_Run[ObjectT]], selection: Selection[ObjectT], limit: int
) -> tuple[list[Entry[ObjectT]], int]:
    """Up to `limit` matches, and how many keys follow the last of them if the page is full."""
    page: list[Entry[ObjectT]] = []
    async for entries, remaining in runs:
        for seen, entry in enumerate(entries, 1):
            if selection.matches(entry.obj):
                page.append(entry)
                if len(page) == limit:
                    return page, len(entries) - seen + remaining
    return page, 0


async def _in_batches(entries: list[Entry[ObjectT]]) -> AsyncIterator[list[Entry[ObjectT]]]:
    for at in range(0, len(entries), _ETCD_PAGE):
        if at:
            await asyncio.sleep(0)
        yield entries[at : at + _ETCD_PAGE]
