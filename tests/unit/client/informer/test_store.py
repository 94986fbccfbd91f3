"""Safety rule 6: how an informer's store merges lists with its watch, and proves a slice fresh."""

from random import Random

import pytest

from tests.support.slices import RANGES, A, B, C, entry, run_list
from vnodeslice._informer.codec import parse_version
from vnodeslice._informer.listing import Purpose
from vnodeslice._informer.store import InformerStore


def warm(*items, version=10):
    store = InformerStore()
    store.keep(A, 0)
    run_list(store, 1, version, *items)
    return store


def versions(store):
    return {key: item.version for key, item in store.cache.entries.items()}


def record_changes(store):
    changes = []
    store.cache.subscribe(lambda c: changes.append(("put", c.new.key) if c.new else ("deleted", c.old.key)))
    return changes


def test_one_list_serves_a_burst_of_slices_and_caches_no_other_objects():
    store = InformerStore()
    for now, span in ((0, A), (0.1, B)):
        store.keep(span, now)
        assert store.begin_list(now + 0.1) is None
    listing = store.begin_list(0.3)
    store.keep(C, 0.8)
    assert store.begin_list(9) is None
    for item in (entry("a", 1), entry("b", 2, B), entry("c", 3, C)):
        store.listed(listing, item)
    assert (list(listing.items), versions(store)) == (["a", "b"], {})
    store.finish_list(listing, 10)
    assert [store.is_warm(span) for span in (A, B, C)] == [True, True, False]


def test_only_a_list_begun_after_the_grant_proves_freshness():
    store = InformerStore()
    store.keep(A, 0)
    store.keep(B, 0)
    store.require_fresh(A, 0)
    listing = store.begin_list(1)
    store.require_fresh(B, 1)
    store.finish_list(listing, 10)
    assert (store.is_fresh(A), store.is_fresh(B)) == (True, False)


def test_a_probe_proves_only_earlier_grants_and_only_once_the_watch_has_passed_it():
    store = warm()
    store.require_fresh(A, 2)
    stale = store.begin_probe()
    store.require_fresh(A, 2)
    store.finish_probe(stale, 10, 2)
    assert not store.is_fresh(A)
    store.finish_probe(store.begin_probe(), 20, 2)
    audit = store.begin_list(3)
    store.apply(entry("foreign", 19, C), deleted=False)
    assert not store.is_fresh(A)
    store.bookmark(20)
    assert store.is_fresh(A)
    assert (audit.purpose, store.begin_list(3), store.listing) == (Purpose.AUDIT, None, None)


def test_one_event_may_pass_several_probes():
    store = warm()
    store.keep(B, 2)
    run_list(store, 3, 21)
    for span, version in ((A, 22), (B, 23)):
        store.require_fresh(span, 4)
        store.finish_probe(store.begin_probe(), version, 4)
    store.drop(B)
    store.bookmark(30)
    assert store.is_fresh(A)


@pytest.mark.parametrize(
    ("listed", "watched", "agrees"),
    [
        ({"x": 8}, [], True),
        ({"x": 15}, [], False),
        ({"x": 15}, [("x", 25, False)], True),
        ({"x": 15}, [("x", 25, True)], True),
        ({"x": 15}, [("x", 12, True)], False),
        ({}, [], False),
        ({"x": 8, "y": 14}, [], False),
        ({"x": 8}, [("y", 21, False)], True),
        ({"x": 8}, [("y", 19, False)], False),
    ],
)
def test_a_metadata_list_proves_freshness_only_if_it_agrees_with_the_cache(listed, watched, agrees):
    store = warm(entry("x", 8))
    store.bookmark(11)
    store.require_fresh(A, 2)
    probe = store.begin_probe()
    assert store.begin_list(3) is None
    store.finish_probe(probe, 30, 2.99)
    assert store.begin_list(3) is None
    audit = store.begin_list(3.1)
    for key, version, deleted in watched:
        store.apply(entry(key, version), deleted=deleted)
    for key, version in listed.items():
        store.listed(audit, entry(key, version))
    store.finish_list(audit, 20)
    assert store.is_fresh(A) == agrees
    if not agrees:
        assert run_list(store, 4, 30).purpose is Purpose.FILL
        assert store.is_fresh(A)


def test_a_silent_watch_is_not_waited_for_and_gets_no_more_probes_until_it_shows_something():
    store = warm()
    store.require_fresh(A, 2)
    store.finish_probe(store.begin_probe(), 20, 2.05)
    assert run_list(store, 2.05, 20).purpose is Purpose.AUDIT
    store.require_fresh(A, 3)
    assert (store.begin_probe(), store.is_fresh(A)) == (None, False)
    assert run_list(store, 3.05, 21).purpose is Purpose.AUDIT
    store.require_fresh(A, 4)
    store.bookmark(22)
    store.finish_probe(store.begin_probe(), 22, 4)
    assert (store.is_fresh(A), store.proofs_need_lists) == (True, False)


def test_a_relist_reports_the_deletes_that_it_finds():
    store = warm(entry("gone", 1), entry("same", 2), entry("recreated", 3))
    store.require_fresh(A, 2)
    store.finish_probe(store.begin_probe(), 10, 2)
    store.open(A)
    changes = record_changes(store)
    changes.clear()
    store.gap()
    assert not store.is_warm(A)
    run_list(store, 3, 30, entry("same", 2), entry("recreated", 25, uid="new"))
    assert changes == [("deleted", "gone"), ("deleted", "recreated"), ("put", "recreated")]
    assert store.position == 30


