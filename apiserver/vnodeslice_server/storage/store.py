"""The interface of the storage layer: reads, watches, guarded writes and leases. etcd is private to it."""

import asyncio
import enum
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from vnodeslice_server.storage.cache import CacheView, Observer, WatchCache
from vnodeslice_server.storage.entries import CacheEntry, CacheEvent, Selection, StoredKind
from vnodeslice_server.storage.errors import OutOfSync, TooNew, Unavailable
from vnodeslice_server.storage.etcd import Etcd
from vnodeslice_server.storage.options import EtcdOptions
from vnodeslice_server.storage.records import EtcdLease, GuardedWrite, ObjectT, prefix_end
from vnodeslice_server.storage.reflector import EtcdReflector
from vnodeslice_server.storage.sortedmap import SortedMap
from vnodeslice_server.storage.status_poller import EtcdMember, StatusPoller
from vnodeslice_server.storage.tasks import first_of, for_each
from vnodeslice_server.storage.watchers import Watcher

_CONCURRENT_COMMITS = 32
_ETCD_PAGE = 250
_MAX_PAGE_FROM_ETCD = 500
"""A page from etcd is held in memory and shares nothing with the cache. The API allows a short page."""
_CHUNKS_BETWEEN_YIELDS = 4


class Match(enum.Enum):
    LATEST = "at least as new as etcd when the request arrived"
    ANY = "whatever the cache holds"
    NOT_OLDER = "the revision or a newer one"
    EXACT = "the revision itself"


class Version(NamedTuple):
    match: Match
    revision: int = 0


LATEST = Version(Match.LATEST)

_Chunks = AsyncIterator[tuple[list[CacheEntry[ObjectT]], int]]
"""Each chunk is a list of consecutive entries, and the number of keys in the range that follow them."""


@dataclass(frozen=True)
class ListResult(Generic[ObjectT]):
    revision: int
    batches: AsyncIterator[list[CacheEntry[ObjectT]]]
    """The matches in key order. Each batch is small, and other tasks run between batches."""
    next_key: str | None = None
    """The key at which the next page starts, if there is one."""
    remaining: int = 0
    """How many keys follow the page. This equals the number of matches only if there is no selector."""


@dataclass(frozen=True)
class Subscription(Generic[ObjectT]):
    """An open watch. Send its initial state or past events first, and then what `watcher` collects."""

    revision: int
    state: AsyncIterator[list[CacheEntry[ObjectT]]] | None
    past: list[CacheEvent[ObjectT]]
    watcher: Watcher[ObjectT]


