"""Estimates how many seats a request takes."""

import math
from typing import NamedTuple

BYTES_PER_SEAT = 100_000
MAX_SEATS = 10
"""A list is streamed from the cache, so it is never charged for more than 1 MB."""
_WRITTEN_BYTES_PER_SEAT = 16 << 10
"""A write parses and validates its bytes, which costs far more than sending them."""
_WATCHERS_PER_SEAT = 10
_NOTIFY_SECONDS = 0.005


class WorkEstimate(NamedTuple):
    seats: int = 1
    final_seats: int = 0
    """The seats charged for notifying watchers. They are held for `additional_latency` seconds more."""
    additional_latency: float = 0.0

    @property
    def width(self) -> int:
        return max(self.seats, self.final_seats)

    def seat_seconds(self, seconds: float) -> float:
        return self.seats * seconds + self.final_seats * self.additional_latency


ONE_SEAT = WorkEstimate()


def estimate_list(size_bytes: int, max_seats: int) -> WorkEstimate:
    return WorkEstimate(max(1, min(math.ceil(size_bytes / BYTES_PER_SEAT), max_seats)))


def estimate_write(size_bytes: int, watchers: int, max_seats: int) -> WorkEstimate:
    own = max(1, min(math.ceil(size_bytes / _WRITTEN_BYTES_PER_SEAT), max_seats))
    if watchers < _WATCHERS_PER_SEAT:
        return WorkEstimate(own)
    wanted = math.ceil(watchers / _WATCHERS_PER_SEAT)
    seats = min(wanted, max_seats)
    return WorkEstimate(own, seats, _NOTIFY_SECONDS * wanted / seats)
