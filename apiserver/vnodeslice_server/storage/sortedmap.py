"""An immutable ordered map. A changed copy shares all leaves but one, so snapshots are free."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

V = TypeVar("V")

# Two levels are enough: at 65,536 keys a change copies one leaf and an index of about 500 leaves.
_LEAF_SIZE = 128


class SortedMap(Generic[V]):
    __slots__ = ("_last_keys", "_leaves")

    def __init__(self, last_keys: list[str], leaves: list[tuple[list[str], list[V]]]) -> None:
        self._last_keys = last_keys  # This holds the greatest key of each leaf.
        self._leaves = leaves  # Each leaf holds keys and values. It is never empty and never modified.

    @classmethod
    def of(cls, items: Mapping[str, V]) -> "SortedMap[V]":
        ordered = sorted(items)
        chunks = [ordered[at : at + _LEAF_SIZE] for at in range(0, len(ordered), _LEAF_SIZE)]
        return cls([keys[-1] for keys in chunks], [(keys, [items[key] for key in keys]) for keys in chunks])

    def get(self, key: str) -> V | None:
        leaf, at = self._locate(key)
        if leaf == len(self._leaves):
            return None
        keys, values = self._leaves[leaf]
        return values[at] if keys[at] == key else None

    def set(self, key: str, value: V) -> "SortedMap[V]":
        if not self._leaves:
            return SortedMap([key], [([key], [value])])
        leaf = min(bisect_left(self._last_keys, key), len(self._leaves) - 1)
        keys, values = self._leaves[leaf]
        at = bisect_left(keys, key)
        if at < len(keys) and keys[at] == key:
            leaves, values = self._leaves.copy(), values.copy()
            values[at] = value
            leaves[leaf] = (keys, values)
            return SortedMap(self._last_keys, leaves)
        return self._replacing(leaf, [*keys[:at], key, *keys[at:]], [*values[:at], value, *values[at:]])

    def remove(self, key: str) -> "SortedMap[V]":
        leaf, at = self._locate(key)
        if leaf == len(self._leaves) or self._leaves[leaf][0][at] != key:
            return self
        keys, values = self._leaves[leaf]
        return self._replacing(leaf, keys[:at] + keys[at + 1 :], values[:at] + values[at + 1 :])

    def chunks(self, start: str, end: str) -> Iterator[list[V]]:
        """Yield the values of the keys in [start, end), in order and in short lists."""
        first, at = self._locate(start)
        for leaf in range(first, len(self._leaves)):
            keys, values = self._leaves[leaf]
            stop = bisect_left(keys, end)
            if stop > at:
                yield values[at:stop]
            if stop < len(keys):
                return
            at = 0

    def count(self, start: str, end: str) -> int:
        (first, skipped), (last, taken) = self._locate(start), self._locate(end)
        if (first, skipped) >= (last, taken):
            return 0
        return sum(len(keys) for keys, _ in self._leaves[first:last]) - skipped + taken

    def _locate(self, key: str) -> tuple[int, int]:
        """Return the leaf and the position of the first key that is not less than `key`."""
        leaf = bisect_left(self._last_keys, key)
        return leaf, bisect_left(self._leaves[leaf][0], key) if leaf < len(self._leaves) else 0

    def _replacing(self, leaf: int, keys: list[str], values: list[V]) -> "SortedMap[V]":
        if len(keys) > 2 * _LEAF_SIZE:
            parts = [(keys[:_LEAF_SIZE], values[:_LEAF_SIZE]), (keys[_LEAF_SIZE:], values[_LEAF_SIZE:])]
        else:
            parts = [(keys, values)] if keys else []
        last_keys, leaves = self._last_keys.copy(), self._leaves.copy()
        last_keys[leaf : leaf + 1] = [part[-1] for part, _ in parts]
        leaves[leaf : leaf + 1] = parts
        return SortedMap(last_keys, leaves)
