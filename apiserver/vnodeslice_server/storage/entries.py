"""Stored objects as the cache holds them, the events that change them, and how they are selected."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Generic

import msgspec

from vnodeslice._api.labels import LabelSelector
from vnodeslice_server.machinery.selectors import FieldTerm
from vnodeslice_server.machinery.shard_selector import ShardSelector
from vnodeslice_server.storage.footprint import footprint
from vnodeslice_server.storage.records import Guard, GuardedWrite, ObjectT, Record, Unchanged, with_metadata

MAX_ENCODINGS = 2
_EVENT_BYTES, _ENTRY_BYTES = 600, 1_000


class CacheEntry(msgspec.Struct, Generic[ObjectT], frozen=True, gc=False):
    """One version of one object. `encoded` is the JSON that is sent to clients."""

    key: str
    obj: ObjectT
    encoded: bytes
    revision: int
    create_revision: int
    lease: int

    @classmethod
    def of(
        cls, key: str, obj: ObjectT, revision: int, create_revision: int = 0, lease: int = 0
    ) -> "CacheEntry[ObjectT]":
        """Pass revision 0 for an object that has not been stored."""
        obj = with_metadata(obj, resource_version=str(revision or ""))
        return cls(key, obj, msgspec.json.encode(obj), revision, create_revision, lease)

    def unchanged(self) -> Unchanged:
        return Unchanged(self.key, self.revision)

    def replaced_by(self, obj: ObjectT | None, *guards: Guard) -> GuardedWrite:
        """Return the write that replaces or deletes exactly this version."""
        return GuardedWrite(self.key, obj, self.revision, guards)


@dataclass(frozen=True, eq=False)
class StoredKind(Generic[ObjectT]):
    """What the storage layer needs to know about a kind."""

    plural: str
    type: type[ObjectT]
    fields: Mapping[str, Callable[[ObjectT], tuple[str, ...]]] = field(default_factory=dict)
    """The selectable fields besides name and namespace. A selector matches any one of a field's values."""
    indexed: tuple[str, ...] = ()
    """The fields that have an index, so that an equality selector on them does not scan the collection."""

    def prefix(self, namespace: str = "") -> str:
        return f"{self.plural}/{namespace}/" if namespace else f"{self.plural}/"

    def key(self, namespace: str, name: str) -> str:
        return f"{self.plural}/{namespace}/{name}"

    def key_of(self, obj: ObjectT) -> str:
        return self.key(obj.metadata.namespace, obj.metadata.name)

    def decode(self, record: Record) -> CacheEntry[ObjectT]:
        obj = msgspec.json.decode(record.value or b"", type=self.type)
        return CacheEntry.of(record.key, obj, record.revision, record.create_revision, record.lease)

    def values(self, name: str, obj: ObjectT) -> tuple[str, ...]:
        if name == "metadata.name":
            return (obj.metadata.name,)
        if name == "metadata.namespace":
            return (obj.metadata.namespace,)
        return self.fields[name](obj)


@dataclass(frozen=True, slots=True)
class Selection(Generic[ObjectT]):
    """The objects that a list or watch asks for. An event is matched once for all equal selections."""

    kind: StoredKind[ObjectT]
    namespace: str = ""
    labels: LabelSelector | None = None
    fields: tuple[FieldTerm, ...] = ()
    shards: ShardSelector | None = None

    @property
    def filtered(self) -> bool:
        return bool(self.labels or self.fields or self.shards)

    def matches(self, obj: ObjectT) -> bool:
        if self.namespace and obj.metadata.namespace != self.namespace:
            return False
        for term in self.fields:
            if (term.value in self.kind.values(term.field, obj)) == term.negated:
                return False
        if self.shards and not self.shards.matches(obj.metadata):
            return False
        return not self.labels or self.labels.matches(obj.metadata.labels)

    def index_term(self) -> tuple[str, str] | None:
        """Return an indexed field and the value that every match has in it, if there is one."""
        for name in ("metadata.name", *self.kind.indexed):
            for term in self.fields:
                if term.field == name and term.value and not term.negated:
                    return name, term.value
        return None


@dataclass(slots=True, eq=False)
class CacheEvent(Generic[ObjectT]):
    """One revision's change to one object."""

    revision: int
    before: CacheEntry[ObjectT] | None
    after: CacheEntry[ObjectT] | None
    time: float
    size: int = field(init=False)
    footprint: int = field(init=False)
    """The memory that the event keeps: the version that it replaced, and its encodings."""
    watcher_count: int = 0
    """How many watchers the event was dispatched to."""
    encodings: dict[Hashable, bytes] = field(default_factory=dict)
    """The watch endpoint caches up to MAX_ENCODINGS here, so that all watchers share them."""

    def __post_init__(self) -> None:
        self.size = max(len(entry.encoded) for entry in (self.before, self.after) if entry)
        replaced = _ENTRY_BYTES + footprint(self.before) if self.before else 0
        self.footprint = _EVENT_BYTES + replaced + MAX_ENCODINGS * self.size

    def shown(self, change: str) -> CacheEntry[ObjectT]:
        """Return the object to send to a watcher. DELETED carries the old object at the new revision."""
        if change != "DELETED" and self.after:
            return self.after
        if self.before is None:
            raise ValueError("an event that creates an object cannot delete it")
        return CacheEntry.of(self.before.key, self.before.obj, self.revision)

    def index_terms(self, kind: StoredKind[ObjectT]) -> dict[tuple[str, str], None]:
        """Return the index terms of the old and new objects. A selection with another term is unaffected."""
        return {
            (name, value): None
            for entry in (self.before, self.after)
            if entry
            for name in ("metadata.name", *kind.indexed)
            for value in kind.values(name, entry.obj)
        }

    def change_for(self, selection: Selection[ObjectT]) -> str | None:
        was = self.before is not None and selection.matches(self.before.obj)
        if self.after is not None and selection.matches(self.after.obj):
            return "MODIFIED" if was else "ADDED"
        return "DELETED" if was else None
