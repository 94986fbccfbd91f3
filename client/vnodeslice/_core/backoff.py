"""Delays between attempts."""

from random import Random


def backoff(failures: int, rng: Random, *, first: float, most: float) -> float:
    """The wait after that many failures in a row: doubling, capped, and jittered down by up to half."""
    return min(most, first * 2.0 ** min(failures - 1, 40)) * rng.uniform(0.5, 1.0)
