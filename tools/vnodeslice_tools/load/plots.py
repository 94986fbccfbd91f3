"""Plots as inline SVG. Colours come from the page's style, and no mark relies on colour alone."""

import math
from collections.abc import Callable, Sequence
from html import escape
from typing import Literal, NamedTuple

_WIDTH, _HEIGHT = 330, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 20, 12, 40
_MAX_TICKS = 5


class Mark(NamedTuple):
    x: float
    y: float
    kind: Literal["met", "missed"]
    tip: str
    ringed: bool = False


class Axis(NamedTuple):
    title: str
    ticks: Sequence[tuple[float, str]]
    low: float
    high: float
    logarithmic: bool = False

    def share(self, value: float) -> float:
        warp: Callable[[float], float] = math.log if self.logarithmic else float
        low, high = warp(self.low), warp(self.high)
        return (warp(min(max(value, self.low), self.high)) - low) / (high - low)


def decades(title: str, values: Sequence[float], label: Callable[[float], str]) -> Axis:
    """A logarithmic axis. Zero sits at its foot."""
    positive = [value for value in values if value > 0] or [1]
    first = math.floor(math.log10(min(positive)))
    last = max(first + 1, math.ceil(math.log10(max(positive))))
    ticks = [(10.0**power, label(10.0**power)) for power in range(first, last + 1)]
    return Axis(title, _thinned(ticks), 10.0**first, 10.0**last, logarithmic=True)


def at_values(title: str, values: Sequence[float], label: Callable[[float], str]) -> Axis:
    """Ticks at the values themselves, on a logarithmic axis unless one is zero."""
    ordered = sorted(set(values))
    ticks = [(value, label(value)) for value in ordered]
    if ordered[0] > 0:
        axis = Axis(title, ticks, ordered[0] / 1.3, ordered[-1] * 1.3, logarithmic=True)
    else:
        margin = ordered[-1] / 20 or 1
        axis = Axis(title, ticks, ordered[0] - margin, ordered[-1] + margin)
    spaced = ticks[:1]
    for tick in ticks[1:]:
        if axis.share(tick[0]) - axis.share(spaced[-1][0]) > 0.13:
            spaced.append(tick)
    return axis._replace(ticks=spaced)


def counted(title: str, count: int) -> Axis:
    return Axis(title, _thinned([(n, str(n)) for n in range(1, count + 1)]), 0.5, count + 0.5)


def plot(
    caption: str, x: Axis, y: Axis, marks: Sequence[Mark], *, line: Sequence[Mark], limit: float | None = None
) -> str:
    """`line` joins some of the marks, and `limit` draws an objective across."""
    right, foot = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM

    def across(value: float) -> str:
        return f"{_LEFT + x.share(value) * (right - _LEFT):.1f}"

    def down(value: float) -> str:
        return f"{foot - y.share(value) * (foot - _TOP):.1f}"

    parts = []
    for value, label in y.ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {down(value)}H{right}"/>')
        parts.append(
            f'<text x="{_LEFT - 6}" y="{down(value)}" dy="4" text-anchor="end">{escape(label)}</text>'
        )
    for value, label in x.ticks:
        parts.append(f'<text x="{across(value)}" y="{foot + 16}" text-anchor="middle">{escape(label)}</text>')
    parts.append(
        f'<text x="{(_LEFT + right) / 2}" y="{_HEIGHT - 5}" text-anchor="middle">{escape(x.title)}</text>'
    )
    parts.append(
        f'<text transform="translate(11 {(_TOP + foot) / 2}) rotate(-90)" text-anchor="middle">'
        f"{escape(y.title)}</text>"
    )
    if limit is not None:
        parts.append(f'<path class="limit" d="M{_LEFT} {down(limit)}H{right}"/>')
    parts.append(f'<polyline class="line" points="{" ".join(f"{across(m.x)},{down(m.y)}" for m in line)}"/>')
    parts += (
        f'<g transform="translate({across(mark.x)} {down(mark.y)})"><title>{escape(mark.tip)}</title>'
        f"{symbol(mark.kind, ringed=mark.ringed)}</g>"
        for mark in marks
    )
    return (
        f"<figure><figcaption>{escape(caption)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(caption)}">'
        f"{''.join(parts)}</svg></figure>"
    )


def symbol(kind: str, *, ringed: bool = False) -> str:
    shape = (
        '<circle class="met" r="4"/>' if kind == "met" else '<path class="missed" d="M-4 -4L4 4M-4 4L4 -4"/>'
    )
    return shape + '<circle class="regressed" r="9"/>' * ringed


def _thinned(ticks: list[tuple[float, str]]) -> list[tuple[float, str]]:
    return ticks[:: math.ceil(len(ticks) / _MAX_TICKS)]
