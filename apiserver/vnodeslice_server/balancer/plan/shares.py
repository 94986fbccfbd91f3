"""Computes how many slices each member should own."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Demand(NamedTuple):
    """One member's positive weight, its current number of slices, and the bounds on its share."""

    weight: int
    current: int
    minimum: int
    maximum: int


def shares(total: int, demands: Sequence[Demand]) -> list[int]:
    """Divide `total` by weight within each demand's bounds, and round so that the fewest slices move.

    The shares add up to `total`, unless the maximums add up to less.
    """
    # A large ring has few different demands, so each distinct one is computed only once.
    free, floors = Counter(demands), dict[Demand, int]()
    weights = 0
    while free:
        weights = sum(demand.weight * count for demand, count in free.items())
        # These amounts are in units of 1/weights of a slice, so that the arithmetic is exact.
        over = {d: gap * n for d, n in free.items() if (gap := total * d.weight - d.maximum * weights) > 0}
        under = {d: gap * n for d, n in free.items() if (gap := d.minimum * weights - total * d.weight) > 0}
        if not over and not under:
            break
        # Only the group that exceeds its bounds by more is certain to end at them, so clamp that group.
        capped = sum(over.values()) >= sum(under.values())
        for demand in over if capped else under:
            floors[demand] = demand.maximum if capped else demand.minimum
            total -= floors[demand] * free.pop(demand)
    # Round every share down. The leftover slices go first to members that already own an extra slice,
    # and then to those with the largest remainders.
    leftover, ranks = total, {}
    for demand, count in free.items():
        floors[demand], remainder = divmod(total * demand.weight, weights)
        leftover -= floors[demand] * count
        if remainder:
            ranks[demand] = weights * (demand.current <= floors[demand]) - remainder
    result, rank_of = list(map(floors.__getitem__, demands)), list(map(ranks.get, demands))
    candidates = [i for i, rank in enumerate(rank_of) if rank is not None]
    for i in sorted(candidates, key=lambda i: rank_of[i] or 0)[:leftover]:
        result[i] += 1
    return result
