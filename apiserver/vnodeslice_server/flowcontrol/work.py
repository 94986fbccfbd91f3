"""How many seats a request is thought to be worth."""

import math
from typing import NamedTuple

BYTES_PER_SEAT = 100_000
MAX_SEATS = 10
"""Lists come from the cache and are streamed, so they count as 1 MB at most."""
_WATCHERS_PER_SEAT = 10
_NOTIFY_SECONDS = 0.005


class Work(NamedTuple):
    seats: int = 1
    final_seats: int = 0
    """What telling the watchers takes, for `linger_seconds` after the request."""
    linger_seconds: float = 0.0

    @property
    def width(self) -> int:
        return max(self.seats, self.final_seats)

    def seat_seconds(self, seconds: float) -> float:
        return self.seats * seconds + self.final_seats * self.linger_seconds


ONE_SEAT = Work()


def of_list(size_bytes: int, widest: int) -> Work:
    return Work(max(1, min(math.ceil(size_bytes / BYTES_PER_SEAT), widest)))


def of_write(watchers: int, widest: int) -> Work:
    if watchers < _WATCHERS_PER_SEAT:
        return ONE_SEAT
    wanted = math.ceil(watchers / _WATCHERS_PER_SEAT)
    seats = min(wanted, widest)
    return Work(1, seats, _NOTIFY_SECONDS * wanted / seats)
