"""Delays between attempts."""

from random import Random

from vnodeslice._kube.errors import ApiError


def backoff(failures: int, rng: Random, *, first: float, most: float) -> float:
    """Return the delay after so many failures in a row. It doubles up to `most`, and has jitter."""
    return min(most, first * 2.0 ** min(failures - 1, 40)) * rng.uniform(0.5, 1.0)


def retry_after(error: object, *, most: float) -> float:
    """Return the delay that the server asked for with this error, up to `most`."""
    return min(error.retry_after or 0.0, most) if isinstance(error, ApiError) else 0.0
