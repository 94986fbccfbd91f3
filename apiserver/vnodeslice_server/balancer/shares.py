"""How many slices each member should have."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Claim(NamedTuple):
    weight: int
    """Positive."""
    held: int
    least: int
    most: int


def shares(total: int, claims: Sequence[Claim]) -> list[int]:
    """Weighted shares of `total` within each claim's bounds, rounded so that the fewest slices move.

    They add up to `total`, unless the upper bounds leave no room for it.
    """
    # A large ring has few different claims, so each is worked out once.
    free, floors = Counter(claims), dict[Claim, int]()
    weights = 0
    while free:
        weights = sum(claim.weight * count for claim, count in free.items())
        # In units of 1/weights of a slice, so that all of this is exact.
        over = {c: excess * n for c, n in free.items() if (excess := total * c.weight - c.most * weights) > 0}
        under = {c: lack * n for c, n in free.items() if (lack := c.least * weights - total * c.weight) > 0}
        if not over and not under:
            break
        # Only the side that is further out is sure to end at its bounds.
        capped = sum(over.values()) >= sum(under.values())
        for claim in over if capped else under:
            floors[claim] = claim.most if capped else claim.least
            total -= floors[claim] * free.pop(claim)
    # Round down, then up for those who already hold the extra slice, then for the largest remainders.
    spare, turns = total, {}
    for claim, count in free.items():
        floors[claim], remainder = divmod(total * claim.weight, weights)
        spare -= floors[claim] * count
        if remainder:
            turns[claim] = weights * (claim.held <= floors[claim]) - remainder
    result, turn_of = list(map(floors.__getitem__, claims)), list(map(turns.get, claims))
    candidates = [i for i, turn in enumerate(turn_of) if turn is not None]
    for i in sorted(candidates, key=lambda i: turn_of[i] or 0)[:spare]:
        result[i] += 1
    return result
