"""Ranges of the hash space. A point is the 64-bit hash of a key."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

from vnodeslice._api.hashing import SPACE, ShardBy, hash_key

T = TypeVar("T")


class Range(NamedTuple):
    """A range of hashes that includes `start` and excludes `end`."""

    start: int
    end: int


EVERYTHING = Range(0, SPACE)


def point_of(shard_by: ShardBy, key: str) -> int:
    """Return the hash of a key. A ring that is sharded by namespace accepts `namespace/name` as well."""
    return hash_key(shard_by, key.partition("/")[0] if shard_by == "Namespace" else key)


def point_of_object(shard_by: ShardBy, key: str) -> int:
    """Return the hash of a key that a user wrote, in which a cluster-scoped `name` stands for `/name`."""
    return point_of(shard_by, f"/{key}" if shard_by == "Name" and "/" not in key else key)


class RangeMap(Generic[T]):
    """Maps disjoint ranges to values, which are looked up by any point. Other threads may read the map."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._entries: dict[int, tuple[Range, T]] = {}  # The keys are the starts of the ranges.

    def __iter__(self) -> Iterator[T]:
        return iter([value for _, value in list(self._entries.values())])

    def at(self, point: int) -> T | None:
        starts = self._starts
        while index := bisect_right(starts, point):
            try:
                span, value = self._entries[starts[index - 1]]
            except (IndexError, KeyError):
                continue  # The thread that owns the map has just removed a range.
            if span[0] <= point < span[1]:
                return value
            if bisect_right(starts, point) == index:
                break
        return None

    def overlapping(self, span: Range) -> list[T]:
        first, last = max(0, bisect_right(self._starts, span.start) - 1), bisect_left(self._starts, span.end)
        near = [self._entries[start] for start in self._starts[first:last]]
        return [value for other, value in near if other.end > span.start]

    def add(self, span: Range, value: T) -> None:
        if self.overlapping(span):
            raise ValueError(f"{span} overlaps a range in the map")
        self._entries[span.start] = span, value
        insort(self._starts, span.start)

    def remove(self, span: Range) -> None:
        if self._entries[span.start][0] != span:
            raise KeyError(span)
        del self._starts[bisect_left(self._starts, span.start)]
        del self._entries[span.start]
