"""What the modules that compute a Ring's conditions share."""

from collections.abc import Collection, Iterable
from itertools import islice

from vnodeslice._api.kinds import Ring, slice_name

ConditionState = tuple[bool, str, str]
"""The status, reason and message of a condition."""

_MAX_NAMES = 5


def first_few(names: Iterable[str], total: int, limit: int = _MAX_NAMES) -> str:
    """List the first names, and say how many more of `total` there are. This bounds a message's length."""
    shown = list(islice(names, limit))
    return ", ".join(shown) + (f" and {total - len(shown)} more" if total > len(shown) else "")


def slice_names(ring: Ring, indexes: Collection[int]) -> str:
    return first_few((slice_name(ring.metadata.name, index) for index in sorted(indexes)), len(indexes))
