"""Finds a few moves that even out the levels of weighted members, given the cost of each slice.

A member's level is its load divided by its weight. Each move lowers the sum of load² / weight over all
members, so a sequence of moves can never form a cycle.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

TOLERANCE = 1.02
"""Moves stop when the levels are within this factor of the ideal, so that noise does not restart them."""
_MAX_OVERSHOOT = 1.6
"""A slice is not moved if it costs more than this multiple of the cost that would level two members.

At twice that cost the move would only swap their levels, and noise would then move the slice back.
"""
_MEMBERS_TRIED = 8


@dataclass
class Bin:
    """One member and the slices that are assigned to it."""

    weight: int
    indexes: list[int]
    capacity: int
    """The most slices that the member may own."""
    load: float = field(init=False)
    count: int = field(init=False)
    movable: list[tuple[float, int]] | None = field(init=False, default=None)
    """The cost and index of each slice that the member could give up, sorted. It is computed on first use."""


class LoadSolver:
    def __init__(
        self, costs: dict[int, float], bins: dict[str, Bin], is_movable: Callable[[int, str], bool]
    ) -> None:
        self.moves: dict[int, str] = {}
        self.budget: float = math.inf
        self.out_of_budget = False
        self._costs, self._bins, self._is_movable = costs, bins, is_movable
        self._origins: dict[int, str] = {}
        for member in bins.values():
            member.load, member.count = sum(map(costs.__getitem__, member.indexes)), len(member.indexes)
        weights = sorted((member.weight for member in bins.values()), reverse=True) or [1]
        costliest = heapq.nlargest(len(weights), costs.values())
        total, weight = sum(costs.values()), sum(weights)
        self.best_peak = max(total / weight, costliest[0] / weights[0])
        """A lower bound for the highest member's level, however the slices are assigned."""
        for cost, heaviest in zip(costliest[:-1], weights, strict=False):
            if cost / heaviest <= total / weight:
                break
            total, weight = total - cost, weight - heaviest
        self.fair_level = total / weight
        """The mean level, leaving out the members that must each own a slice which exceeds any share."""
        self._by_level = sorted((self.level(uid), uid) for uid in bins)
        self._by_excess = sorted((self._excess(uid), uid) for uid in bins if self._has_room(uid))

    def level(self, uid: str) -> float:
        return self._bins[uid].load / self._bins[uid].weight

    def forget_movable(self) -> None:
        """Start again with `is_movable` and without a budget. No move may have been made yet."""
        self.budget = math.inf
        for member in self._bins.values():
            member.movable = None

    def place(self, index: int, preferred: Iterable[str]) -> str | None:
        """Choose a member for an unassigned slice. Return its uid, or None if no member has room."""
        cost = self._costs[index]
        fitting = (uid for uid in preferred if self._fits(cost, uid))
        uid = next(fitting, None) or next(self._least_loaded(), None)
        if uid is not None:
            self._add_load(uid, cost, 1)
        return uid

    def move_if_spare(self, index: int, source: str, destination: str) -> None:
        """Move the slice if that leaves neither member further from the fair level than the tolerance."""
        cost, member = self._costs[index], self._bins[source]
        keeps_enough = (member.load - cost) / member.weight >= self.fair_level / TOLERANCE
        if index not in self.moves and keeps_enough and self._fits(cost, destination):
            self._move(index, source, destination)

    def enforce_capacity(self) -> None:
        """Move the cheapest slices away from each member that owns more than its capacity."""
        for uid, member in self._bins.items():
            while (
                member.count > member.capacity
                and self._movable(uid)
                and (destination := next(self._least_loaded(), None))
            ):
                self._move(self._movable(uid)[0][1], uid, destination)

    def unload(self, uids: list[str]) -> None:
        """Lower these members to TOLERANCE times `best_peak`, and any that a move raises above it."""
        high = [(-self.level(uid), uid) for uid in uids]
        heapq.heapify(high)
        while high:
            negated_level, source = heapq.heappop(high)
            if -negated_level == self.level(source) and -negated_level > TOLERANCE * self.best_peak:
                destination = self._move_best((source, destination) for destination in self._least_loaded())
                for uid in (source, destination) if destination else ():
                    heapq.heappush(high, (-self.level(uid), uid))

    def fill(self, uids: list[str]) -> None:
        """Move slices to these members until they are within TOLERANCE of the fair level."""
        low = [(self.level(uid), uid) for uid in uids]
        heapq.heapify(low)
        while low:
            _, destination = heapq.heappop(low)
            underloaded = self.level(destination) < self.fair_level / TOLERANCE
            pairs = ((uid, destination) for _, uid in self._by_level[-_MEMBERS_TRIED:])
            if underloaded and self._has_room(destination) and self._move_best(pairs):
                heapq.heappush(low, (self.level(destination), destination))

    def _move_best(self, pairs: Iterable[tuple[str, str]]) -> str | None:
        """Make the move with the largest gain among these pairs of members, and return its destination."""
        best = max((move for pair in pairs for move in self._candidate_moves(*pair)), default=None)
        if best is None:
            return None
        _, index, source, destination = best
        if index not in self.moves and len(self.moves) >= self.budget:
            self.out_of_budget = True
            return None
        self._move(index, source, destination)
        return destination

    def _candidate_moves(self, source: str, destination: str) -> Iterator[tuple[float, int, str, str]]:
        """Yield the moves that come closest to making the two members' levels equal, with their gains."""
        gap_per_cost = 1 / self._bins[source].weight + 1 / self._bins[destination].weight
        ideal = (self.level(source) - self.level(destination)) / gap_per_cost
        movable = self._movable(source)
        middle = bisect_left(movable, (ideal, 0))
        for cost, index in movable[max(0, middle - 1) : middle + 1]:
            if cost <= _MAX_OVERSHOOT * ideal:
                yield cost * (2 * ideal - cost) * gap_per_cost, index, source, destination

    def _move(self, index: int, source: str, destination: str) -> None:
        item = self._costs[index], index
        from_list, to_list = self._movable(source), self._movable(destination)
        del from_list[bisect_left(from_list, item)]
        insort(to_list, item)
        self._add_load(source, -item[0], -1)
        self._add_load(destination, item[0], 1)
        self.moves[index] = destination
        if self._origins.setdefault(index, source) == destination:
            del self.moves[index]

    def _add_load(self, uid: str, cost: float, count: int) -> None:
        del self._by_level[bisect_left(self._by_level, (self.level(uid), uid))]
        if self._has_room(uid):
            del self._by_excess[bisect_left(self._by_excess, (self._excess(uid), uid))]
        self._bins[uid].load += cost
        self._bins[uid].count += count
        insort(self._by_level, (self.level(uid), uid))
        if self._has_room(uid):
            insort(self._by_excess, (self._excess(uid), uid))

    def _movable(self, uid: str) -> list[tuple[float, int]]:
        member = self._bins[uid]
        if member.movable is None:
            member.movable = sorted((self._costs[i], i) for i in member.indexes if self._is_movable(i, uid))
        return member.movable

    def _least_loaded(self) -> Iterator[str]:
        return iter([uid for _, uid in self._by_excess[:_MEMBERS_TRIED]])

    def _excess(self, uid: str) -> float:
        return self._bins[uid].load - self.fair_level * self._bins[uid].weight

    def _has_room(self, uid: str) -> bool:
        return self._bins[uid].count < self._bins[uid].capacity

    def _fits(self, cost: float, uid: str) -> bool:
        member = self._bins[uid]
        return self._has_room(uid) and (member.load + cost) / member.weight <= TOLERANCE * self.fair_level
