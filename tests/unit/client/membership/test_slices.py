"""Which slices a member caches, opens, closes and reports."""

import pytest

from tests.support.slices import A, entry, joined, lease, released, ring, run_list, vslice
from vnodeslice._api.kinds import Report
from vnodeslice._informer.store import InformerStore


def test_a_replayed_event_of_an_older_epoch_is_ignored():
    member = joined(owning=[0])
    member.observe(vslice(0, "Draining", epoch=3), 1)
    member.forget(vslice(0, epoch=3), 1)
    member.advance(1)
    assert not member.gate.refusal(A.start, 1)


def test_a_slice_first_seen_draining_is_released_unopened():
    member = joined()
    member.observe(vslice(0, "Draining"), 1)
    assert released(member) == [("s0", 5)]
    member.observe(vslice(0, "Active"), 2)
    member.advance(2)
    assert member.gate.refusal(A.start, 2)


def test_a_leaving_member_keeps_working_for_a_limited_time_while_its_targets_warm():
    member = joined(owning=[0])
    member.leave(0)
    member.observe(vslice(0, "Warming", target="other"), 0)
    member.observe(vslice(1), 1)
    member.advance(9.9)
    assert released(member) == [("s1", 5)]
    hold = member.gate.hold(A.start, 9.9)
    member.advance(10)
    assert "leaving" in member.gate.refusal(A.start, 10)
    assert not hold.revoked_because
    member.advance(20)
    assert hold.revoked_because
    assert not member.stopped
    assert member.gate.exit_at == 25


def with_store(**spec):
    store = InformerStore()
    return joined(stores=[store], **spec), store


def test_a_target_is_ready_once_warm_and_opens_only_after_the_barrier():
    member, store = with_store()
    member.observe(vslice(0, "Warming", owner="other", target="me"), 0)
    assert member.reports().ready == ()
    run_list(store, 1, 10, entry("x", 8))
    member.advance(1)
    assert member.reports().ready == (Report(slice="s0", epoch=5),)
    member.observe(vslice(0, "Draining", owner="other", target="me"), 2)
    assert member.reports().ready == ()
    member.observe(vslice(0, epoch=7), 3)
    store.finish_probe(store.begin_probe(), 12, 2)
    member.advance(3)
    assert "barrier" in member.gate.refusal(A.start, 3)
    store.apply(entry("x", 12), deleted=False)
    member.advance(3)
    assert member.gate.hold(A.start, 3).ownership.paused_since == 2


def test_objects_stay_cached_until_the_last_handler_has_ended():
    member, store = with_store(owning=[0])
    run_list(store, 1, 10, entry("x", 8))
    member.advance(1)
    hold = member.gate.hold(A.start, 1)
    member.observe(vslice(0, "Draining"), 2)
    member.advance(2)
    assert store.cache.get("x")
    member.gate.end(hold, 0)
    member.advance(3)
    assert not store.cache.entries


def test_a_slice_that_cannot_be_opened_within_the_warm_timeout_is_released():
    member, _ = with_store(warm_timeout_seconds=7)
    member.observe(vslice(0), 1)
    member.advance(7.9)
    assert (released(member), member.wake_at(7.9)) == ([], 8)
    member.advance(8)
    assert released(member) == [("s0", 5)]


@pytest.mark.parametrize("ring_uid", ["ring", "recreated"])
def test_a_lost_registration_stops_work_and_keeps_its_caches_for_the_same_ring(ring_uid):
    member, store = with_store(owning=[0])
    run_list(store, 1, 10, entry("x", 8))
    member.advance(1)
    hold = member.gate.hold(A.start, 1)
    member.lose(2)
    assert hold.revoked_because
    with pytest.raises(RuntimeError):
        member.register("new uid", lease(), 2)
    member.gate.end(hold, 0)
    member.advance(2)
    member.set_ring(ring(ring_uid))
    member.register("new uid", lease(), 3)
    assert list(store.cache.entries) == (["x"] if ring_uid == "ring" else [])
    assert store.cache.get("x") is None
    member.observe(vslice(0, epoch=2, owner="new uid"), 4)  # Epochs restart if etcd is wiped.
    member.advance(4)
    assert "barrier" in member.gate.refusal(A.start, 4)


def test_a_slice_that_is_taken_before_the_member_hears_of_its_expiry_stays_cached_for_the_warm_timeout():
    member, store = with_store(owning=[0], warm_timeout_seconds=7)
    run_list(store, 1, 10, entry("x", 8))
    member.forget(vslice(0), 2)
    member.advance(8.9)
    assert (list(store.cache.entries), member.gate.owned) == (["x"], {})
    member.advance(9)
    assert not store.cache.entries


def test_retained_caches_are_dropped_after_the_warm_timeout():
    member, store = with_store(owning=[0], warm_timeout_seconds=7)
    run_list(store, 1, 10, entry("x", 8))
    member.lose(2)
    member.advance(2)
    member.register("new uid", lease(), 3)
    member.advance(10)
    assert not store.cache.entries


def test_one_audit_serves_a_batch_and_begins_with_its_last_grant():
    member, store = with_store()
    for index in (0, 1):
        member.observe(vslice(index, "Warming", owner="other", target="me"), 0)
    run_list(store, 1, 10)
    store.proofs_need_lists = True
    member.advance(1)
    member.observe(vslice(0, epoch=7), 2)
    member.advance(2.1)
    assert store.begin_list(2.1) is None
    member.observe(vslice(1, epoch=7), 2.2)
    member.advance(2.2)
    assert len(store.begin_list(2.2).grants) == 2
