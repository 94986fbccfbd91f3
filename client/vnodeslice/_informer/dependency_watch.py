"""Matches a resource's events against the reads that keys made of it. It keeps no objects.

A dependency is added before its read is sent, at a time when the watch already has a position. Every change
that the read does not show therefore comes through the watch, or falls into a gap. A gap wakes every key.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from vnodeslice._api.labels import LabelSelector
from vnodeslice._informer.cache import Entry, Revision, Version
from vnodeslice._informer.codec import decode_selection
from vnodeslice._informer.listing import Listing
from vnodeslice._informer.store import InformerStore

MAX_EVENTS_DURING_READ = 10_000

_Index = str | tuple[str, ...]
"""This is an object's key, or a namespace, or a namespace with a label and its value."""


class Query(NamedTuple):
    """What a read asked for: the object `name`, or else all that match. No `namespace` means all."""

    namespace: str
    name: str = ""
    selector: LabelSelector = LabelSelector()


class _Event(NamedTuple):
    key: str
    labels: Mapping[str, str]
    version: Version
    deleted: bool
    revision: Revision


@dataclass(eq=False, slots=True)
class Dependency:
    watch: "DependencyWatch"
    query: Query
    wake: Callable[[Revision | None], None]
    """This is given the change, or None if changes may have been lost."""
    version: Version | None = None  # The read showed everything up to this version.
    returned: frozenset[str] = frozenset()  # These are the keys that a list with a selector returned.

    def is_touched_by(self, event: _Event) -> bool:
        """An object that has just lost a label no longer matches, but the read may have returned it."""
        (namespace, _, name), query = event.key.partition("/"), self.query
        if query.namespace not in ("", namespace) or query.name not in ("", name):
            return False
        return event.key in self.returned or query.selector.matches(event.labels)

    def has_seen(self, event: _Event) -> bool:
        """Some servers give a deletion the version that the object last had."""
        read, changed = self.version, event.version
        return isinstance(read, int) and isinstance(changed, int) and changed + event.deleted <= read


class DependencyWatch(InformerStore):
    """A reflector drives it as it does any store, except that its lists only ask for the current version."""

    keeps_objects = False

    def __init__(self, name: str) -> None:
        super().__init__(name, sharded=False)
        self.used_at = -math.inf
        self._dependencies: dict[Dependency, tuple[_Index, ...]] = {}
        self._by_index: dict[_Index, dict[Dependency, None]] = {}
        self._reading: dict[Dependency, list[_Event]] = {}

    @property
    def dependents(self) -> int:
        return len(self._dependencies)

    def begin_read(self, query: Query, wake: Callable[[Revision | None], None]) -> Dependency:
        """Call this before the read is sent. Without a position, the key is woken once there is one."""
        dependency = Dependency(self, query, wake)
        self._dependencies[dependency], self._reading[dependency] = (), []
        return dependency

    def finish_read(self, dependency: Dependency, version: Version | None, keys: Iterable[str]) -> None:
        """Call this with what the read returned, even if it failed."""
        if (events := self._reading.pop(dependency, None)) is None:
            return
        dependency.version = version
        if dependency.query.selector:
            dependency.returned = frozenset(keys)
        self._dependencies[dependency] = indexes = (*dependency.returned, *self._indexes(dependency.query))
        for index in indexes:
            self._by_index.setdefault(index, {})[dependency] = None
        self.replay(dependency, events)

    def remove(self, dependency: Dependency) -> None:
        self._reading.pop(dependency, None)
        for index in self._dependencies.pop(dependency, ()):
            del self._by_index[index][dependency]
            if not self._by_index[index]:
                del self._by_index[index]

    def replay(self, dependency: Dependency, events: list[_Event]) -> None:
        """The watch can show a change before the answer to an older read arrives."""
        if len(events) >= MAX_EVENTS_DURING_READ:
            dependency.wake(None)
        for event in events:
            self._notify(dependency, event)

    def wake_all(self) -> None:
        """The watch starts from a new position, and nobody knows what has changed since the old one."""
        for dependency in list(self._dependencies):
            dependency.wake(None)

    def finish_list(self, listing: Listing, version: Version) -> None:
        had_position = self.position is not None
        super().finish_list(listing, version)
        if self.position is not None and not had_position:
            self.wake_all()

    def apply(self, entry: Entry, *, deleted: bool, added: bool = False) -> None:
        self.bookmark(entry.version)
        labels = decode_selection(entry.json).labels or {}
        event = _Event(entry.key, labels, entry.version, deleted, entry.revision(deleted=deleted))
        for events in self._reading.values():
            if len(events) < MAX_EVENTS_DURING_READ:
                events.append(event)
        indexes: list[_Index] = [entry.key]
        for namespace in dict.fromkeys([entry.key.partition("/")[0], ""]):
            indexes += [(namespace,), *((namespace, *label) for label in labels.items())]
        for dependency in {each: None for index in indexes for each in self._by_index.get(index, ())}:
            self._notify(dependency, event)

    def _indexes(self, query: Query) -> list[_Index]:
        """A list is found by one label that must match, so that an event is not tried on every list.

        Of `app=db,instance=one`, that is the label by which fewer lists are found so far.
        """
        namespace, name, selector = query
        if name:
            return [f"{namespace}/{name}"]
        choices: list[list[_Index]] = [
            [(namespace, each.key, value) for value in each.values]
            for each in sorted(selector.requirements, key=lambda each: each.key)
            if each.operator == "in"
        ]
        return min(
            choices,
            key=lambda indexes: sum(len(self._by_index.get(index, ())) for index in indexes),
            default=[(namespace,)],
        )

    def _notify(self, dependency: Dependency, event: _Event) -> None:
        if dependency.is_touched_by(event) and not dependency.has_seen(event):
            dependency.wake(event.revision)
