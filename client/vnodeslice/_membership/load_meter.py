"""Measures what each slice costs, for rings that balance by load. It decides nothing about ownership."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass

from vnodeslice._api.kinds import MAX_COST, MAX_LISTED_SLICES, LoadReport, SliceReport

INITIAL_RECONCILE_SECONDS = 5.0
"""A new owner reconciles every object once. That is not counted, or each move would cause another move."""
_WINDOW_SECONDS = 15.0
"""Even the first report covers this long, since a shorter sample would misjudge periodic work."""
_MIN_SLICE_WINDOW_SECONDS = 5.0
_REPLICA_LAG_SECONDS = 0.25


@dataclass(eq=False, slots=True)
class _SliceCost:
    epoch: int
    since: float
    cost: float = 0.0


@dataclass(eq=False, slots=True)
class Usage:
    """The cost of one running handler. The handler's own thread may call `charge`."""

    slice_cost: _SliceCost | None
    timed: bool
    since: float
    charged: float | None = None
    collected: float = 0.0

    def charge(self, cost: float) -> None:
        self.charged = (self.charged or 0.0) + cost


class LoadMeter:
    def __init__(self) -> None:
        self._workers = 0
        self.due_at = math.inf
        self._slice_costs: dict[str, _SliceCost] = {}
        self._running: dict[Usage, None] = {}
        self._since = -math.inf
        self._busy = 0.0

    def add_workers(self, count: int) -> None:
        self._workers += count

    def open(self, name: str, epoch: int, now: float) -> None:
        self._slice_costs[name] = _SliceCost(epoch, now + INITIAL_RECONCILE_SECONDS)

    def close(self, name: str) -> None:
        self._slice_costs.pop(name, None)

    def begin(self, name: str, now: float, *, timed: bool) -> Usage:
        usage = Usage(self._slice_costs.get(name), timed, now)
        self._running[usage] = None
        return usage

    def end(self, usage: Usage, now: float) -> None:
        self._collect(usage, now)
        del self._running[usage]

    def schedule(self, after_seconds: int | None, now: float) -> None:
        """Schedule the next report for when the server wants it. With None, the server wants no reports."""
        if after_seconds is None:
            self.due_at = math.inf
            self._since = -math.inf
            return
        if self._since == -math.inf:
            self._begin_window(now)
        self.due_at = max(now + after_seconds + _REPLICA_LAG_SECONDS, self._since + _WINDOW_SECONDS)

    def report(self, now: float, count_objects: Callable[[str], int]) -> LoadReport:
        """Return the rates since the last report. Call this at `due_at`."""
        for usage in self._running:
            self._collect(usage, now)
        slices = [
            SliceReport(
                slice=name,
                epoch=slice_cost.epoch,
                cost=_rate(slice_cost.cost, now - slice_cost.since),
                objects=count_objects(name),
            )
            for name, slice_cost in self._slice_costs.items()
            if now - slice_cost.since >= _MIN_SLICE_WINDOW_SECONDS
        ]
        listed = heapq.nlargest(MAX_LISTED_SLICES, slices, key=lambda each: (each.cost, each.objects))
        report = LoadReport(
            cost=_rate(sum(each.cost for each in slices), 1),
            objects=sum(each.objects for each in slices),
            busy=_rate(self._busy, now - self._since),
            workers=self._workers or 1,
            slices=listed,
        )
        self._begin_window(now)
        self.due_at = math.inf
        return report

    def _begin_window(self, now: float) -> None:
        for usage in self._running:
            self._collect(usage, now)
        self._since, self._busy = now, 0.0
        for slice_cost in self._slice_costs.values():
            slice_cost.since, slice_cost.cost = max(slice_cost.since, now), 0.0

    def _collect(self, usage: Usage, now: float) -> None:
        slice_cost, charged = usage.slice_cost, usage.charged
        if usage.timed:
            self._busy += now - usage.since
        if slice_cost is not None and now > slice_cost.since:
            if charged is not None:
                slice_cost.cost += charged - usage.collected
            elif usage.timed:
                slice_cost.cost += now - max(usage.since, slice_cost.since)
        usage.since, usage.collected = now, charged or 0.0


def _rate(amount: float, seconds: float) -> float:
    return min(MAX_COST, round(amount / seconds, 6))
