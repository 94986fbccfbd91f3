import math
from random import Random

import pytest

from tests.support.slices import A, B, joined, released, vslice
from vnodeslice._membership import work_queue
from vnodeslice._membership.work_queue import WorkQueue


def queue_of(duration=100_000, **options):
    member = joined(duration, owning=[0, 1])
    queue = WorkQueue(member.gate, Random(1), **options)
    member.observers.append(queue.observe)
    return member, queue


def run_all(queue, now):
    keys = []
    while taken := queue.take(now):
        keys.append(taken[0].key)
        queue.done(taken[0], now, exists=True)
    return keys


def test_repeats_collapse_and_a_key_never_runs_twice_at_once():
    _, queue = queue_of()
    for _ in range(3):
        queue.add("a", A.start)
    work, _ = queue.take(0)
    for _ in range(3):
        queue.add("a", A.start)
    assert queue.take(0) is None
    queue.done(work, 0, exists=True, after=60)
    assert run_all(queue, 0) == ["a"]
    assert queue.find("a", A.start) is None


def test_failures_back_off_for_each_key_with_jitter_up_to_a_cap():
    _, queue = queue_of()
    queue.add("a", A.start)
    now, shares = 0, set()
    for attempt in range(20):
        delay = queue.failed(queue.take(now)[0], now, "boom")
        share = delay / min(300, 0.05 * 2**attempt)
        assert 0.5 <= share <= 1
        shares.add(share)
        assert queue.take(now + delay * 0.99) is None
        now += delay
    assert len(shares) == 20
    queue.add("b", A.start)
    assert queue.failed(queue.take(0)[0], 0, "boom") <= 0.05


def test_retry_after_is_honoured():
    _, queue = queue_of()
    queue.add("a", A.start)
    assert queue.failed(queue.take(0)[0], 0, "429", retry_after=7) == 7


@pytest.mark.parametrize(
    ("after", "exists", "least", "most"),
    [(None, True, 90, 110), (5, True, 5, 5), (500, True, 90, 110), (None, False, math.inf, math.inf)],
)
def test_a_key_runs_at_the_earlier_of_its_requeue_and_its_resync(after, exists, least, most):
    _, queue = queue_of(resync=100)
    queue.add("a", A.start)
    queue.done(queue.take(0)[0], 0, exists=exists, after=after)
    assert least <= queue.wake_at() <= most


def test_changed_keys_run_before_low_priority_keys_but_do_not_starve_them():
    _, queue = queue_of()
    queue.add("unchanged", A.start, low_priority=True)
    for index in range(20):
        queue.add(f"changed-{index}", A.start)
    assert run_all(queue, 0).index("unchanged") == 7


def test_a_closing_slice_drops_its_keys_and_timers_but_first_reconciles_its_deletes():
    member, queue = queue_of()
    for key in ("timer", "retry", "failed delete", "running"):
        queue.add(key, A.start, deleted=key == "failed delete")
    queue.done(queue.take(0)[0], 0, exists=True, after=1)
    queue.failed(queue.take(0)[0], 0, "boom")
    queue.failed(queue.take(0)[0], 0, "boom")
    running, _ = queue.take(0)
    queue.add("stays", B.start)
    queue.add("queued", A.start)
    queue.add("delete", A.start, deleted=True)
    queue.add("running", A.start, deleted=True)
    member.observe(vslice(0, "Draining"), 0)
    queue.add("late", A.start, deleted=True)
    queue.done(running, 0, exists=True, after=1)
    member.advance(0)
    assert released(member) == []
    *deletes, last = run_all(queue, 10)
    assert (sorted(deletes), last) == (["delete", "failed delete", "running"], "stays")
    member.advance(10)
    assert (released(member), queue.depth, queue.delayed) == ([("s0", 5)], 0, 0)


