"""Schedules Python's full garbage collections, so that they rarely pause a large replica.

A full collection visits every object of every connection, and no heartbeat is served meanwhile. So Python
collects only its young generations automatically. Serving creates no reference cycles, as a test checks, but
failures may. To free those, a full collection runs when memory has grown by half without a matching growth
of the load. benchmarks/transport.py compares this with Python's own schedule.
"""

import asyncio
import gc
import itertools
import logging
import resource
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

_YOUNG_ONLY_THRESHOLDS = (5_000, 4, 2**31 - 1)
"""The first is above Python's default, so that most requests have ended before a collection visits them."""
_CHECK_SECONDS = 1.0
_SMALL_LOAD = 10_000
"""This is about 500 connections. Up to this load a full collection is short, so it runs periodically."""
_CHECKS_PER_PERIODIC_COLLECTION = 10
_LOAD_GROWTH = 1.1
_MEMORY_GROWTH = 1.5
_MEMORY_GROWTH_AFTER_COLLECTION = 1.05


class LeakDetector:
    """Detects growth of memory that the load does not explain. It does no I/O.

    It uses peak resident memory, because a count of objects would miss a few cycles that hold large bodies.
    """

    def __init__(self) -> None:
        self._load, self._limit = 0, 0.0

    def needs_collection(self, load: int, peak: int) -> bool:
        if not self._limit or load > _LOAD_GROWTH * self._load:
            self._load, self._limit = load, _MEMORY_GROWTH * peak
        if peak <= self._limit:
            return False
        # The peak never falls. New garbage reuses the freed memory, and raises the peak once that is full.
        self._limit = _MEMORY_GROWTH_AFTER_COLLECTION * peak
        return True


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


async def collect(load: Callable[[], int], peak: Callable[[], int] = _peak_memory) -> None:
    """Run until cancelled. `load` returns how much the process holds, in units of one cached object."""
    detector, thresholds = LeakDetector(), gc.get_threshold()
    gc.set_threshold(*_YOUNG_ONLY_THRESHOLDS)
    try:
        for check in itertools.count(1):
            if detector.needs_collection(load(), peak()):
                began, freed = time.monotonic(), gc.collect()
                seconds = time.monotonic() - began
                log.info("a full garbage collection freed %d objects in %.2f s", freed, seconds)
            elif check % _CHECKS_PER_PERIODIC_COLLECTION == 0 and load() <= _SMALL_LOAD:
                gc.collect()
            await asyncio.sleep(_CHECK_SECONDS)
    finally:
        gc.set_threshold(*thresholds)
