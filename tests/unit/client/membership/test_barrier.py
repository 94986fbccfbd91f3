"""What slices wait for at the barrier, and for how long."""

from tests.support.slices import A, B, entry, joined, released, run_list, vslice
from vnodeslice._informer.store import InformerStore


def with_late_store():
    member, store = joined(owning=[0]), InformerStore()
    member.add_store(store, 0, late=True)
    return member, store


def test_a_late_store_holds_up_no_work_and_is_unfilled_until_it_has_listed():
    member, store = with_late_store()
    member.observe(vslice(1), 0)
    member.advance(0)
    assert (member.gate.open_count, store.is_filled(A.start), store.is_filled(B.start)) == (2, False, False)
    run_list(store, 1, 10, entry("x", 8))
    member.advance(1)
    assert (store.is_filled(), store.cache.get("x").version) == (True, 8)


def test_an_arriving_slice_waits_only_briefly_for_a_late_store():
    member, store = with_late_store()
    run_list(store, 1, 10)
    member.observe(vslice(1), 10)
    member.advance(14.9)
    assert "barrier" in member.gate.refusal(B.start, 14.9)
    member.advance(15)
    assert (member.gate.open_count, store.is_filled(A.start), store.is_filled(B.start)) == (2, True, False)


def test_a_late_store_still_fills_for_work_in_a_closed_slice():
    member, store = with_late_store()
    member.gate.hold(A.start, 0)
    member.observe(vslice(0, "Draining"), 0)
    assert not store.is_filled(A.start)
    run_list(store, 1, 10, entry("x", 8))
    member.advance(1)
    assert store.cache.get("x")


def test_removing_a_store_lets_the_slices_that_waited_for_it_open():
    store = InformerStore()
    member = joined(owning=[0], stores=[store])
    member.barrier.remove_store(store)
    member.advance(1)
    assert member.gate.open_count == 1


def test_the_warm_timeout_counts_from_the_last_progress_that_was_not_a_repeat():
    store = InformerStore()
    member = joined(owning=[0], stores=[store], warm_timeout_seconds=7)
    listing = store.begin_list(1)
    for now in range(5, 100, 5):
        store.listed(listing, entry(f"key-{now}", 1, B))
        member.advance(now)
    store.abandon_list(listing)
    store.listed(store.begin_list(100), entry("key-5", 1, B))
    member.advance(101.9)
    assert released(member) == []
    member.advance(102)
    assert released(member) == [("s0", 5)]


def test_a_target_says_that_its_list_is_slow_only_while_it_makes_progress():
    store = InformerStore()
    member = joined(stores=[store], warm_timeout_seconds=120)
    member.observe(vslice(0, "Warming", owner="other", target="me"), 0)
    store.listed(store.begin_list(1), entry("x", 1))
    member.advance(20)
    assert [member.is_warming_slowly(now) for now in (29, 30, 80, 81)] == [False, True, True, False]
