"""How many slices each member should have."""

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
    result = [0] * len(claims)
    free = list(range(len(claims)))
    while free:
        weights = sum(claims[i].weight for i in free)
        # In units of 1/weights of a slice, so that all of this is exact.
        over = {
            i: excess for i in free if (excess := total * claims[i].weight - claims[i].most * weights) > 0
        }
        under = {i: lack for i in free if (lack := claims[i].least * weights - total * claims[i].weight) > 0}
        if not over and not under:
            _round(total, weights, claims, free, result)
            break
        # Only the side that is further out is sure to end at its bounds.
        capped = sum(over.values()) >= sum(under.values())
        fixed = over if capped else under
        for i in fixed:
            result[i] = claims[i].most if capped else claims[i].least
            total -= result[i]
        free = [i for i in free if i not in fixed]
    return result


def _round(total: int, weights: int, claims: Sequence[Claim], free: list[int], result: list[int]) -> None:
    """Round down, then up for those who already hold the extra slice, then for the largest remainders."""
    candidates = []
    spare = total
    for i in free:
        result[i], remainder = divmod(total * claims[i].weight, weights)
        spare -= result[i]
        if remainder:
            candidates.append((claims[i].held <= result[i], -remainder, i))
    for _, _, i in sorted(candidates)[:spare]:
        result[i] += 1
