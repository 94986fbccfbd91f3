"""The ranges that an informer sends as its shardSelector."""

from random import Random

from tests.support.slices import A, B, C, D, entry, run_list
from vnodeslice._api.hashing import SPACE, slice_range
from vnodeslice._api.ranges import Range
from vnodeslice._informer.shard_selector import MAX_RANGES, cover, shard_selector
from vnodeslice._informer.store import InformerStore
from vnodeslice_server.machinery.shard_selector import parse_shards


def test_neighbours_are_merged_and_too_many_ranges_lose_their_narrowest_gaps():
    assert cover([D, A, B]) == ((A.start, B.end), D)
    assert parse_shards(shard_selector(cover([D, A, B]))).bounds == (0, B.end, D.start, SPACE)
    spans = [Range(*slice_range(index, 4096)) for index in Random(0).sample(range(4096), 500)]
    ranges = cover(spans)
    assert len(ranges) == MAX_RANGES
    assert all(any(r.start <= span.start and span.end <= r.end for r in ranges) for span in spans)
    assert sum(end - start for start, end in ranges) < 0.7 * SPACE


def test_the_watch_is_widened_at_its_last_resource_version_before_the_list_begins():
    store = InformerStore(server_filters=True)
    store.keep(A, 0)
    run_list(store, 1, 10)
    store.apply(entry("a", 12), deleted=False)
    watch = store.watch_id
    store.keep(C, 2)
    listing = store.begin_list(3)
    assert (store.watched_ranges.ranges, store.position, store.watch_id) == ((A, C), 12, watch + 1)
    store.keep(D, 4)
    store.finish_list(listing, 20)
    assert (store.position, store.is_warm(A), store.is_warm(C), store.is_warm(D)) == (12, True, True, False)


def test_the_watch_is_narrowed_once_for_a_burst_and_never_stops():
    store = InformerStore(server_filters=True)
    for span in (A, B, C):
        store.keep(span, 0)
    run_list(store, 1, 10)
    watch = store.watch_id
    for now, span in ((2, B), (2.5, C)):
        store.drop(span)
        store.begin_list(now)
    assert store.watch_id == watch
    store.begin_list(3)
    assert (store.watched_ranges.ranges, store.watch_id, store.is_warm(A)) == ((A,), watch + 1, True)
    store.drop(A)
    for now in (4, 5):
        store.begin_list(now)
    assert (store.watched_ranges.ranges, store.position) == (((0, 1),), 10)