class Store:
    def __init__(self, etcd: Etcd, kinds: Iterable[StoredKind[Any]]) -> None:
        self._etcd = etcd
        self._cache = WatchCache(kinds)
        self._reflector = EtcdReflector(etcd, self._cache)
        self._poller = StatusPoller(etcd)
        self._stopped = False
        self.cache: CacheView = self._cache
        self.loaded = self._reflector.loaded
        """This event is set once the cache has been filled for the first time."""
        self.etcd_members: Mapping[str, EtcdMember] = self._poller.members

    # The life cycle and the health of the store.

    @classmethod
    def connect(cls, options: EtcdOptions, kinds: Iterable[StoredKind[Any]]) -> "Store":
        return cls(Etcd(options), kinds)

    async def run(self) -> None:
        """Fill the cache, keep it in sync and poll etcd's status, until cancelled."""
        await first_of(self._reflector.run(), self._poller.run())

    def reconnect(self, options: EtcdOptions) -> None:
        """Use new credentials for etcd. Requests in flight finish on the old connections."""
        self._etcd.reconnect(options)

    async def close(self) -> None:
        await self._etcd.close()

    @property
    def in_sync(self) -> bool:
        """Whether the cache was recently confirmed to be at etcd's revision."""
        return self._reflector.in_sync

    @property
    def doubt_until(self) -> float:
        """Until this monotonic time, etcd may revoke a lease that has not run out. See safety rule 7."""
        return self._etcd.raft_terms.doubt_until

    def on_etcd_request(self, callback: Callable[[str, float, bool], None]) -> None:
        """Call `callback` with the operation and duration of each request to etcd, and whether it failed."""
        self._etcd.on_request = callback

    # Writes and leases.

    async def commit(self, write: GuardedWrite) -> int | None:
        """Return the revision of the write, or None if one of its conditions did not hold."""
        return await self._etcd.commit(write)

    async def commit_all(self, writes: Sequence[GuardedWrite]) -> None:
        """Commit independent writes concurrently. A write whose conditions do not hold is dropped.

        The first storage error cancels the remaining writes and is raised.
        """
        await for_each(writes, self.commit, concurrency=_CONCURRENT_COMMITS)

    async def grant(self, seconds: int) -> EtcdLease:
        return await self._etcd.grant(seconds)

    async def renew(self, lease: int) -> int:
        """Return the seconds that the lease has left, or 0 if it is gone. A renewal makes no revision."""
        return await self._etcd.renew(lease)

    async def revoke(self, lease: int) -> None:
        """Try once to revoke the lease, and raise nothing. If that fails, the lease expires by itself."""
        await self._etcd.revoke(lease)

    # Following the cache.

    async def sync(self) -> None:
        """Wait until the cache holds every write that was acknowledged before this call."""
        if await self._wait_for(LATEST) is not None:
            raise Unavailable("this replica's cache is behind etcd")

    async def wait_until(self, condition: Callable[[], bool], seconds: float | None = None) -> bool:
        """Wait until a condition on the cache holds. Return False if the wait timed out."""
        return await self._reflector.wait_until(condition, seconds)

    def add_observer(self, observer: Observer) -> None:
        self._cache.observers.append(observer)

    def remove_observer(self, observer: Observer) -> None:
        self._cache.observers.remove(observer)

    # Reads and watches. They are served from the cache if it has the version asked for, and else from etcd.

    async def get(
        self, kind: StoredKind[ObjectT], namespace: str, name: str, version: Version = LATEST
    ) -> CacheEntry[ObjectT] | None:
        key = kind.key(namespace, name)
        if (revision := await self._wait_for(version)) is None:
            return self._cache[kind].items.get(key)
        page = await self._etcd.range(key, key + "\0", revision=revision)
        return self._cache.decode(page.records[0]) if page.records else None

    async def list(
        self, selection: Selection[ObjectT], version: Version = LATEST, *, start: str = "", limit: int = 0
    ) -> ListResult[ObjectT]:
        """`start` is a key relative to the selection's prefix, as is the result's `next_key`."""
        collection, prefix = self._cache[selection.kind], selection.kind.prefix(selection.namespace)
        first, end = prefix + start, prefix_end(prefix)
        snapshot = None
        if (revision := await self._wait_for(version)) is None:
            revision = version.revision if version.match is Match.EXACT else self._cache.revision
            snapshot = collection.snapshot(revision)
        if snapshot is None:
            chunks = await _prefetched(self._read_etcd(first, end, revision))
            limit = min(limit, _MAX_PAGE_FROM_ETCD)
        else:
            is_current = snapshot is collection.items
            chunks = _read_cache(collection.candidates(selection) if is_current else snapshot, first, end)
        if not limit:
            return ListResult(revision, _matching(chunks, selection))
        page, remaining = await _fill_page(chunks, selection, limit)
        if not remaining:
            return ListResult(revision, in_batches(page))
        if snapshot is not None:
            collection.keep_snapshot(revision, snapshot)
        return ListResult(revision, in_batches(page), page[-1].key.removeprefix(prefix) + "\0", remaining)

    async def prepare_watch(self, version: Version) -> None:
        """Wait until the cache is fresh enough for `subscribe` to start a watch at `version`."""
        if not self.in_sync:
            raise OutOfSync
        if version.match is Match.LATEST:
            await self.sync()
        elif version.match is Match.NOT_OLDER:
            await self._wait_for(version)

    @contextmanager
    def subscribe(
        self, selection: Selection[ObjectT], version: Version, *, with_state: bool
    ) -> Iterator[Subscription[ObjectT]]:
        """Watch the changes after an EXACT version, or else after the cache's current revision."""
        collection, prefix = self._cache[selection.kind], selection.kind.prefix(selection.namespace)
        revision = version.revision if version.match is Match.EXACT else self._cache.revision
        past = collection.events_after(revision, selection.index_term())
        state = None
        if with_state:
            chunks = _read_cache(collection.candidates(selection), prefix, prefix_end(prefix))
            state = _matching(chunks, selection)
        watcher = Watcher(selection, revision)
        collection.watchers.add(watcher)
        if self._stopped:
            watcher.close()
        try:
            yield Subscription(revision, state, past, watcher)
        finally:
            collection.watchers.remove(watcher)

    def stop_watches(self) -> None:
        """End every open watch cleanly. A watch that is opened later ends at once."""
        self._stopped = True
        self._cache.close_watchers()

    async def _wait_for(self, version: Version) -> int | None:
        """Return None once the cache has reached `version`, or the revision to read from etcd if it lags."""
        if version.match is Match.ANY:
            return None
        revision = (
            await self._reflector.latest_revision() if version.match is Match.LATEST else version.revision
        )
        if await self._reflector.wait_for_revision(revision):
            return None
        if version.match is Match.NOT_OLDER:
            raise TooNew(revision, self._cache.revision)
        return revision

    async def _read_etcd(self, start: str, end: str, revision: int) -> _Chunks[Any]:
        while True:
            page = await self._etcd.range(start, end, revision=revision, limit=_ETCD_PAGE)
            yield [*filter(None, map(self._cache.decode, page.records))], page.remaining
            if not page.remaining:
                return
            start = page.records[-1].key + "\0"


