"""The hash ranges that an informer sends as a `shardSelector`, for servers that can filter by it."""

import heapq
import math
from collections.abc import Iterable
from itertools import pairwise

from vnodeslice._api.hashing import format_bound
from vnodeslice._api.ranges import Range

MAX_RANGES = 64  # This makes a URL of about 6 KB, and proxies commonly allow 8 KB.
_NARROW_AFTER_SECONDS = 1.0  # Slices leave in bursts, and each change of the selector costs a new connection.
# No selector matches nothing, and stopping the watch would leave a gap in its events.
_ALMOST_EMPTY = Range(0, 1)

Ranges = tuple[Range, ...]


class WatchedRanges:
    """The ranges that the watch asks for. They may be wider than needed, as the client filters events too."""

    def __init__(self) -> None:
        self.ranges: Ranges = (_ALMOST_EMPTY,)
        self.too_wide = False
        self._narrow_at = math.inf

    def should_narrow(self, now: float) -> bool:
        if self.too_wide:
            self._narrow_at = min(self._narrow_at, now + _NARROW_AFTER_SECONDS)
        return now >= self._narrow_at

    def fit(self, kept: Iterable[Range]) -> bool:
        """Set the ranges to cover those that are kept, and return whether they have changed."""
        old, self.ranges = self.ranges, cover(kept)
        self.too_wide, self._narrow_at = False, math.inf
        return self.ranges != old


def cover(spans: Iterable[Range]) -> Ranges:
    """Cover these disjoint ranges with at most MAX_RANGES ranges, by leaving out only the widest gaps."""
    ordered = sorted(spans) or [_ALMOST_EMPTY]
    gaps = (Range(left.end, right.start) for left, right in pairwise(ordered) if left.end < right.start)
    widest = sorted(heapq.nlargest(MAX_RANGES - 1, gaps, key=lambda gap: gap.end - gap.start))
    bounds = [ordered[0].start, *(bound for gap in widest for bound in gap), ordered[-1].end]
    return tuple(map(Range, bounds[::2], bounds[1::2]))


def shard_selector(ranges: Ranges) -> str:
    return "||".join(
        f"shardRange(object.metadata.uid,'{format_bound(start)}','{format_bound(end)}')"
        for start, end in ranges
    )