def test_changes_and_deletes_from_before_a_slice_opens_are_reported_first():
    store = warm(entry("quiet", 1), entry("busy", 2), entry("gone", 3))
    changes = record_changes(store)
    store.apply(entry("busy", 11), deleted=False)
    store.apply(entry("gone", 12), deleted=True)
    store.require_fresh(A, 2)
    store.finish_probe(store.begin_probe(), 12, 2)
    assert changes == []
    store.open(A)
    assert changes == [("deleted", "gone"), ("put", "busy"), ("put", "quiet")]


def test_versions_that_are_not_decimal_are_never_compared():
    assert [parse_version(text) for text in ("12", "012", "1e3", "²", "")] == [12, "012", "1e3", "²", ""]
    store = warm(entry("x", "zz"), version="zz")
    store.apply(entry("x", "aa"), deleted=False)
    assert versions(store) == {"x": "aa"}
    store.require_fresh(A, 2)
    assert store.begin_probe() is None
    assert run_list(store, 3, "bb", entry("y", "bb")).purpose is Purpose.RELIST
    assert (store.is_fresh(A), versions(store)) == (True, {"y": "bb"})


@pytest.mark.parametrize("seeds", [range(start, start + 100) for start in (0, 100, 200)])
def test_a_fresh_range_is_never_behind_its_grant_whatever_the_interleaving(seeds):
    proofs = sum(interleave(Random(seed)) for seed in seeds)
    assert proofs > 500


def interleave(rng):
    """Objects change, vanish and move between ranges, while a lagging watch races lists and probes."""
    keys = "abcde"
    states = [{}, {}]  # For each version, this maps each key to its (version, range).
    events = [None, None]
    store, granted, kept, reads, proofs = InformerStore(), {}, set(), {}, set()

    def deliver():
        if store.position is not None and store.position + 1 < len(events):
            key, span, deleted = events[store.position + 1]
            store.apply(entry(key, store.position + 1, span), deleted=deleted)

    def finish_list():
        if listing := store.listing:
            for key, (version, span) in states[reads[listing]].items():
                store.listed(listing, entry(key, version, span))
                if rng.random() < 0.3:
                    deliver()
            store.finish_list(listing, reads[listing])

    for now in range(300):
        key, span, head = rng.choice(keys), rng.choice(RANGES[:3]), len(states) - 1
        match rng.choices(range(9), [8, 7, 2, 3, 0.6, 3, 3, 2, 0.2])[0]:
            case 0:
                state, deleted = dict(states[-1]), key in states[-1] and rng.random() < 0.4
                span = state.pop(key)[1] if deleted else span
                states.append(state if deleted else {**state, key: (head + 1, span)})
                events.append((key, span, deleted))
            case 1:
                deliver()
            case 2 if span not in kept:
                kept.add(span)
                store.keep(span, now)
            case 3 if span in kept:
                granted[span] = head
                store.require_fresh(span, now)
            case 4:
                kept.discard(span)
                granted.pop(span, None)
                store.drop(span)
            case 5:
                reads.update({read: head for read in (store.begin_list(now), store.begin_probe()) if read})
            case 6:
                finish_list()
            case 7 if store.probe:
                store.finish_probe(store.probe, reads[store.probe], 2)
            case 8:
                store.gap()
        for span, since in granted.items():
            if store.is_fresh(span):
                proofs.add((span, since))
                cached = {key: e.version for key, e in store.cache.segments.at(span.start).entries.items()}
                for key in keys:
                    found = (state.get(key) for state in states[since:])
                    assert cached.get(key) in {f[0] if f and f[1] == span else None for f in found}

    for now in range(300, 303):
        finish_list()
        reads[store.begin_list(now)] = len(states) - 1
    for _ in events:
        deliver()
    assert versions(store) == {key: version for key, (version, span) in states[-1].items() if span in kept}
    return len(proofs)


@pytest.mark.parametrize("read", ["a probe after an outage", "a probe for a grant", "a list"])
def test_a_consistent_read_that_is_older_than_the_cache_is_a_gap(read):
    store = warm(entry("undone", 9))
    if read == "a list":
        store.keep(B, 2)
        run_list(store, 3, 5)
    else:
        store.watch_interrupted() if read == "a probe after an outage" else store.require_fresh(A, 2)
        store.finish_probe(store.begin_probe(), 5, 2)
    assert (store.position, store.is_warm(A), store.is_fresh(A)) == (None, False, False)
    run_list(store, 4, 6)
    assert (store.position, versions(store)) == (6, {})
    store.watch_interrupted()
    store.finish_probe(store.begin_probe(), 6, 5)
    assert store.position == 6


def test_a_probe_that_the_watch_has_overtaken_is_no_gap():
    store = warm()
    store.watch_interrupted()
    probe = store.begin_probe()
    store.apply(entry("a", 20), deleted=False)
    store.finish_probe(probe, 15, 2)
    assert (store.position, store.begin_probe()) == (20, None)


@pytest.mark.parametrize(("watched", "kept"), [(12, True), (16, False)])
def test_a_running_list_outlives_an_expired_watch_unless_the_watch_was_ahead_of_it(watched, kept):
    store = warm()
    store.keep(B, 2)
    listing = store.begin_list(3)
    store.listed(listing, entry("b", 4, B))
    store.bookmark(watched)
    store.watch_expired()
    store.finish_list(listing, 15)
    assert (store.position, store.is_warm(B), store.is_warm(A)) == (15 if kept else None, kept, False)


def test_a_list_that_has_only_just_begun_starts_again_for_the_rest_of_a_burst_but_not_for_ever():
    store = warm()
    store.keep(B, 10)
    store.begin_list(10.2)
    store.keep(C, 10.6)
    assert store.listing is None
    listing = store.begin_list(11.9)
    store.keep(RANGES[3], 12.1)
    assert (store.listing, len(listing.grants)) == (listing, 2)
