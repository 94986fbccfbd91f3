"""One informer's objects, grouped by the ranges that the member keeps, and who is told of their changes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from vnodeslice._core.ranges import Range, RangeMap

# A resourceVersion: a number if it is decimal, and otherwise text that has no order.
Version = int | str
NOWHERE = -1  # the point of an object that belongs to no slice, such as a child without a parent


class Entry(msgspec.Struct, gc=False):
    """One version of one object. It stays JSON, which is compact and which no handler can change."""

    key: str  # namespace/name
    uid: str
    version: Version
    point: int
    parent: str  # the key of the object that it is reconciled with, if that is another
    json: bytes | msgspec.Raw  # a Raw pins the whole page or line that it came in


class Change(NamedTuple):
    """`old` is None on first sight and `new` once it is gone. A routine change is merely a first sight."""

    old: Entry | None
    new: Entry | None
    routine: bool = False


@dataclass(eq=False, slots=True)
class Segment:
    """What is known of one range."""

    range: Range
    entries: dict[str, Entry] = field(default_factory=dict)
    floor: int = -1  # a list has shown everything up to this version
    warm: bool = False
    demand: int = 0  # how often a proof of freshness has been asked for
    fresh: bool = False
    open: bool = False  # its changes are reported
    readable: bool = False  # from its opening to its release
    missed: dict[str, Change] = field(default_factory=dict)  # the latest changes while it was not open


class Cache:
    """`get`, `readable` and `children` may be called from other threads."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[Change], None]] = []
        self.segments: RangeMap[Segment] = RangeMap()
        self.entries: dict[str, Entry] = {}
        self._children: dict[str, dict[str, None]] = {}

    def get(self, key: str) -> Entry | None:
        """An object of a slice that has passed the barrier."""
        entry = self.entries.get(key)
        segment = self.segments.at(entry.point) if entry is not None else None
        return entry if segment is not None and segment.readable else None

    def readable(self) -> list[Entry]:
        return [entry for s in self.segments if s.readable for entry in list(s.entries.values())]

    def children(self, parent: str) -> list[Entry]:
        keys = sorted(self._children.get(parent, ()))
        return [entry for key in keys if (entry := self.entries.get(key)) is not None]

    def subscribe(self, listener: Callable[[Change], None]) -> None:
        """A latecomer is first shown what the open ranges hold."""
        self.listeners.append(listener)
        for segment in self.segments:
            if segment.open:
                for entry in list(segment.entries.values()):
                    listener(Change(None, entry, routine=True))

    def put(self, segment: Segment, entry: Entry, *, routine: bool = False) -> None:
        old = self.entries.get(entry.key)
        if old is not None and (old.uid != entry.uid or old.point != entry.point):
            self.remove(old)
            old = None
        entry.json = bytes(entry.json)
        if old is not None:
            entry.key, entry.uid = old.key, old.uid  # the dicts keep the old strings alive anyway
            if old.parent != entry.parent:
                self._unlink(old)
        self.entries[entry.key] = segment.entries[entry.key] = entry
        if entry.parent:
            self._children.setdefault(entry.parent, {})[entry.key] = None
        if segment.open or not routine:
            self.report(segment, Change(old, entry))

    def remove(self, old: Entry, last: Entry | None = None) -> None:
        """`last` is its final state, where that is known."""
        segment = self.segments.at(old.point)
        del self.entries[old.key]
        self._unlink(old)
        if segment is not None:
            del segment.entries[old.key]
            self.report(segment, Change(last or old, None))

    def report(self, segment: Segment, change: Change) -> None:
        if segment.open:
            for listener in self.listeners:
                listener(change)
        elif change.new is not None:
            segment.missed.pop(change.new.key, None)
            segment.missed[change.new.key] = Change(None, change.new)
        elif change.old is not None:
            segment.missed.pop(change.old.key, None)
            segment.missed[change.old.key] = change

    def open(self, segment: Segment) -> None:
        """Report first what the last owner may have missed, deletes included, and then all the rest."""
        if segment.open:
            return
        segment.open = segment.readable = True
        missed, segment.missed = segment.missed, {}
        changes = list(reversed(missed.values()))
        changes += [Change(None, entry, True) for key, entry in segment.entries.items() if key not in missed]
        for change in changes:
            self.report(segment, change)

    def drop(self, segment: Segment) -> None:
        self.segments.remove(segment.range)
        for entry in segment.entries.values():
            del self.entries[entry.key]
            self._unlink(entry)
        segment.entries = {}

    def _unlink(self, entry: Entry) -> None:
        if entry.parent:
            siblings = self._children[entry.parent]
            del siblings[entry.key]
            if not siblings:
                del self._children[entry.parent]
