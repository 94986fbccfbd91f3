"""The cached objects of one kind: their current state, its indexes, and the recent events."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Generic

from vnodeslice_server.storage.entries import CacheEntry, CacheEvent, Selection, StoredKind
from vnodeslice_server.storage.errors import TooOld
from vnodeslice_server.storage.records import ObjectT, prefix_end
from vnodeslice_server.storage.sortedmap import SortedMap
from vnodeslice_server.storage.watchers import Watchers

HISTORY_SECONDS = 75.0
MIN_HISTORY_EVENTS = 100
MAX_HISTORY_EVENTS = 102_400
MAX_HISTORY_BYTES = 64 << 20
MAX_UNDONE_EVENTS = 2_000
"""Undoing more events than this would block the event loop, so older states are read from etcd."""
_MAX_KEPT_SNAPSHOTS = 64
_MAX_INDEX_HITS = 4_096


class CollectionView(Generic[ObjectT]):
    """The methods of a collection that do not change its objects."""

    def __init__(self, kind: StoredKind[ObjectT]) -> None:
        self.kind = kind
        self.watchers: Watchers[ObjectT] = Watchers()
        self.items: SortedMap[CacheEntry[ObjectT]] = SortedMap.of({})
        self._sizes: dict[str, tuple[int, int]] = {}
        """The number of objects and their total bytes, for each namespace. The key "" covers all of them."""
        self._index: dict[tuple[str, str, str], dict[str, CacheEntry[ObjectT]]] = {}
        self._last_changes: dict[tuple[str, str], int] = {}
        """For each indexed field and value, the revision of the last event in the history that had it."""

    def __iter__(self) -> Iterator[CacheEntry[ObjectT]]:
        prefix = self.kind.prefix()
        return (entry for chunk in self.items.chunks(prefix, prefix_end(prefix)) for entry in chunk)

    @property
    def count(self) -> int:
        return self._sizes.get("", (0, 0))[0]

    def count_in(self, namespace: str) -> int:
        return self._sizes.get(namespace, (0, 0))[0]

    def mean_bytes(self, namespace: str) -> int:
        count, size = self._sizes.get(namespace, (1, 0))
        return size // count

    def get(self, namespace: str, name: str) -> CacheEntry[ObjectT] | None:
        return self.items.get(self.kind.key(namespace, name))

    def indexed(self, field: str, namespace: str, value: str) -> Mapping[str, CacheEntry[ObjectT]]:
        """Return the objects that have this value in an indexed field, by key."""
        return self._index.get((field, namespace, value), {})

    def last_change(self, field: str, value: str) -> int:
        """Return the revision of the last event in the history that had this value in any namespace, or 0."""
        return self._last_changes.get((field, value), 0)


class Collection(CollectionView[ObjectT]):
    def __init__(self, kind: StoredKind[ObjectT]) -> None:
        super().__init__(kind)
        self.oldest_revision = 0
        """The history holds every event after this revision."""
        self._history: deque[CacheEvent[ObjectT]] = deque()
        self._history_bytes = 0
        self._snapshots: dict[int, SortedMap[CacheEntry[ObjectT]]] = {}

    def reset(self, entries: Iterable[CacheEntry[ObjectT]], revision: int) -> None:
        """Replace the contents with a new list. Earlier events are unknown, so every watch is closed."""
        by_key = {entry.key: entry for entry in entries}
        self.items = SortedMap.of(by_key)
        self.oldest_revision = revision
        self._history, self._history_bytes, self._last_changes = deque(), 0, {}
        self._snapshots, self._index = {}, {}
        self._sizes = {}
        for entry in by_key.values():
            self._add_to_index(entry)
        self.watchers.close_all()

    def apply(
        self, key: str, after: CacheEntry[ObjectT] | None, revision: int, now: float
    ) -> CacheEvent[ObjectT] | None:
        before = self.items.get(key)
        if before is None and after is None:
            return None
        self.items = self.items.set(key, after) if after else self.items.remove(key)
        if before:
            self._remove_from_index(before)
        if after:
            self._add_to_index(after)
        event = CacheEvent(revision, before, after, now)
        self._history.append(event)
        self._history_bytes += event.footprint
        terms = event.index_terms(self.kind)
        self._last_changes.update(dict.fromkeys(terms, revision))
        self.trim(now)
        self.watchers.dispatch(event, terms)
        return event

    def trim(self, now: float) -> None:
        history = self._history
        while (
            len(history) > MAX_HISTORY_EVENTS
            or self._history_bytes > MAX_HISTORY_BYTES
            or (len(history) > MIN_HISTORY_EVENTS and history[0].time < now - HISTORY_SECONDS)
        ):
            event = history.popleft()
            self._history_bytes -= event.footprint
            self.oldest_revision = event.revision
            for term in event.index_terms(self.kind):
                if self._last_changes.get(term) == event.revision:
                    del self._last_changes[term]
        for revision in [kept for kept in self._snapshots if kept < self.oldest_revision]:
            del self._snapshots[revision]

    def close_lagging_watchers(self) -> None:
        """Close the watchers that still hold what has left the history, which therefore bounds them all."""
        for watcher in self.watchers:
            if watcher.unsent_after < self.oldest_revision:
                watcher.close()

    def events_after(self, revision: int, term: tuple[str, str] | None = None) -> list[CacheEvent[ObjectT]]:
        """Return the events after `revision`, or skip the scan if none of them has the index term `term`.

        The shortcut matters when thousands of members resume watches in which nothing has changed.
        """
        if revision < self.oldest_revision:
            raise TooOld(revision, self.oldest_revision)
        if term and self._last_changes.get(term, 0) <= revision:
            return []
        events = []
        for event in reversed(self._history):
            if event.revision <= revision:
                break
            events.append(event)
        events.reverse()
        return events

    def snapshot(self, revision: int) -> SortedMap[CacheEntry[ObjectT]] | None:
        """Return the state at a revision that the cache has reached, or None if it must come from etcd."""
        if revision in self._snapshots:
            return self._snapshots[revision]
        history = self._history
        if revision < self.oldest_revision or (
            len(history) > MAX_UNDONE_EVENTS and history[-1 - MAX_UNDONE_EVENTS].revision > revision
        ):
            return None
        items = self.items
        for event in reversed(self.events_after(revision)):
            if event.before:
                items = items.set(event.before.key, event.before)
            elif event.after:
                items = items.remove(event.after.key)
        return items

    def keep_snapshot(self, revision: int, snapshot: SortedMap[CacheEntry[ObjectT]]) -> None:
        """Keep a snapshot from which a client is reading a paginated list."""
        self._snapshots.pop(revision, None)
        self._snapshots[revision] = snapshot
        if len(self._snapshots) > _MAX_KEPT_SNAPSHOTS:
            del self._snapshots[next(iter(self._snapshots))]

    def candidates(self, selection: Selection[ObjectT]) -> SortedMap[CacheEntry[ObjectT]]:
        """Return a subset of the current objects that includes every match, using an index if one fits."""
        term = selection.index_term()
        if term is None or not selection.namespace:
            return self.items
        field, value = term
        if field == "metadata.name":
            entry = self.get(selection.namespace, value)
            return SortedMap.of({entry.key: entry} if entry else {})
        hits = self.indexed(field, selection.namespace, value)
        return SortedMap.of(hits) if len(hits) <= _MAX_INDEX_HITS else self.items

    def _index_keys(self, entry: CacheEntry[ObjectT]) -> set[tuple[str, str, str]]:
        namespace = entry.obj.metadata.namespace
        return {
            (field, namespace, value)
            for field in self.kind.indexed
            for value in self.kind.values(field, entry.obj)
            if value
        }

    def _update_sizes(self, entry: CacheEntry[ObjectT], sign: int) -> None:
        for scope in ("", entry.obj.metadata.namespace):
            count, size = self._sizes.pop(scope, (0, 0))
            if count + sign:
                self._sizes[scope] = count + sign, size + sign * len(entry.encoded)

    def _add_to_index(self, entry: CacheEntry[ObjectT]) -> None:
        self._update_sizes(entry, 1)
        for index_key in self._index_keys(entry):
            self._index.setdefault(index_key, {})[entry.key] = entry

    def _remove_from_index(self, entry: CacheEntry[ObjectT]) -> None:
        self._update_sizes(entry, -1)
        for index_key in self._index_keys(entry):
            del self._index[index_key][entry.key]
            if not self._index[index_key]:
                del self._index[index_key]
