"""The watch cache, which holds every kind at one revision of etcd. This module does no I/O."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import msgspec

from vnodeslice_server.storage.collection import Collection, CollectionView
from vnodeslice_server.storage.entries import CacheEntry, CacheEvent, StoredKind
from vnodeslice_server.storage.records import ObjectT, Record

log = logging.getLogger(__name__)


class Observer(Protocol):
    """An observer is called synchronously for each change, so it is always at the cache's revision."""

    def observe(self, event: CacheEvent[Any]) -> None: ...

    def restart(self, now: float) -> None:
        """The cache was relisted from etcd, so the observer has missed events."""


class CacheView(Protocol):
    """The read-only view of the cache, which is what code outside the storage layer gets."""

    @property
    def revision(self) -> int: ...

    @property
    def control_keys(self) -> Mapping[str, Record]:
        """The keys that belong to no kind: the storage format and the planner's election key."""

    def __getitem__(self, kind: StoredKind[ObjectT]) -> CollectionView[ObjectT]: ...

    def __iter__(self) -> Iterator[CollectionView[Any]]: ...


class WatchCache:
    def __init__(self, kinds: Iterable[StoredKind[Any]]) -> None:
        self.revision = 0
        self.control_keys: dict[str, Record] = {}
        self.observers: list[Observer] = []
        self._collections = {kind.plural: Collection(kind) for kind in kinds}

    def __getitem__(self, kind: StoredKind[ObjectT]) -> Collection[ObjectT]:
        return self._collections[kind.plural]

    def __iter__(self) -> Iterator[Collection[Any]]:
        return iter(self._collections.values())

    def decode(self, record: Record) -> CacheEntry[Any] | None:
        """Return None for a deletion, for a key of no known kind, and for a value that cannot be decoded."""
        collection = self._collection_of(record.key)
        if collection is None or record.value is None:
            return None
        try:
            return collection.kind.decode(record)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            # Treating the object as absent is safe, because a write that relies on that compares the key.
            log.error("ignoring the etcd key %r, which holds no valid object: %s", record.key, error)
            return None

    def decode_or_reuse(self, record: Record) -> CacheEntry[Any] | None:
        """Prefer an equal cached entry, so that a relist does not hold every object twice."""
        entry, collection = self.decode(record), self._collection_of(record.key)
        cached = collection.items.get(record.key) if collection else None
        return cached if cached == entry else entry

    def reset(
        self, entries: list[CacheEntry[Any]], control_keys: list[Record], revision: int, now: float
    ) -> None:
        self.revision = revision
        self.control_keys = {record.key: record for record in control_keys}
        for collection in self:
            prefix = collection.kind.prefix()
            collection.reset((entry for entry in entries if entry.key.startswith(prefix)), revision)
        for observer in self.observers:
            observer.restart(now)

    def apply(self, records: Iterable[Record], revision: int, now: float) -> None:
        """Apply the changes of all revisions up to `revision`."""
        for record in records:
            if collection := self._collection_of(record.key):
                if event := collection.apply(record.key, self.decode(record), record.revision, now):
                    for observer in self.observers:
                        observer.observe(event)
            elif record.value is None:
                self.control_keys.pop(record.key, None)
            elif is_control_key(record):
                self.control_keys[record.key] = record
        self.revision = revision

    def close_watchers(self) -> None:
        for collection in self:
            collection.watchers.close_all()

    def _collection_of(self, key: str) -> Collection[Any] | None:
        plural, slash, _ = key.partition("/")
        return self._collections.get(plural) if slash else None


def is_control_key(record: Record) -> bool:
    return "/" not in record.key
