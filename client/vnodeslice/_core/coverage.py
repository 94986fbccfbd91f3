"""The ranges that an informer asks a server for, where that server may filter by `shardSelector`."""

import heapq
import math
from collections.abc import Iterable
from itertools import pairwise

from vnodeslice._api.hashing import format_bound
from vnodeslice._core.ranges import Range

MAX_RANGES = 64  # about 6 KB of a URL, which proxies commonly limit to 8
_NARROW_AFTER_SECONDS = 1.0  # slices leave in bursts, and each change costs a connection
_NEXT_TO_NOTHING = Range(0, 1)  # no selector can say "nothing", and a watch that stopped would leave a gap

Ranges = tuple[Range, ...]


class Coverage:
    """What the watch asks for. It may be more than is kept, since every event is filtered here as well."""

    def __init__(self) -> None:
        self.ranges: Ranges = (_NEXT_TO_NOTHING,)
        self.too_wide = False
        self._narrow_at = math.inf

    def should_narrow(self, now: float) -> bool:
        if self.too_wide:
            self._narrow_at = min(self._narrow_at, now + _NARROW_AFTER_SECONDS)
        return now >= self._narrow_at

    def fit(self, kept: Iterable[Range]) -> bool:
        """Whether the ranges have changed."""
        old, self.ranges = self.ranges, cover(kept)
        self.too_wide, self._narrow_at = False, math.inf
        return self.ranges != old


def cover(spans: Iterable[Range]) -> Ranges:
    """Few ranges that hold all of these disjoint ones: only the widest gaps between them are left out."""
    ordered = sorted(spans) or [_NEXT_TO_NOTHING]
    gaps = (Range(left.end, right.start) for left, right in pairwise(ordered) if left.end < right.start)
    widest = sorted(heapq.nlargest(MAX_RANGES - 1, gaps, key=lambda gap: gap.end - gap.start))
    bounds = [ordered[0].start, *(bound for gap in widest for bound in gap), ordered[-1].end]
    return tuple(map(Range, bounds[::2], bounds[1::2]))


def shard_selector(ranges: Ranges) -> str:
    return "||".join(
        f"shardRange(object.metadata.uid,'{format_bound(start)}','{format_bound(end)}')"
        for start, end in ranges
    )
