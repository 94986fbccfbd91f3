"""When a full garbage collection runs."""

import asyncio
import gc
import weakref

from tests.support.waiting import wait_for_async
from vnodeslice_server.transport.python_gc import LeakDetector, collect


def collections(*readings):
    detector = LeakDetector()
    return [peak for load, peak in readings if detector.needs_collection(load, peak)]


def test_memory_that_grows_with_the_load_triggers_no_collection():
    assert collections(*((load, 100 + load) for load in range(10_000))) == []


def test_unexplained_growth_triggers_a_collection_and_then_raises_the_limit_slightly():
    assert collections(*((10, peak) for peak in range(100, 170))) == [151, 159, 167]


def test_a_constant_peak_triggers_one_collection_however_the_load_varies_below_its_maximum():
    assert collections((50, 100), (50, 200), (0, 200), (50, 200), (10, 200)) == [200]


class Cycle:
    def __init__(self):
        self.itself = self


def allocate():
    """Allocate enough objects to trigger several automatic collections of each young generation."""
    return [[] for _ in range(100_000)]


async def test_young_cycles_are_freed_automatically_and_old_ones_when_memory_has_grown(monkeypatch):
    monkeypatch.setattr("vnodeslice_server.transport.python_gc._CHECK_SECONDS", 0.001)
    peak, old, thresholds = 100, Cycle(), gc.get_threshold()
    collecting = asyncio.create_task(collect(lambda: 10**6, lambda: peak))
    await asyncio.sleep(0)
    young = weakref.ref(Cycle())
    await wait_for_async(lambda: allocate() and young() is None, "a young cycle to be freed")
    old, young = weakref.ref(old), weakref.ref(Cycle())
    await wait_for_async(lambda: allocate() and young() is None, "another young cycle to be freed")
    assert old() is not None
    peak = 200
    await wait_for_async(lambda: old() is None, "the old cycle to be freed")
    collecting.cancel()
    await asyncio.wait([collecting])
    assert gc.isenabled() and gc.get_threshold() == thresholds


async def test_a_small_replica_collects_old_cycles_periodically(monkeypatch):
    monkeypatch.setattr("vnodeslice_server.transport.python_gc._CHECK_SECONDS", 0.001)
    old = Cycle()
    collecting = asyncio.create_task(collect(lambda: 1, lambda: 100))
    gc.collect()
    old = weakref.ref(old)
    await wait_for_async(lambda: old() is None, "the old cycle to be freed")
    collecting.cancel()
    await asyncio.wait([collecting])
