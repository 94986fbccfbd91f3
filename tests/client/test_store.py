"""Safety rule 6: merging lists with the watch, and the proofs of freshness."""

import json
from random import Random

import msgspec
import pytest

from tests.client.cores import RANGES, A, B, C, entry, run_list
from vnodeslice._api.hashing import hash_key
from vnodeslice._core.cache import NOWHERE, Entry
from vnodeslice._core.codec import Parent, Placement, decode_page, parse_version
from vnodeslice._core.store import Purpose, Store


def warm(*items, version=10):
    store = Store()
    store.keep(A, 0)
    run_list(store, 1, version, *items)
    return store


def versions(store):
    return {key: item.version for key, item in store.cache.entries.items()}


def told(store):
    changes = []
    store.cache.subscribe(lambda c: changes.append(("put", c.new.key) if c.new else ("deleted", c.old.key)))
    return changes


def test_one_list_serves_a_burst_and_keeps_nothing_foreign():
    store = Store()
    for now, span in ((0, A), (0.1, B)):
        store.keep(span, now)
        assert store.begin_list(now + 0.1) is None
    listing = store.begin_list(0.3)
    store.keep(C, 0.3)
    assert store.begin_list(9) is None
    for item in (entry("a", 1), entry("b", 2, B), entry("c", 3, C)):
        store.listed(listing, item)
    assert (list(listing.items), versions(store)) == (["a", "b"], {})
    store.finish_list(listing, 10)
    assert [store.is_warm(span) for span in (A, B, C)] == [True, True, False]


def test_only_a_list_begun_after_the_grant_is_a_proof():
    store = Store()
    store.keep(A, 0)
    store.keep(B, 0)
    store.demand(A, 0)
    listing = store.begin_list(1)
    store.demand(B, 1)
    store.finish_list(listing, 10)
    assert (store.is_fresh(A), store.is_fresh(B)) == (True, False)


def test_a_probe_proves_only_earlier_grants_and_only_once_the_watch_has_passed_it():
    store = warm()
    store.demand(A, 2)
    stale = store.begin_probe()
    store.demand(A, 2)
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
        store.demand(span, 4)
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
def test_the_proof_by_a_metadata_list(listed, watched, agrees):
    store = warm(entry("x", 8))
    store.demand(A, 2)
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


def test_a_relist_reports_the_deletes_that_it_finds():
    store = warm(entry("gone", 1), entry("same", 2), entry("remade", 3))
    store.demand(A, 2)
    store.finish_probe(store.begin_probe(), 10, 2)
    store.open(A)
    changes = told(store)
    changes.clear()
    store.gap()
    assert not store.is_warm(A)
    run_list(store, 3, 30, entry("same", 2), entry("remade", 25, uid="new"))
    assert changes == [("deleted", "gone"), ("deleted", "remade"), ("put", "remade")]
    assert store.position == 30


def test_what_changed_before_the_opening_is_reported_first_deletes_included():
    store = warm(entry("quiet", 1), entry("busy", 2), entry("gone", 3))
    changes = told(store)
    store.apply(entry("busy", 11), deleted=False)
    store.apply(entry("gone", 12), deleted=True)
    store.demand(A, 2)
    store.finish_probe(store.begin_probe(), 12, 2)
    assert changes == []
    store.open(A)
    assert changes == [("deleted", "gone"), ("put", "busy"), ("put", "quiet")]


def test_versions_that_are_not_decimal_are_never_compared():
    assert [parse_version(text) for text in ("12", "012", "1e3", "²", "")] == [12, "012", "1e3", "²", ""]
    store = warm(entry("x", "zz"), version="zz")
    store.apply(entry("x", "aa"), deleted=False)
    assert versions(store) == {"x": "aa"}
    store.demand(A, 2)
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
    states = [{}, {}]  # by version: key -> (version, range)
    events = [None, None]
    store, granted, kept, reads, proofs = Store(), {}, set(), {}, set()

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
                store.demand(span, now)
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


def place(placement, **metadata) -> Entry:
    body = {"metadata": {"name": "c", "namespace": "ns", "uid": "child", **metadata}, "spec": {"for": "ns/w"}}
    return placement.entry(msgspec.Raw(json.dumps(body).encode()))


@pytest.mark.parametrize(
    ("shard_by", "namespaced", "parent", "hashed"),
    [
        ("Name", True, "ns/w", "ns/w"),
        ("Name", False, "/w", "/w"),
        ("Namespace", True, "ns/w", "ns"),
        ("UID", True, "ns/w", "p"),
    ],
)
def test_a_child_lies_with_its_controller(shard_by, namespaced, parent, hashed):
    placement = Placement(shard_by, Parent("example.com", "Website", namespaced))
    owner = {"apiVersion": "example.com/v2", "kind": "Website", "name": "w", "uid": "p", "controller": True}
    child = place(placement, ownerReferences=[{**owner, "name": "other", "controller": False}, owner])
    assert (child.parent, child.point) == (parent, hash_key(shard_by, hashed))
    assert place(placement, ownerReferences=[{**owner, "apiVersion": "other.org/v2"}]).point == NOWHERE
    assert place(placement).point == NOWHERE


def test_a_key_function_may_read_any_field():
    placed = place(Placement("Name", key=lambda value: value["spec"]["for"]))
    assert (placed.key, placed.parent, placed.point) == ("ns/c", "ns/w", hash_key("Name", "ns/w"))


@pytest.mark.parametrize("depth", [900, 980, 9000])
def test_an_object_nested_too_deeply_spoils_only_itself(depth):
    nested = b'["]\\"[",' * depth + b"0" + b"]" * depth
    deep = b'{"spec":%s,"metadata":{"name":"deep"}}' % nested
    page = decode_page(b'{"items":[%s,{"metadata":{"name":"plain"}}],"metadata":{}}' % deep)
    first, second = (Placement("Name").entry(item) for item in page.items)
    assert (first.key, msgspec.json.decode(second.json)) == ("/deep", {"metadata": {"name": "plain"}})
    if bytes(first.json) != deep:
        with pytest.raises(msgspec.MsgspecError):
            msgspec.json.decode(first.json)
