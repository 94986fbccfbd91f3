"""What bounds a cache's memory, and gives it back."""

import platform
import subprocess
import sys

import msgspec
import pytest

from tests.support.slices import A, B, run_list
from vnodeslice._informer import cache as cache_module
from vnodeslice._informer.cache import Entry
from vnodeslice._informer.compaction import CompactionSchedule, compact
from vnodeslice._informer.store import InformerStore

MB = 1 << 20


def sized(key, version, span=A, size=100):
    return Entry(key, "u", version, span.start, "", msgspec.json.encode(f"{key}@{version}".ljust(size - 2)))


def warm(*items):
    store = InformerStore()
    store.keep(A, 0)
    store.keep(B, 0)
    run_list(store, 1, 10, *items)
    return store


def come_and_go(store, keys, span=A):
    for key in keys:
        for deleted in (False, True):
            store.apply(sized(key, store.position + 1, span), deleted=deleted)


def deletions_on_opening(store, span=A):
    changes = []
    store.cache.subscribe(changes.append)
    store.open(span)
    return [change.old.key for change in changes if change.new is None]


@pytest.mark.parametrize(("limit", "value"), [("MAX_TOMBSTONES", 3), ("MAX_TOMBSTONE_BYTES", 300)])
def test_a_closed_range_keeps_the_deletions_of_its_own_objects_and_the_latest_others(
    monkeypatch, limit, value
):
    monkeypatch.setattr(cache_module, limit, value)
    store = warm(sized("old", 1), sized("recreated", 2))
    store.apply(sized("old", 11), deleted=True)
    store.apply(sized("recreated", 12), deleted=True)
    come_and_go(store, ["recreated", "back"])
    store.apply(sized("back", store.position + 1), deleted=False)
    store.apply(sized("unknown", store.position + 1), deleted=True)
    come_and_go(store, "abcde")
    assert deletions_on_opening(store) == ["e", "d", "c", "recreated", "old"]
    assert (store.cache.dropped_tombstones, list(store.cache.entries)) == (3, ["back"])


@pytest.mark.parametrize("end", ["open", "drop"])
def test_tombstones_that_have_been_delivered_or_dropped_leave_room_for_others(monkeypatch, end):
    monkeypatch.setattr(cache_module, "MAX_TOMBSTONE_BYTES", 300)
    store = warm()
    come_and_go(store, "abc")
    getattr(store, end)(A)
    come_and_go(store, "xyz", B)
    assert (deletions_on_opening(store, B), store.cache.dropped_tombstones) == (["z", "y", "x"], 0)


def test_the_size_follows_every_kind_of_change():
    store = warm(sized("a", 1), sized("b", 2), sized("c", 3), sized("d", 4, B))
    store.apply(sized("a", 11, size=250), deleted=False)
    store.apply(sized("b", 12, size=999), deleted=True)
    store.apply(sized("c", 13, B), deleted=False)
    assert store.cache.size == 450
    store.drop(B)
    assert store.cache.size == 250


def due_times(sizes):
    schedule = CompactionSchedule()
    return [now for now, size in enumerate(sizes) if schedule.is_due(size * MB, now)]


def test_one_compaction_follows_a_burst_and_an_endless_decline_does_not_put_it_off():
    assert due_times([100, 75, 50, 25] + [25] * 30) == [5]
    assert due_times([100, *range(70, 50, -1)]) == [16]


@pytest.mark.parametrize("sizes", [[100] + [90] * 30, [3] + [0] * 30, [100, 50] + [100] * 30])
def test_a_small_or_passing_decline_is_not_worth_a_compaction(sizes):
    assert due_times(sizes) == []


def test_objects_can_be_read_and_changed_at_every_step_of_a_compaction():
    store = warm(*(sized(f"k{number}", 1, size=2000) for number in range(3000)))
    expected = dict.fromkeys(store.cache.entries, 1)
    for step, _ in enumerate(compact([store.cache])):
        expected[f"k{step}"] = store.position + 1
        store.apply(sized(f"k{step}", store.position + 1, size=2000), deleted=False)
        store.apply(sized(expected.popitem()[0], store.position + 1), deleted=True)
        read = {key: msgspec.json.decode(each.json).strip() for key, each in store.cache.entries.items()}
        assert read == {key: f"{key}@{version}" for key, version in expected.items()}
    assert step > 5
    assert {type(each.json) for each in store.cache.entries.values()} == {bytes}
    assert store.cache.size == 2000 * len(expected)


SHRINK = """
import os, random
from vnodeslice._api.ranges import Range
from vnodeslice._informer.cache import Cache, Entry, Segment
from vnodeslice._informer.compaction import Compactor

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

cache, segments = Cache(), [Segment(Range(point, point + 1), open=True) for point in range(4)]
compactor, empty = Compactor(lambda: [cache]), resident()
for segment in segments:
    cache.segments.add(segment.range, segment)
for number, point in enumerate(random.Random(1).choices(range(4), k=20_000)):
    cache.put(segments[point], Entry(str(number), "", 1, point, "", os.urandom(3000)))
compactor.advance(0)
for segment in segments[1:]:
    cache.drop(segment)
compactor.advance(1)
before = resident()
while compactor.advance(5):
    pass
print((before - empty) / cache.size, (resident() - empty) / cache.size)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the figures are those of glibc's allocator")
def test_the_process_shrinks_with_its_cache():
    answer = subprocess.run([sys.executable, "-c", SHRINK], capture_output=True, check=True)
    before, after = map(float, answer.stdout.split())
    assert before > 3.5
    assert after < 1.6
