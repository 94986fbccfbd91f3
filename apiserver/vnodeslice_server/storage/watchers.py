"""Dispatches each event to the watchers that select it. A slow watcher delays no other, and is bounded."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import Generic

from vnodeslice_server.storage.entries import CacheEvent, Selection
from vnodeslice_server.storage.records import ObjectT

# A backlog holds references to events that all watchers share, so it can be long enough for any burst.
MAX_BACKLOG_EVENTS = 10_000
MAX_BACKLOG_BYTES = 16 << 20

_Group = tuple[str, tuple[str, str] | None]
"""A selection's namespace and index term."""


class Watcher(Generic[ObjectT]):
    """The queue of events that one watch has yet to send."""

    def __init__(self, selection: Selection[ObjectT], after: int) -> None:
        self.selection = selection
        self.closed = False
        self.on_event: Callable[[], None] = lambda: None
        """This is called when an event is added to an empty backlog."""
        self.on_close: Callable[[], None] = lambda: None
        self.unsent_after: float = after
        """The watch may hold events or objects from this revision on. It is infinite while it holds none."""
        self._after = after
        self._backlog: list[tuple[str, CacheEvent[ObjectT]]] = []
        self._backlog_bytes = 0

    def take_all(self) -> list[tuple[str, CacheEvent[ObjectT]]]:
        """Call this once everything that was taken before has been sent."""
        taken, self._backlog, self._backlog_bytes = self._backlog, [], 0
        self.unsent_after = taken[0][1].revision - 1 if taken else math.inf
        return taken

    def offer(self, item: tuple[str, CacheEvent[ObjectT]]) -> None:
        """Queue an event, or close the watcher if it is too far behind. An event is never skipped."""
        event = item[1]
        if self.closed or event.revision <= self._after:
            return
        if len(self._backlog) >= MAX_BACKLOG_EVENTS or self._backlog_bytes >= MAX_BACKLOG_BYTES:
            self.close()
            return
        self._backlog.append(item)
        self._backlog_bytes += event.size
        if len(self._backlog) == 1:
            self.unsent_after = min(self.unsent_after, event.revision - 1)
            self.on_event()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._backlog.clear()
            self.on_close()


class Watchers(Generic[ObjectT]):
    """The watchers of one kind, grouped first by their namespace and index term, and then by selection."""

    def __init__(self) -> None:
        self._groups: dict[_Group, dict[Selection[ObjectT], dict[Watcher[ObjectT], None]]] = {}

    def __len__(self) -> int:
        return sum(len(group) for groups in self._groups.values() for group in groups.values())

    def __iter__(self) -> Iterator[Watcher[ObjectT]]:
        return (watcher for groups in self._groups.values() for group in groups.values() for watcher in group)

    def add(self, watcher: Watcher[ObjectT]) -> None:
        groups = self._groups.setdefault(_group_of(watcher.selection), {})
        groups.setdefault(watcher.selection, {})[watcher] = None

    def remove(self, watcher: Watcher[ObjectT]) -> None:
        key = _group_of(watcher.selection)
        groups = self._groups[key]
        del groups[watcher.selection][watcher]
        if not groups[watcher.selection]:
            del groups[watcher.selection]
        if not groups:
            del self._groups[key]

    def close_all(self) -> None:
        for watcher in self:
            watcher.close()

    def dispatch(self, event: CacheEvent[ObjectT], terms: Iterable[tuple[str, str]]) -> None:
        if not self._groups or not (entry := event.after or event.before):
            return
        items: dict[str, tuple[str, CacheEvent[ObjectT]]] = {}  # All backlogs share these.
        for key in product({"", entry.obj.metadata.namespace}, (None, *terms)):
            for selection, group in self._groups.get(key, {}).items():
                if change := event.change_for(selection):
                    event.watcher_count += len(group)
                    item = items.setdefault(change, (change, event))
                    for watcher in group:
                        watcher.offer(item)


def _group_of(selection: Selection[ObjectT]) -> _Group:
    return selection.namespace, selection.index_term()
