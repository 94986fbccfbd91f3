"""Weighted members with slices of known cost, and the few moves that bring their levels closest.

Each move lowers the sum of load² / weight, so no sequence of them goes round in a circle.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

_MAX_OVERSHOOT = 1.6
"""A slice twice as dear as the ideal one only swaps two levels, and noise would swap them back."""
_PARTNERS_TRIED = 8


@dataclass
class Pan:
    weight: int
    indexes: list[int]
    room: int
    """The most slices that it may hold."""
    load: float = field(init=False)
    count: int = field(init=False)
    spare: list[tuple[float, int]] | None = field(init=False, default=None)
    """The cost and index of each slice that it could give up, in order. Worked out when first needed."""


class Scales:
    def __init__(
        self, costs: dict[int, float], pans: dict[str, Pan], is_movable: Callable[[int, str], bool]
    ) -> None:
        self.moves: dict[int, str] = {}
        self.budget: float = math.inf
        self.out_of_budget = False
        self._costs, self._pans, self._is_movable = costs, pans, is_movable
        self._origins: dict[int, str] = {}
        for pan in pans.values():
            pan.load, pan.count = sum(map(costs.__getitem__, pan.indexes)), len(pan.indexes)
        weights = sorted((pan.weight for pan in pans.values()), reverse=True) or [1]
        dearest = heapq.nlargest(len(weights), costs.values())
        total, weight = sum(costs.values()), sum(weights)
        self.ceiling = max(total / weight, dearest[0] / weights[0])
        """The level that the highest could at best be brought down to."""
        for cost, heaviest in zip(dearest[:-1], weights, strict=False):
            if cost / heaviest <= total / weight:
                break
            total, weight = total - cost, weight - heaviest
        self.fair = total / weight
        """The level of all members but those with a slice that is too hot for any."""
        self._by_level = sorted((self.level(uid), uid) for uid in pans)
        self._by_excess = sorted((self._excess(uid), uid) for uid in pans if self._has_room(uid))

    def level(self, uid: str) -> float:
        return self._pans[uid].load / self._pans[uid].weight

    def place(self, index: int, preferred: Iterable[str], aim: float) -> str | None:
        """A member for a slice that none of them has."""
        cost = self._costs[index]
        fitting = (uid for uid in preferred if self._fits(cost, uid, aim))
        uid = next(fitting, None) or next(self._emptiest(), None)
        if uid is not None:
            self._shift(uid, cost, 1)
        return uid

    def move_if_spare(self, index: int, giver: str, taker: str, aim: float) -> None:
        cost, pan = self._costs[index], self._pans[giver]
        spare = index not in self.moves and (pan.load - cost) / pan.weight >= self.fair / aim
        if spare and self._fits(cost, taker, aim):
            self._move(index, giver, taker)

    def obey_room(self) -> None:
        """A member that holds too many slices gives up its cheapest."""
        for uid, pan in self._pans.items():
            while pan.count > pan.room and self._spare(uid) and (taker := next(self._emptiest(), None)):
                self._move(self._spare(uid)[0][1], uid, taker)

    def relieve(self, uids: list[str], aim: float) -> None:
        """Bring these down to `aim` times the ceiling, and also any that a move lifts above that."""
        high = [(-self.level(uid), uid) for uid in uids]
        heapq.heapify(high)
        while high:
            was, giver = heapq.heappop(high)
            if -was == self.level(giver) and -was > aim * self.ceiling:
                taker = self._move_best((giver, taker) for taker in self._emptiest())
                for uid in (giver, taker) if taker else ():
                    heapq.heappush(high, (-self.level(uid), uid))

    def fill(self, uids: list[str], aim: float) -> None:
        """Bring these up to within `aim` of the fair level."""
        low = [(self.level(uid), uid) for uid in uids]
        heapq.heapify(low)
        while low:
            _, taker = heapq.heappop(low)
            wanting = self.level(taker) < self.fair / aim and self._has_room(taker)
            if wanting and self._move_best((uid, taker) for _, uid in self._by_level[-_PARTNERS_TRIED:]):
                heapq.heappush(low, (self.level(taker), taker))

    def _move_best(self, pairs: Iterable[tuple[str, str]]) -> str | None:
        """Of the moves from giver to taker, make the one that gains most, and return its taker."""
        best = max((offer for pair in pairs for offer in self._offers(*pair)), default=None)
        if best is None:
            return None
        _, index, giver, taker = best
        if index not in self.moves and len(self.moves) >= self.budget:
            self.out_of_budget = True
            return None
        self._move(index, giver, taker)
        return taker

    def _offers(self, giver: str, taker: str) -> Iterator[tuple[float, int, str, str]]:
        """The slices that come closest to making the two level, each with its gain."""
        stiffness = 1 / self._pans[giver].weight + 1 / self._pans[taker].weight
        ideal = (self.level(giver) - self.level(taker)) / stiffness
        spare = self._spare(giver)
        middle = bisect_left(spare, (ideal, 0))
        for cost, index in spare[max(0, middle - 1) : middle + 1]:
            if cost <= _MAX_OVERSHOOT * ideal:
                yield cost * (2 * ideal - cost) * stiffness, index, giver, taker

    def _move(self, index: int, giver: str, taker: str) -> None:
        item, given, taken = (self._costs[index], index), self._spare(giver), self._spare(taker)
        del given[bisect_left(given, item)]
        insort(taken, item)
        self._shift(giver, -item[0], -1)
        self._shift(taker, item[0], 1)
        self.moves[index] = taker
        if self._origins.setdefault(index, giver) == taker:
            del self.moves[index]

    def _shift(self, uid: str, cost: float, count: int) -> None:
        del self._by_level[bisect_left(self._by_level, (self.level(uid), uid))]
        if self._has_room(uid):
            del self._by_excess[bisect_left(self._by_excess, (self._excess(uid), uid))]
        self._pans[uid].load += cost
        self._pans[uid].count += count
        insort(self._by_level, (self.level(uid), uid))
        if self._has_room(uid):
            insort(self._by_excess, (self._excess(uid), uid))

    def _spare(self, uid: str) -> list[tuple[float, int]]:
        pan = self._pans[uid]
        if pan.spare is None:
            pan.spare = sorted((self._costs[i], i) for i in pan.indexes if self._is_movable(i, uid))
        return pan.spare

    def _emptiest(self) -> Iterator[str]:
        return iter([uid for _, uid in self._by_excess[:_PARTNERS_TRIED]])

    def _excess(self, uid: str) -> float:
        return self._pans[uid].load - self.fair * self._pans[uid].weight

    def _has_room(self, uid: str) -> bool:
        return self._pans[uid].count < self._pans[uid].room

    def _fits(self, cost: float, uid: str, aim: float) -> bool:
        pan = self._pans[uid]
        return self._has_room(uid) and (pan.load + cost) / pan.weight <= aim * self.fair
