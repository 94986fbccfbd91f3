"""The data and axes of a plot. templates/plots.html draws it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

_MAX_TICKS = 5
_MIN_TICK_SPACING = 0.13  # as a fraction of the axis


class Marker(NamedTuple):
    x: float
    y: float
    missed: bool
    tooltip: str
    regressed: bool = False


class Axis(NamedTuple):
    title: str
    ticks: Sequence[tuple[float, str]]
    low: float
    high: float
    logarithmic: bool = False

    def fraction(self, value: float) -> float:
        """Return the position of a value on this axis, from 0 to 1."""
        scale: Callable[[float], float] = math.log if self.logarithmic else float
        low, high = scale(self.low), scale(self.high)
        return (scale(min(max(value, self.low), self.high)) - low) / (high - low)


class Plot(NamedTuple):
    caption: str
    x: Axis
    y: Axis
    markers: Sequence[Marker]
    line: Sequence[Marker]  # the markers that a line joins
    objective: float | None = None  # drawn as a horizontal line


def log_axis(title: str, values: Sequence[float], label: Callable[[float], str]) -> Axis:
    """Return a logarithmic axis with ticks at powers of ten. Zero is drawn at its low end."""
    positive = [value for value in values if value > 0] or [1]
    first = math.floor(math.log10(min(positive)))
    last = max(first + 1, math.ceil(math.log10(max(positive))))
    ticks = [(10.0**power, label(10.0**power)) for power in range(first, last + 1)]
    return Axis(title, _limit_ticks(ticks), 10.0**first, 10.0**last, logarithmic=True)


def value_axis(title: str, values: Sequence[float], label: Callable[[float], str]) -> Axis:
    """Return an axis with ticks at the values themselves. It is logarithmic unless a value is zero."""
    ordered = sorted(set(values))
    ticks = [(value, label(value)) for value in ordered]
    if ordered[0] > 0:
        axis = Axis(title, ticks, ordered[0] / 1.3, ordered[-1] * 1.3, logarithmic=True)
    else:
        margin = ordered[-1] / 20 or 1
        axis = Axis(title, ticks, ordered[0] - margin, ordered[-1] + margin)
    spaced = ticks[:1]
    for tick in ticks[1:]:
        if axis.fraction(tick[0]) - axis.fraction(spaced[-1][0]) > _MIN_TICK_SPACING:
            spaced.append(tick)
    return axis._replace(ticks=spaced)


def count_axis(title: str, count: int) -> Axis:
    return Axis(title, _limit_ticks([(n, str(n)) for n in range(1, count + 1)]), 0.5, count + 0.5)


def _limit_ticks(ticks: list[tuple[float, str]]) -> list[tuple[float, str]]:
    return ticks[:: math.ceil(len(ticks) / _MAX_TICKS)]
