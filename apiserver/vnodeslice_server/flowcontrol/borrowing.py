"""Lends the seats of idle levels to busy ones."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from vnodeslice_server.flowcontrol.levels import Bounds

PERIOD_SECONDS = 10.0
_MEMORY = 0.977
"""Of the smoothed demand, from one period to the next: it halves in five minutes."""
_LEAST_TARGET = 1e-6
_BISECTIONS = 64


class Demand:
    """The seats that a level's requests hold or wait for, over time."""

    def __init__(self, now: float) -> None:
        self.seats = 0
        self.smoothed = 0.0
        self.peak = 0
        """Of the last whole period."""
        self._high = 0
        self._began = self._changed = now
        self._sum = self._sum_of_squares = 0.0

    def change(self, by: int, now: float) -> None:
        area = self.seats * (now - self._changed)
        self._sum += area
        self._sum_of_squares += area * self.seats
        self._changed = now
        self.seats += by
        self._high = max(self._high, self.seats)

    def end_period(self, now: float) -> None:
        self.change(0, now)
        if (seconds := now - self._began) > 0:
            mean = self._sum / seconds
            envelope = mean + math.sqrt(max(0, self._sum_of_squares / seconds - mean * mean))
            self.smoothed = max(envelope, _MEMORY * self.smoothed + (1 - _MEMORY) * envelope)
        self.peak, self._high = self._high, self.seats
        self._began, self._sum, self._sum_of_squares = now, 0.0, 0.0


class Claim(NamedTuple):
    bounds: Bounds
    peak: int = 0
    smoothed: float = 0.0
    exempt: bool = False

    @property
    def floor(self) -> int:
        """A level gets back what it lent as soon as it has wanted it."""
        return max(self.bounds.lower, self.peak if self.exempt else min(self.bounds.nominal, self.peak))


def limits(claims: Sequence[Claim]) -> list[int]:
    """Each level's seats for the next period. What exempt levels use comes out of the others' seats."""
    limited = [claim for claim in claims if not claim.exempt]
    seats = sum(claim.bounds.nominal - (claim.floor if claim.exempt else 0) for claim in claims)
    lowers, floors = sum(claim.bounds.lower for claim in limited), sum(claim.floor for claim in limited)
    if seats <= floors:
        part = max(0, seats - lowers) / (floors - lowers or 1)
        shares = [claim.bounds.lower + part * (claim.floor - claim.bounds.lower) for claim in limited]
    else:
        shares = _fill(limited, seats)
    given = iter(shares)
    return [claim.floor if claim.exempt else math.floor(next(given) + 0.5) for claim in claims]


def _fill(claims: Sequence[Claim], seats: int) -> list[float]:
    """Scale all targets by the one factor that uses up the seats, each within its floor and upper bound."""

    def scaled(factor: float) -> list[float]:
        return [
            min(
                max(factor * max(claim.floor, claim.smoothed, _LEAST_TARGET), claim.floor), claim.bounds.upper
            )
            for claim in claims
        ]

    low, high = 0.0, seats / _LEAST_TARGET
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if sum(scaled(middle)) < seats else (low, middle)
    return scaled(high)
