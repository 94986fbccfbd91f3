"""Gives memory back to the system after the caches have shrunk.

The objects of all slices are mixed in the C heap, so those that stay keep nearly every page in use. They are
therefore moved into large blocks in the order of their addresses, which joins the holes between them, and
then copied out again side by side. An entry can be read at every moment, from any thread.
"""

import ctypes
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

import msgspec

from vnodeslice._informer.cache import Cache, Entry

_MIN_FREED_BYTES = 4 << 20
_MIN_FREED_SHARE = 0.2
_SETTLE_SECONDS = 2.0  # Slices leave in bursts, and one compaction should serve a whole burst.
_MAX_DELAY_SECONDS = 15.0
_STEP_SECONDS = 0.005
_BLOCK_BYTES = 1 << 20
_BATCH_ENTRIES = 1000


class CompactionSchedule:
    def __init__(self) -> None:
        self._peak = self._size = 0
        self._shrank_at = self._wanted_at = math.inf

    def is_due(self, size: int, now: float) -> bool:
        """`size` is the number of bytes that are cached. This is true once for each time that it falls."""
        if size < self._size:
            self._shrank_at = now
        self._size, self._peak = size, max(self._peak, size)
        if self._peak - size < max(_MIN_FREED_BYTES, _MIN_FREED_SHARE * self._peak):
            self._wanted_at = math.inf
            return False
        self._wanted_at = min(self._wanted_at, now)
        if now < min(self._shrank_at + _SETTLE_SECONDS, self._wanted_at + _MAX_DELAY_SECONDS):
            return False
        self._peak, self._wanted_at = size, math.inf
        return True


class Compactor:
    def __init__(self, caches: Callable[[], list[Cache]]) -> None:
        self._caches = caches
        self._schedule = CompactionSchedule()
        self._steps: Iterator[None] | None = None

    def advance(self, now: float) -> float | None:
        """This is a step of the ticker. It works for a few milliseconds at a time."""
        if self._steps is None:
            caches = self._caches()
            if not self._schedule.is_due(sum(cache.size for cache in caches), now):
                return None
            self._steps = compact(caches)
        until = time.thread_time() + _STEP_SECONDS
        for _ in self._steps:
            if time.thread_time() >= until:
                return now
        self._steps = None
        return None


def compact(caches: list[Cache]) -> Iterator[None]:
    """The caches may change between two steps. Copying an entry that has left them meanwhile does no harm."""
    by_address: defaultdict[int, list[Entry]] = defaultdict(list)
    for cache in caches:
        cache.shrink_tables()
        for count, entry in enumerate(list(cache.entries.values())):
            by_address[id(entry.json) // _BLOCK_BYTES].append(entry)
            if count % _BATCH_ENTRIES == 0:
                yield
    batches = [by_address[address] for address in sorted(by_address)]
    for entries in batches:
        _move_into_block(entries)
        yield
    for entries in batches:
        for entry in entries:
            entry.json = bytes(entry.json)  # A block would last until all its objects had changed.
        yield
    # Only glibc has this function, and keeps free pages that are not at the end of its heap.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _move_into_block(entries: list[Entry]) -> None:
    block, start = memoryview(b"".join([entry.json for entry in entries])), 0
    for entry in entries:
        end = start + len(entry.json)
        entry.json, start = msgspec.Raw(block[start:end]), end
