"""All kinds at one revision of etcd. It is told what happened, and does no I/O."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import msgspec

from vnodeslice_server.storage.collection import Collection
from vnodeslice_server.storage.entries import Entry, Event, StoredKind
from vnodeslice_server.storage.records import ObjectT, Record

log = logging.getLogger(__name__)


class Observer(Protocol):
    """Follows the cache synchronously, so its view is always of the cache's own revision."""

    def observe(self, event: Event[Any]) -> None: ...

    def restart(self, now: float) -> None:
        """The cache was filled anew, and events were missed."""


class Cache:
    def __init__(self, kinds: Iterable[StoredKind[Any]]) -> None:
        self.revision = 0
        self.singles: dict[str, Record] = {}
        """The keys that belong to no kind: the format version and the planner's."""
        self.observers: list[Observer] = []
        self._collections = {kind.plural: Collection(kind) for kind in kinds}

    def __getitem__(self, kind: StoredKind[ObjectT]) -> Collection[ObjectT]:
        return self._collections[kind.plural]

    def __iter__(self) -> Iterator[Collection[Any]]:
        return iter(self._collections.values())

    def decode(self, record: Record) -> Entry[Any] | None:
        """None for a deletion, a key of no kind, or a value that cannot be read."""
        collection = self._collection_of(record.key)
        if collection is None or record.value is None:
            return None
        try:
            return collection.kind.decode(record)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            # Treating it as absent is safe: every write that relies on its absence compares the key.
            log.error("ignoring the etcd key %r, which holds no valid object: %s", record.key, error)
            return None

    def reset(self, entries: list[Entry[Any]], singles: list[Record], revision: int, now: float) -> None:
        self.revision = revision
        self.singles = {record.key: record for record in singles}
        for collection in self:
            prefix = collection.kind.prefix()
            collection.reset((entry for entry in entries if entry.key.startswith(prefix)), revision)
        for observer in self.observers:
            observer.restart(now)

    def apply(self, records: Iterable[Record], revision: int, now: float) -> None:
        """Take in the changes of all revisions up to `revision`."""
        for record in records:
            if collection := self._collection_of(record.key):
                if event := collection.apply(record.key, self.decode(record), record.revision, now):
                    for observer in self.observers:
                        observer.observe(event)
            elif record.value is None:
                self.singles.pop(record.key, None)
            elif is_single(record):
                self.singles[record.key] = record
        self.revision = revision

    def close_watchers(self) -> None:
        for collection in self:
            collection.watchers.close_all()

    def _collection_of(self, key: str) -> Collection[Any] | None:
        plural, slash, _ = key.partition("/")
        return self._collections.get(plural) if slash else None


def is_single(record: Record) -> bool:
    return "/" not in record.key