async def _read_cache(items: SortedMap[CacheEntry[ObjectT]], start: str, end: str) -> _Chunks[ObjectT]:
    remaining = items.count(start, end)
    for number, entries in enumerate(items.chunks(start, end), 1):
        remaining -= len(entries)
        yield entries, remaining
        if number % _CHUNKS_BETWEEN_YIELDS == 0:
            await asyncio.sleep(0)


async def _prefetched(chunks: _Chunks[ObjectT]) -> _Chunks[ObjectT]:
    """Read the first chunk now, so that a compacted revision fails before any response has begun."""
    first = await anext(chunks)

    async def all_chunks() -> _Chunks[ObjectT]:
        yield first
        async for chunk in chunks:
            yield chunk

    return all_chunks()


async def _matching(
    chunks: _Chunks[ObjectT], selection: Selection[ObjectT]
) -> AsyncIterator[list[CacheEntry[ObjectT]]]:
    async for entries, _ in chunks:
        yield [entry for entry in entries if selection.matches(entry.obj)] if selection.filtered else entries


async def _fill_page(
    chunks: _Chunks[ObjectT], selection: Selection[ObjectT], limit: int
) -> tuple[list[CacheEntry[ObjectT]], int]:
    """Return up to `limit` matches and, if the page is full, how many keys follow the last match."""
    page: list[CacheEntry[ObjectT]] = []
    async for entries, remaining in chunks:
        for seen, entry in enumerate(entries, 1):
            if selection.matches(entry.obj):
                page.append(entry)
                if len(page) == limit:
                    return page, len(entries) - seen + remaining
    return page, 0


async def in_batches(entries: list[CacheEntry[ObjectT]]) -> AsyncIterator[list[CacheEntry[ObjectT]]]:
    for at in range(0, len(entries), _ETCD_PAGE):
        if at:
            await asyncio.sleep(0)
        yield entries[at : at + _ETCD_PAGE]
