"""A slice that drains only for balance: when it pauses, when it closes, and what happens to its keys."""

from random import Random

import pytest

from tests.support.slices import A, B, joined, released, vslice
from vnodeslice import NotOwned
from vnodeslice._membership.work_queue import WorkQueue

MOVING = vslice(0, "Draining", target="other", deferrable=True)


def owner():
    member = joined(100_000, owning=[0, 1], drain_timeout_seconds=3)
    queue = WorkQueue(member.gate, Random(1))
    member.observers.append(queue.observe)
    member.deletion_checks.append(queue.has_deletions)
    return member, queue


def start(queue, key, now, point=A.start, **options):
    queue.add(key, point, **options)
    return queue.take(now)


def test_an_idle_slice_is_released_at_once():
    member, _ = owner()
    member.observe(MOVING, 1)
    member.advance(1)
    assert released(member) == [("s0", 5)]


def test_long_work_is_never_cancelled_and_other_keys_do_not_wait_for_it():
    member, queue = owner()
    slow, hold = start(queue, "slow", 0)
    member.observe(MOVING, 10)
    for now in (10, 100, 10_000):
        member.advance(now)
        member.gate.check(hold, now)
        queue.done(start(queue, "quick", now)[0], now, exists=True)
    assert (hold.ownership.draining, released(member)) == (True, [])
    queue.done(slow, 10_001, exists=True, after=0)
    assert queue.take(10_001) is None
    member.advance(10_001)
    assert released(member) == [("s0", 5)]


def test_work_that_outlasts_the_pause_lets_the_waiting_keys_run_in_order():
    member, queue = owner()
    start(queue, "slow", 1)
    member.observe(MOVING, 1)
    assert (start(queue, "first", 1), start(queue, "second", 1)) == (None, None)
    assert queue.find("first", A.start).state == "waiting"
    assert start(queue, "elsewhere", 1, B.start)
    with pytest.raises(NotOwned, match="about to be handed over") as refusal:
        member.gate.hold(A.start, 1)
    assert (refusal.value.paused, member.wake_at(1)) == (True, 1.5)
    member.advance(1.5)
    assert [queue.take(1.5)[0].key for _ in range(2)] == ["first", "second"]


@pytest.mark.parametrize(("seconds", "moves"), [(3, True), (60, False)])
def test_work_that_always_overlaps_moves_only_if_a_pause_can_outlast_it(seconds, moves):
    member, queue = owner()
    running, waited = {}, 0
    for now in range(600):
        for item in [item for item, end in running.items() if end <= now]:
            del running[item]
            queue.done(item, now, exists=True)
        if now == 100:
            member.observe(MOVING, now)
        member.advance(now)
        queue.add(f"key-{now}", A.start)
        while taken := queue.take(now):
            running[taken[0]] = now + seconds
        waited += bool(queue.depth)
    assert bool(released(member)) == moves
    assert waited <= (8 if moves else 0)


def test_a_queued_deletion_runs_before_the_slice_closes_and_has_no_deadline():
    member, queue = owner()
    queue.add("other", A.start)
    queue.add("gone", A.start, deleted=True)
    member.observe(MOVING, 1)
    member.advance(1)
    item, hold = queue.take(1)
    member.advance(100)
    member.gate.check(hold, 100)
    assert (item.key, released(member)) == ("gone", [])


def test_a_write_of_unknown_outcome_keeps_the_slice_open():
    member, _ = owner()
    hold = member.gate.hold(A.start, 0)
    member.gate.end_write(member.gate.begin_write(hold, 0), 0, outcome_known=False)
    member.gate.end(hold, 0)
    member.observe(MOVING, 0)
    member.advance(1.4)
    assert member.gate.open_count == 2
    member.advance(1.5)
    assert released(member) == [("s0", 5)]


def test_a_singleton_is_told_to_stop_only_once_the_move_waits_for_nothing_else():
    member, _ = owner()
    singleton, slow = member.gate.hold(A.start, 0, daemon=True), member.gate.hold(A.start, 0)
    member.observe(MOVING, 10)
    member.advance(50)
    assert not singleton.revoked_because
    member.gate.end(slow, 60)
    assert singleton.revoked_because
    member.advance(61)
    assert (member.gate.refusal(A.start, 61), released(member)) == ("", [])


@pytest.mark.parametrize("deferrable", [True, False])
def test_a_graceful_daemon_keeps_its_slice_and_its_rights_until_it_ends_or_the_drain_does(deferrable):
    member, _ = owner()
    gate, cancels = member.gate, []
    daemon = gate.hold(A.start, 0, daemon=True)
    daemon.graceful, daemon.cancel = True, lambda: cancels.append(daemon.revoked_because)
    member.observe(vslice(0, "Draining", target="other", deferrable=deferrable), 10)
    for now in (10, 11, 12):
        member.advance(now)
        gate.check(daemon, now)
    assert (cancels, released(member)) == ([""], [])
    member.advance(13)
    assert cancels == ([""] if deferrable else ["", "slice s0 has run out of time to drain"])
    gate.end(daemon, 14)
    member.advance(14)
    assert released(member) == [("s0", 5)]


@pytest.mark.parametrize("then", ["the move is called off", "the other work still does not stop"])
def test_a_key_that_stopped_early_waits_only_while_the_other_work_may_stop_too(then):
    member, queue = owner()
    (_, other), (item, hold) = start(queue, "other", 0), start(queue, "polite", 0)
    other.heeds_draining = hold.heeds_draining = True
    member.observe(MOVING, 10)
    assert hold.draining
    queue.stopped_early(item, 10)
    member.advance(13)
    assert queue.take(13) is None
    member.observe(vslice(0), 14) if then == "the move is called off" else member.advance(14)
    item, hold = queue.take(14)
    assert (item.key, hold.draining) == ("polite", False)


def test_a_key_that_stopped_early_without_an_error_is_no_longer_failing():
    _, queue = owner()
    for now in (0, 3, 6):
        queue.failed(start(queue, "polite", now)[0], now, "boom")
    assert [item.key for item in queue.failing(7)] == ["polite"]
    queue.stopped_early(start(queue, "polite", 7)[0], 8)
    assert list(queue.failing(8)) == []


def test_work_that_begins_during_a_move_is_asked_to_stop_only_once_that_helps():
    member, queue = owner()
    slow, _ = start(queue, "slow", 0)
    member.observe(MOVING, 10)
    item, hold = start(queue, "polite", 11)
    hold.heeds_draining = True
    member.advance(50)
    assert not hold.draining
    queue.done(slow, 60, exists=True)
    assert hold.draining
    queue.stopped_early(item, 61)
    member.advance(61)
    assert released(member) == [("s0", 5)]


@pytest.mark.parametrize("cause", ["the member leaves", "the server says so"])
def test_the_drain_timeout_applies_once_the_move_is_not_only_for_balance(cause):
    member, queue = owner()
    _, hold = start(queue, "slow", 0)
    member.observe(MOVING, 10)
    if cause == "the member leaves":
        member.leave(20)
    else:
        member.observe(vslice(0, "Draining", target="other"), 20)
    member.advance(22.9)
    assert not hold.revoked_because
    member.advance(23)
    assert hold.revoked_because
