"""One informer's objects, grouped by hash range, and the listeners that are told of their changes."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import msgspec

from vnodeslice._api.ranges import Range, RangeMap

# A resourceVersion is a number if it is decimal. Otherwise it is text, and has no order.
Version = int | str
NOWHERE = -1  # This is the hash of an object that belongs to no slice, such as a child without a parent.

Revision = tuple[str, str]
"""One change of one object: its uid, and its new resourceVersion or else DELETED."""
DELETED = "deleted"

# These limit the tombstones of objects that both came and went while their range was not open.
MAX_TOMBSTONES = 10_000
MAX_TOMBSTONE_BYTES = 16 << 20


def number_of(version: Version | None) -> int:
    return version if isinstance(version, int) else -1


class Entry(msgspec.Struct, gc=False):
    """One version of one object. It is kept as JSON, which is compact and which no handler can change."""

    key: str  # The key has the form namespace/name.
    uid: str
    version: Version
    point: int
    parent: str  # This is the key of the object whose reconcile this object triggers, if that is another.
    json: bytes | msgspec.Raw  # A Raw keeps the whole page or line that it came in alive.
    written: int = 0  # This member's latest write gave the object this version, which may be yet to arrive.

    def may_be_newer_than(self, version: Version) -> bool:
        ordered = isinstance(self.version, int) and isinstance(version, int)
        return cast(int, self.version) > cast(int, version) if ordered else self.version != version

    def revision(self, *, deleted: bool = False) -> Revision:
        return self.uid, DELETED if deleted else str(self.version)


class Change(NamedTuple):
    """`old` is None when an object is first seen, and `new` is None once it is deleted.

    A change has low priority if it only delivers an existing object of a slice that has just opened.
    """

    old: Entry | None
    new: Entry | None
    low_priority: bool = False
    created: bool = False  # The watch showed the creation of `new` while its slice was open.
    moved: bool = False  # The object still exists, and has come from another hash or gone to one.
    single: bool = False  # The watch showed this change, so it does not stand for several.

    @property
    def revision(self) -> Revision | None:
        """The one write that made this change, if that is known."""
        return self.entry.revision(deleted=self.new is None) if self.single else None

    @property
    def entry(self) -> Entry:
        """The object's new state or, if it was deleted, its last known state."""
        return cast(Entry, self.new or self.old)


@dataclass(eq=False, slots=True)
class Segment:
    """The cached objects of one hash range, and how current they are."""

    range: Range
    entries: dict[str, Entry] = field(default_factory=dict)
    listed_version: int = -1  # A list has shown everything up to this version.
    warm: bool = False
    grant: int = 0  # This counts how often the range has had to be proven fresh.
    granted: bool = False
    fresh: bool = False
    open: bool = False  # Changes are delivered to the listeners while the segment is open.
    readable: bool = False  # Users can read the objects from the slice's opening to its release.
    # These are the latest changes from the time when the segment was not open.
    missed: dict[str, Change] = field(default_factory=dict)
    arrived: set[str] = field(default_factory=set)  # These keys of `missed` were not cached before that time.


