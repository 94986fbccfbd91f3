"""Collects cyclic garbage without long pauses.

A full collection walks every object of every connection, and no heartbeat is served meanwhile. So a large
replica routinely collects only young objects. Serving leaves no cycles, as a test checks, but failures may.
Against those, old objects are walked once memory has grown by half although it holds no more than before.
"""

import asyncio
import gc
import itertools
import logging
import resource
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

_YOUNG_SECONDS = 0.1
_YOUNG_PER_CHECK = 10
_SMALL_LOAD = 10_000  # 500 connections, say: walking them is a short pause
_CHECKS_PER_ROUTINE = 10
_MORE_LOAD = 1.1
_MORE_MEMORY = 1.5
_MORE_MEMORY_AGAIN = 1.05


class Growth:
    """Tells growth that the load explains from growth that it does not. Pure.

    It goes by the peak of resident memory: a count of objects would miss a few cycles that hold large bodies.
    """

    def __init__(self) -> None:
        self._load, self._limit = 0, 0.0

    def wants_collection(self, load: int, peak: int) -> bool:
        if not self._limit or load > _MORE_LOAD * self._load:
            self._load, self._limit = load, _MORE_MEMORY * peak
        if peak <= self._limit:
            return False
        # A peak never falls. New garbage takes the room of the old, so it passes the peak when that is full.
        self._limit = _MORE_MEMORY_AGAIN * peak
        return True


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


async def collect(load: Callable[[], int], peak: Callable[[], int] = _peak) -> None:
    """`load` is what the server has to hold, in cached objects or their equivalent."""
    growth = Growth()
    gc.disable()
    try:
        for check in itertools.count(1):
            if growth.wants_collection(load(), peak()):
                began, found = time.monotonic(), gc.collect()
                log.info("a full collection freed %d objects in %.2f s", found, time.monotonic() - began)
            elif check % _CHECKS_PER_ROUTINE == 0 and load() <= _SMALL_LOAD:
                gc.collect()
            for _ in range(_YOUNG_PER_CHECK):
                await asyncio.sleep(_YOUNG_SECONDS)
                gc.collect(1)
    finally:
        gc.enable()