def test_queued_deletes_do_not_run_once_ownership_is_lost():
    member, queue = queue_of()
    queue.add("delete", A.start, deleted=True)
    member.observe(vslice(0, "Draining"), 0)
    member.forget(vslice(0, "Draining"), 0)
    assert queue.take(0) is None
    member.advance(0)
    assert "s0" not in member.gate.owned


def test_keys_stay_queued_and_do_not_run_until_an_overdue_lease_is_renewed():
    member, queue = queue_of(10)
    queue.add("interrupted", A.start)
    queue.add("waiting", A.start)
    queue.interrupted(queue.take(6)[0], 7)
    assert queue.take(8) is None
    member.gate.lease.renewed(20, 10)
    assert run_all(queue, 20) == ["waiting", "interrupted"]


def test_superseded_timers_do_not_pile_up():
    _, queue = queue_of()
    for step in range(1000):
        queue.add("a", A.start)
        queue.done(queue.take(0)[0], 0, exists=True, after=5000 - step)
    assert len(queue._timers) < 100
    assert run_all(queue, 4001) == ["a"]


OURS, THEIRS = ("uid", "7"), ("uid", "6")


def failing_once(queue, *changes_meanwhile, permanently=False):
    queue.add("a", A.start)
    item, _ = queue.take(0)
    for cause in changes_meanwhile:
        queue.add("a", A.start, cause=cause)
    item.note_write(OURS)
    queue.done(item, 0, exists=True, error="no") if permanently else queue.failed(item, 0, "no")
    return item


@pytest.mark.parametrize("permanently", [False, True])
@pytest.mark.parametrize("arrives", ["while it runs", "afterwards"])
def test_a_failed_keys_own_write_makes_it_run_only_after_its_backoff(arrives, permanently):
    _, queue = queue_of(backoff=(10, 100))
    failing_once(queue, *[OURS] * (arrives == "while it runs"), permanently=permanently)
    if arrives == "afterwards":
        queue.add("a", A.start, cause=OURS)
    assert (run_all(queue, 4.9), run_all(queue, 10)) == ([], ["a"])


@pytest.mark.parametrize("cause", [THEIRS, None])
def test_any_other_change_cuts_the_backoff_short(cause):
    _, queue = queue_of(backoff=(10, 100))
    failing_once(queue, cause, OURS)
    assert run_all(queue, 0) == ["a"]
    failing_once(queue)
    queue.add("a", A.start, cause=cause)
    assert run_all(queue, 0) == ["a"]


def test_a_key_that_succeeded_runs_again_for_its_own_write():
    _, queue = queue_of()
    queue.add("a", A.start)
    item, _ = queue.take(0)
    item.note_write(OURS)
    queue.add("a", A.start, cause=OURS)
    queue.done(item, 0, exists=True)
    assert run_all(queue, 0) == ["a"]


@pytest.mark.parametrize("paused", [True, False])
def test_only_a_paused_queue_drops_keys_and_only_the_oldest_that_came_and_went(monkeypatch, paused):
    monkeypatch.setattr(work_queue, "MAX_ABSENT_KEYS", 3)
    member, queue = queue_of(10, exists=lambda item: item.key == "new")
    queue.add("seen", A.start, existed=False)
    running, _ = queue.take(0)
    queue.add("seen", A.start, deleted=True)
    queue.done(running, 0, exists=True)
    queue.add("old", A.start, deleted=True)
    queue.add("new", A.start, existed=False)
    brief = [f"brief-{number}" for number in range(100)]
    for key in brief:
        queue.add(key, B.start, existed=False)
        queue.add(key, B.start, deleted=True)
        if paused:
            assert queue.take(20) is None
            assert queue.depth <= 9
    member.gate.lease.renewed(20, 10)
    assert run_all(queue, 21) == ["seen", "old", "new", *brief[queue.dropped_keys :]]
    assert queue.dropped_keys in (range(94, 98) if paused else [0])
    assert (queue.find(brief[0], B.start), queue.depth) == (None, 0)
