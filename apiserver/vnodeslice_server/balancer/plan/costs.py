"""The planner's record of each slice's reported cost. The record is kept when the slice changes owner."""

from collections.abc import Iterable
from typing import NamedTuple

from vnodeslice._api.kinds import MemberLoad

SAMPLES = 4
"""A slice's cost is the mean of this many reports, which cover one minute."""


class SliceCost(NamedTuple):
    mean: float
    objects: int
    samples: tuple[float, ...]
    """The reported costs, newest first."""


class CostTable:
    def __init__(self) -> None:
        self.by_index: dict[int, SliceCost] = {}
        self.known_since = 0.0

    def record(self, load: MemberLoad, owned: Iterable[int], now: float) -> None:
        if not self.by_index:
            self.known_since = now
        for each in load.slices:
            self._add(each.index, each.cost, each.objects)
        if load.truncated:
            listed = {each.index for each in load.slices}
            others = [index for index in owned if index not in listed]
            cost = max(0.0, load.cost - sum(each.cost for each in load.slices))
            objects = max(0, load.objects - sum(each.objects for each in load.slices))
            for index in others:
                self._add(index, cost / len(others), objects // len(others))

    def _add(self, index: int, cost: float, objects: int) -> None:
        old = self.by_index.get(index)
        samples = (cost, *old.samples[: SAMPLES - 1]) if old else (cost,)
        self.by_index[index] = SliceCost(sum(samples) / len(samples), objects, samples)
