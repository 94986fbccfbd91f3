"""Lends the seats of idle priority levels to busy ones."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from vnodeslice_server.flowcontrol.priority_levels import SeatBounds

PERIOD_SECONDS = 10.0
_SMOOTHING_COEFFICIENT = 0.977
"""The share of the smoothed demand that carries over to the next period. It halves in five minutes."""
_MIN_TARGET = 1e-6
_BISECTIONS = 64


class SeatDemand:
    """Tracks over time how many seats the requests of one priority level hold or wait for."""

    def __init__(self, now: float) -> None:
        self.seats = 0
        self.smoothed = 0.0
        self.peak = 0
        """The highest demand in the last complete period."""
        self._high_watermark = 0
        self._began = self._changed = now
        self._sum = self._sum_of_squares = 0.0

    def change(self, by: int, now: float) -> None:
        area = self.seats * (now - self._changed)
        self._sum += area
        self._sum_of_squares += area * self.seats
        self._changed = now
        self.seats += by
        self._high_watermark = max(self._high_watermark, self.seats)

    def end_period(self, now: float) -> None:
        self.change(0, now)
        if (seconds := now - self._began) > 0:
            mean = self._sum / seconds
            envelope = mean + math.sqrt(max(0, self._sum_of_squares / seconds - mean * mean))
            self.smoothed = max(
                envelope, _SMOOTHING_COEFFICIENT * self.smoothed + (1 - _SMOOTHING_COEFFICIENT) * envelope
            )
        self.peak, self._high_watermark = self._high_watermark, self.seats
        self._began, self._sum, self._sum_of_squares = now, 0.0, 0.0


class LevelDemand(NamedTuple):
    """The input from one priority level to the allocation of seats."""

    bounds: SeatBounds
    peak: int = 0
    smoothed: float = 0.0
    exempt: bool = False

    @property
    def floor(self) -> int:
        """The fewest seats that the level gets. It reclaims lent seats as soon as it has demand for them."""
        return max(self.bounds.lower, self.peak if self.exempt else min(self.bounds.nominal, self.peak))


def limits(demands: Sequence[LevelDemand]) -> list[int]:
    """Return each level's seats for the next period. Seats that exempt levels use are taken from others."""
    limited = [demand for demand in demands if not demand.exempt]
    seats = sum(demand.bounds.nominal - (demand.floor if demand.exempt else 0) for demand in demands)
    lowers, floors = sum(demand.bounds.lower for demand in limited), sum(demand.floor for demand in limited)
    if seats <= floors:
        fraction = max(0, seats - lowers) / (floors - lowers or 1)
        shares = [demand.bounds.lower + fraction * (demand.floor - demand.bounds.lower) for demand in limited]
    else:
        shares = _fill(limited, seats)
    allocated = iter(shares)
    return [demand.floor if demand.exempt else math.floor(next(allocated) + 0.5) for demand in demands]


def _fill(demands: Sequence[LevelDemand], seats: int) -> list[float]:
    """Scale all targets by the one factor that uses up the seats, each within its floor and upper bound."""

    def scaled(factor: float) -> list[float]:
        return [
            min(
                max(factor * max(demand.floor, demand.smoothed, _MIN_TARGET), demand.floor),
                demand.bounds.upper,
            )
            for demand in demands
        ]

    low, high = 0.0, seats / _MIN_TARGET
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if sum(scaled(middle)) < seats else (low, middle)
    return scaled(high)