class Cache:
    """`get`, `readable` and `children` may be called from other threads."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[Change], None]] = []
        self.segments: RangeMap[Segment] = RangeMap()
        self.entries: dict[str, Entry] = {}
        self.size = 0  # The entries hold so many bytes of JSON.
        self.dropped_tombstones = 0
        self._children: dict[str, dict[str, None]] = {}
        self._tombstones: OrderedDict[tuple[Segment, str], int] = OrderedDict()  # Each value is a size.
        self._tombstone_bytes = 0

    def get(self, key: str) -> Entry | None:
        """Return an object, if its slice has passed the freshness barrier."""
        entry = self.entries.get(key)
        segment = self.segments.at(entry.point) if entry is not None else None
        return entry if segment is not None and segment.readable else None

    def readable(self) -> list[Entry]:
        return [entry for s in self.segments if s.readable for entry in list(s.entries.values())]

    def children(self, parent: str) -> list[Entry]:
        keys = sorted(self._children.get(parent, ()))
        return [entry for key in keys if (entry := self.entries.get(key)) is not None]

    def subscribe(self, listener: Callable[[Change], None]) -> None:
        """Add a listener, and deliver to it the objects that the open ranges already hold."""
        self.listeners.append(listener)
        for segment in self.segments:
            if segment.open:
                for entry in list(segment.entries.values()):
                    listener(Change(None, entry, low_priority=True))

    def put(
        self, segment: Segment, entry: Entry, *, low_priority: bool = False, added: bool | None = None
    ) -> None:
        """`added` says whether a watch event was an ADDED. It is None for an item of a list."""
        old = self.entries.get(entry.key)
        moved = added is False if old is None else old.uid == entry.uid and old.point != entry.point
        if old is not None and (old.uid != entry.uid or moved):
            self.remove(old, moved=moved)
            old = None
        entry.json = bytes(entry.json)
        self.size += len(entry.json)
        if old is not None:
            self.size -= len(old.json)
            # Reuse the old strings, which the dicts keep alive anyway.
            entry.key, entry.uid, entry.written = old.key, old.uid, old.written
            if old.parent != entry.parent:
                self._unlink(old)
        self.entries[entry.key] = segment.entries[entry.key] = entry
        if entry.parent:
            self._children.setdefault(entry.parent, {})[entry.key] = None
        if segment.open or not low_priority:
            change = Change(old, entry, created=bool(added), moved=moved, single=added is not None)
            self.deliver(segment, change)

    def remove(self, old: Entry, last: Entry | None = None, *, moved: bool = False) -> None:
        """Remove an object. `last` is its final state, if that is known."""
        segment = self.segments.at(old.point)
        self._forget(old)
        if segment is not None:
            del segment.entries[old.key]
            self.deliver(segment, Change(last or old, None, moved=moved, single=last is not None))

    def deliver(self, segment: Segment, change: Change) -> None:
        if segment.open:
            for listener in self.listeners:
                listener(change)
        else:
            self._miss(segment, change, cached=change.old is not None)

    def note_unknown_deletion(self, segment: Segment, last: Entry) -> None:
        """The watch shows the deletion of an object that is not cached, as while the range is listed."""
        last.json = bytes(last.json)
        if segment.open:
            self.deliver(segment, Change(last, None))
        else:
            self._miss(segment, Change(last, None), cached=False)

    def open(self, segment: Segment) -> None:
        """Deliver the changes that the last owner may have missed, deletes included, and then the rest."""
        if segment.open:
            return
        segment.open = segment.readable = True
        missed = self._take_missed(segment)
        changes = list(reversed(missed.values()))
        changes += [Change(None, entry, True) for key, entry in segment.entries.items() if key not in missed]
        for change in changes:
            self.deliver(segment, change)

    def drop(self, segment: Segment) -> None:
        self.segments.remove(segment.range)
        for entry in segment.entries.values():
            self._forget(entry)
        segment.entries = {}
        self._take_missed(segment)

    def shrink_tables(self) -> None:
        """A dict keeps its memory when its items are deleted."""
        self.entries, self._children = dict(self.entries), dict(self._children)

    def clear(self) -> None:
        self.listeners.clear()
        for segment in self.segments:
            self.drop(segment)

    def _miss(self, segment: Segment, change: Change, *, cached: bool) -> None:
        """Only the tombstones of objects that arrived are limited. The others take their objects' room."""
        key = change.entry.key
        if segment.missed.pop(key, None) is None and not cached:
            segment.arrived.add(key)
        segment.missed[key] = change if change.new is None else Change(None, change.new)
        self._tombstone_bytes -= self._tombstones.pop((segment, key), 0)
        if change.new is None and key in segment.arrived:
            self._tombstones[segment, key] = len(change.entry.json)
            self._tombstone_bytes += len(change.entry.json)
        while len(self._tombstones) > MAX_TOMBSTONES or self._tombstone_bytes > MAX_TOMBSTONE_BYTES:
            (oldest, key), size = self._tombstones.popitem(last=False)
            del oldest.missed[key]
            oldest.arrived.remove(key)
            self._tombstone_bytes -= size
            self.dropped_tombstones += 1

    def _take_missed(self, segment: Segment) -> dict[str, Change]:
        for key in segment.arrived:
            self._tombstone_bytes -= self._tombstones.pop((segment, key), 0)
        missed, segment.missed, segment.arrived = segment.missed, {}, set()
        return missed

    def _forget(self, entry: Entry) -> None:
        del self.entries[entry.key]
        self.size -= len(entry.json)
        self._unlink(entry)

    def _unlink(self, entry: Entry) -> None:
        if entry.parent:
            siblings = self._children[entry.parent]
            del siblings[entry.key]
            if not siblings:
                del self._children[entry.parent]
