"""Stored objects as the cache holds them, the events that change them, and how they are selected."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Generic

import msgspec

from vnodeslice_server.machinery.selectors import FieldTerm, LabelSelector
from vnodeslice_server.machinery.shards import ShardSelector
from vnodeslice_server.storage.records import Guard, ObjectT, Record, Unchanged, Write, with_version


class Entry(msgspec.Struct, Generic[ObjectT], frozen=True, gc=False):
    """One version of one object. `encoded` is its JSON as clients get it."""

    key: str
    obj: ObjectT
    encoded: bytes
    revision: int
    create_revision: int
    lease: int

    @classmethod
    def of(
        cls, key: str, obj: ObjectT, revision: int, create_revision: int = 0, lease: int = 0
    ) -> "Entry[ObjectT]":
        """Revision 0 is for an object that has not been stored."""
        obj = with_version(obj, str(revision or ""))
        return cls(key, obj, msgspec.json.encode(obj), revision, create_revision, lease)

    def unchanged(self) -> Unchanged:
        return Unchanged(self.key, self.revision)

    def replaced_by(self, obj: ObjectT | None, *guards: Guard) -> Write:
        """The write that replaces or deletes exactly this version."""
        return Write(self.key, obj, self.revision, guards)


@dataclass(frozen=True, eq=False)
class StoredKind(Generic[ObjectT]):
    """What storage has to know of a kind."""

    plural: str
    type: type[ObjectT]
    fields: Mapping[str, Callable[[ObjectT], tuple[str, ...]]] = field(default_factory=dict)
    """The selectable fields besides name and namespace. A selector matches any one of a field's values."""
    indexed: tuple[str, ...] = ()
    """The fields on which an equality selector costs the same however large the collection is."""

    def prefix(self, namespace: str = "") -> str:
        return f"{self.plural}/{namespace}/" if namespace else f"{self.plural}/"

    def key(self, namespace: str, name: str) -> str:
        return f"{self.plural}/{namespace}/{name}"

    def key_of(self, obj: ObjectT) -> str:
        return self.key(obj.metadata.namespace, obj.metadata.name)

    def decode(self, record: Record) -> Entry[ObjectT]:
        obj = msgspec.json.decode(record.value or b"", type=self.type)
        return Entry.of(record.key, obj, record.revision, record.create_revision, record.lease)

    def selectable(self, name: str) -> bool:
        return name in ("metadata.name", "metadata.namespace") or name in self.fields

    def values(self, name: str, obj: ObjectT) -> tuple[str, ...]:
        if name == "metadata.name":
            return (obj.metadata.name,)
        if name == "metadata.namespace":
            return (obj.metadata.namespace,)
        return self.fields[name](obj)


@dataclass(frozen=True, slots=True)
class Selection(Generic[ObjectT]):
    """Which objects a list or watch wants. Equal selections share the work of matching."""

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
        """A field and value that every match has, and by which matches can be looked up."""
        for name in ("metadata.name", *self.kind.indexed):
            for term in self.fields:
                if term.field == name and term.value and not term.negated:
                    return name, term.value
        return None


class Event(Generic[ObjectT]):
    """One revision's change to one object."""

    __slots__ = ("after", "audience", "before", "encodings", "revision", "size", "time")

    def __init__(
        self, revision: int, before: Entry[ObjectT] | None, after: Entry[ObjectT] | None, time: float
    ) -> None:
        self.revision = revision
        self.before = before
        self.after = after
        self.time = time
        self.size = max(len(entry.encoded) for entry in (before, after) if entry)
        self.audience = 0
        """How many watchers it was handed to."""
        self.encodings: dict[Hashable, bytes] = {}
        """Kept by whoever sends the event, so that it is encoded once however many watchers get it."""

    def shown(self, change: str) -> Entry[ObjectT]:
        """The object that a watcher is sent. One that left its view is the old one at the new version."""
        if change != "DELETED" and self.after:
            return self.after
        if self.before is None:
            raise ValueError("an event that creates an object cannot delete it")
        return Entry.of(self.before.key, self.before.obj, self.revision)

    def index_terms(self, kind: StoredKind[ObjectT]) -> dict[tuple[str, str], None]:
        """A selection with any other `index_term` has no change in this event."""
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
