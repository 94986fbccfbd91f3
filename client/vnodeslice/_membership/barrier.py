"""The freshness barrier: which granted slices wait for which informers' caches.

A slice opens only once the informers from start-up have proven it fresh. An informer that was added later
must not hold up other work, so slices wait for it only briefly. Until it has proven an open slice fresh, that
slice is among its `unfilled` ranges, and reads of it are refused.
"""

import math
from collections.abc import Iterator

from vnodeslice._api.ranges import Range
from vnodeslice._informer.store import InformerStore
from vnodeslice._membership.actions import OpenStore
from vnodeslice._membership.gate import Ownership, Stage

LATE_INFORMER_GRACE_SECONDS = 5.0


class Barrier:
    def __init__(self) -> None:
        self.stores: list[InformerStore] = []
        self.waiting: dict[Ownership, float] = {}  # Each value is the time of the grant.
        self._late: dict[InformerStore, dict[Ownership, float]] = {}  # These are its unfilled slices.
        self._progress: dict[InformerStore, tuple[int, float]] = {}  # Its `list_progress`, and since when.

    def add_store(self, store: InformerStore, owned: list[Ownership], now: float, *, late: bool) -> None:
        if owned and not late:
            raise RuntimeError("an informer that is added while slices are owned must be a late one")
        self.stores.append(store)
        self._progress[store] = store.list_progress, -math.inf
        if late:
            self._late[store] = {}
        for ownership in owned:
            store.require_fresh(ownership.range, now)
            if ownership.stage is not Stage.OPENING:
                self._leave_unfilled(store, ownership, now)

    def remove_store(self, store: InformerStore) -> None:
        self.stores.remove(store)
        del self._progress[store]
        self._late.pop(store, None)

    def grant(self, ownership: Ownership, now: float) -> None:
        for store in self.stores:
            store.require_fresh(ownership.range, now)
        self.waiting[ownership] = now

    def is_warm(self, span: Range, waited: float) -> bool:
        return all(store.is_warm(span) for store in self._awaited(waited))

    def passed(self, ownership: Ownership, now: float) -> bool:
        """Whether the informers' caches of the slice are proven fresh; see safety rule 6."""
        return all(store.is_fresh(ownership.range) for store in self._awaited(now - self.waiting[ownership]))

    def stalled_since(self, ownership: Ownership) -> float:
        """When a list that the slice needs last made progress. The warm timeout counts from then."""
        needed = (s for s in self.stores if s not in self._late and not s.is_fresh(ownership.range))
        return max(self.waiting[ownership], min((self._progress[s][1] for s in needed), default=math.inf))

    def listing_since(self, time: float) -> bool:
        """Whether a list that is still running has made progress since that time."""
        return any(store.listing is not None and self._progress[store][1] >= time for store in self.stores)

    def lagging(self, granted_before: float) -> Iterator[tuple[Ownership, InformerStore]]:
        """Yield each slice whose keys have waited since that time, with an informer that it waits for."""
        for ownership, since in self.waiting.items():
            stores = (s for s in self.stores if s.status.needed and not s.is_fresh(ownership.range))
            if since <= granted_before and (store := next(stores, None)):
                yield ownership, store
        for store, unfilled in self._late.items():
            if store.status.needed:
                yield from ((each, store) for each, since in unfilled.items() if since <= granted_before)

    def open(self, ownership: Ownership) -> list[OpenStore]:
        since = self.waiting.pop(ownership)
        opened = []
        for store in self.stores:
            if store in self._late and not store.is_fresh(ownership.range):
                self._leave_unfilled(store, ownership, since)
            else:
                store.make_readable(ownership.range)
                opened.append(OpenStore(store, ownership.range))
        return opened

    def advance(self, now: float) -> list[OpenStore]:
        """Note the progress of lists, and let late informers show the slices that they have proven fresh."""
        for store, (progress, _) in self._progress.items():
            if store.list_progress != progress:
                self._progress[store] = store.list_progress, now
        opened = []
        for store, unfilled in self._late.items():
            for ownership in [each for each in unfilled if store.is_fresh(each.range)]:
                del unfilled[ownership]
                store.make_readable(ownership.range)
                if ownership.stage is Stage.OPEN:
                    opened.append(OpenStore(store, ownership.range))
        return opened

    def close(self, ownership: Ownership) -> None:
        """Work that still runs may be waiting for a late informer, so that one goes on filling."""
        self.waiting.pop(ownership, None)
        for store in self.stores:
            if ownership not in self._late.get(store, ()):
                store.close(ownership.range)

    def release(self, ownership: Ownership) -> None:
        for unfilled in self._late.values():
            unfilled.pop(ownership, None)
        for store in self.stores:
            store.release(ownership.range)

    def _awaited(self, waited: float) -> Iterator[InformerStore]:
        for store in self.stores:
            healthy = store.position is not None and store.status.failure is None
            if store not in self._late or (healthy and waited < LATE_INFORMER_GRACE_SECONDS):
                yield store

    def _leave_unfilled(self, store: InformerStore, ownership: Ownership, since: float) -> None:
        self._late[store][ownership] = since
        store.mark_unfilled(ownership.range)
