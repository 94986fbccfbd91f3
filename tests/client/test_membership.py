"""Safety rules 3 and 4, and the liveness rules, on the pure cores."""

from random import Random

import pytest

from tests.client.cores import A, B, entry, joined, lease, released, ring, run_list, shown
from vnodeslice import NotOwned
from vnodeslice._api.kinds import Report
from vnodeslice._core.intake import MOST_SECONDS, Intake, Way
from vnodeslice._core.lease import MAX_REPORTS, Pacer, Reports
from vnodeslice._core.store import Store


def test_only_keys_of_owned_slices_are_admitted():
    member = joined(owning=[0])
    member.observe(shown(1, "Warming", owner="other", target="me"), 0)
    member.observe(shown(2, owner="an earlier me"), 0)
    member.advance(0)
    assert member.gate.hold(A.end - 1, 1).tenure.epoch == 5
    for point in (B.start, B.end):
        with pytest.raises(NotOwned, match="not this member's"):
            member.gate.hold(point, 1)


def test_a_release_waits_for_running_work_and_repeats_until_it_shows():
    member = joined(owning=[0, 1])
    hold = member.gate.hold(A.start, 1)
    member.observe(shown(0, "Draining"), 2)
    member.advance(2)
    member.gate.check(hold, 2)
    with pytest.raises(NotOwned, match="handed over"):
        member.gate.hold(A.start, 2)
    assert not member.gate.refusal(B.start, 2)
    assert released(member) == []
    member.gate.end(hold, 0)
    for now in (3, 4):
        member.advance(now)
        assert released(member) == [("s0", 5)]
    member.forget(shown(0, "Draining"), 5)
    assert released(member) == []


def test_the_drain_timeout_cancels_work_but_the_release_still_waits_for_its_end():
    member = joined(owning=[0], drain_timeout_seconds=3)
    hold, cancelled = member.gate.hold(A.start, 0), []
    hold.on_revoke = lambda: cancelled.append(True)
    member.observe(shown(0, "Draining"), 1)
    assert member.wake_at(1) == 4
    with pytest.raises(NotOwned):
        member.gate.check(hold, 4)  # even before anything has advanced
    member.advance(4)
    member.advance(50)
    assert (cancelled, released(member)) == ([True], [])
    member.gate.end(hold, 0)
    member.advance(50)
    assert released(member) == [("s0", 5)]


@pytest.mark.parametrize("forgotten", [False, True])
def test_a_closed_epoch_is_released_again_and_never_reopened(forgotten):
    member = joined(owning=[0])
    member.observe(shown(0, "Draining"), 1)
    member.advance(1)
    if forgotten:
        member.forget(shown(0, "Draining"), 2)
    member.observe(shown(0, "Active"), 3)
    member.advance(3)
    assert member.gate.refusal(A.start, 3)
    assert released(member) == [("s0", 5)]
    member.observe(shown(0, epoch=9), 4)
    member.advance(4)
    assert member.gate.hold(A.start, 4).tenure.epoch == 9
    assert released(member) == []


def test_a_replay_of_an_older_epoch_disturbs_nothing():
    member = joined(owning=[0])
    member.observe(shown(0, "Draining", epoch=3), 1)
    member.forget(shown(0, epoch=3), 1)
    member.advance(1)
    assert not member.gate.refusal(A.start, 1)


def test_a_slice_first_seen_draining_is_released_unopened():
    member = joined()
    member.observe(shown(0, "Draining"), 1)
    assert released(member) == [("s0", 5)]
    member.observe(shown(0, "Active"), 2)
    member.advance(2)
    assert member.gate.refusal(A.start, 2)


def test_a_slice_taken_away_stops_its_work_at_once():
    member = joined(owning=[0])
    hold = member.gate.hold(A.start, 0)
    member.forget(shown(0), 1)
    with pytest.raises(NotOwned, match="no longer"):
        member.gate.begin_write(hold, 1)


def test_work_stops_before_the_deadline_and_resumes_after_a_renewal():
    member = joined(10, owning=[0])
    hold = member.gate.hold(A.start, 6.9)
    assert member.wake_at(6.9) == 7
    member.advance(7)
    assert "lease" in hold.why_over
    assert "lease" in member.gate.refusal(A.start, 7)
    assert (member.must_exit(8.9), member.must_exit(9)) == (False, True)
    member.gate.end(hold, 0)
    assert not member.must_exit(60)
    member.gate.lease.renewed(60, 10)
    assert member.gate.hold(A.start, 61).tenure.epoch == 5
    with pytest.raises(NotOwned):
        member.gate.check(hold, 61)


def test_the_deadline_counts_from_the_sending_of_a_heartbeat():
    pacer = Pacer(lease(10), Random(0))
    pacer.succeeded(pacer.begin(2), 10)  # however late the answer comes
    assert pacer.lease.deadline == 11
    assert 4.2 < pacer.due_at() <= 4.5


@pytest.mark.parametrize(
    ("duration", "drain", "closed_at", "now", "timeout"),
    [(10, 30, None, 1, 4), (1000, 4, None, 1, 2), (1000, 30, 1, 25, 3), (1000, 300, None, 1, 10)],
)
def test_a_write_times_out_before_the_deadline_and_the_drain_timeout(
    duration, drain, closed_at, now, timeout
):
    member = joined(duration, owning=[0], drain_timeout_seconds=drain)
    hold = member.gate.hold(A.start, 0)
    if closed_at:
        member.observe(shown(0, "Draining"), closed_at)
    assert member.gate.begin_write(hold, now).timeout == timeout


@pytest.mark.parametrize(("known", "release_at"), [(True, 2), (False, 12), (None, 21)])
def test_a_write_of_unknown_outcome_holds_back_released_and_stopped(known, release_at):
    member = joined(owning=[0])
    hold = member.gate.hold(A.start, 0)
    write = member.gate.begin_write(hold, 1)
    if known is not None:
        member.gate.end_write(write, 2, outcome_known=known)
    member.gate.end(hold, 0)
    member.leave(2, at_once=True)
    if not known:
        member.advance(release_at - 0.01)
        assert member.reports() == Reports()
        assert member.wake_at(release_at - 0.01) == release_at
    member.advance(release_at)
    assert member.reports() == Reports(released=(Report(slice="s0", epoch=5),), stopped=True)


def test_a_leaving_member_works_on_while_successors_warm_but_not_for_long():
    member = joined(owning=[0])
    member.leave(0)
    member.observe(shown(0, "Warming", target="other"), 0)
    member.observe(shown(1), 1)
    member.advance(9.9)
    assert released(member) == [("s1", 5)]
    hold = member.gate.hold(A.start, 9.9)
    member.advance(10)
    assert "leaving" in member.gate.refusal(A.start, 10)
    assert not hold.why_over
    member.advance(20)
    assert hold.why_over
    assert not member.stopped
    assert (member.must_exit(24.9), member.must_exit(25)) == (False, True)


def with_store(**spec):
    member, store = joined(**spec), Store()
    member.add_store(store, 0)
    return member, store


def test_a_target_is_ready_once_warm_and_opens_only_behind_the_barrier():
    member, store = with_store()
    member.observe(shown(0, "Warming", owner="other", target="me"), 0)
    assert member.reports().ready == ()
    run_list(store, 1, 10, entry("x", 8))
    member.advance(1)
    assert member.reports().ready == (Report(slice="s0", epoch=5),)
    member.observe(shown(0, "Draining", owner="other", target="me"), 2)
    assert member.reports().ready == ()
    member.observe(shown(0, epoch=7), 3)
    store.finish_probe(store.begin_probe(), 12, 2)
    member.advance(3)
    assert "barrier" in member.gate.refusal(A.start, 3)
    store.apply(entry("x", 12), deleted=False)
    member.advance(3)
    assert member.gate.hold(A.start, 3).tenure.paused_since == 2


def test_objects_stay_cached_until_the_last_handler_has_ended():
    member, store = with_store(owning=[0])
    run_list(store, 1, 10, entry("x", 8))
    member.advance(1)
    hold = member.gate.hold(A.start, 1)
    member.observe(shown(0, "Draining"), 2)
    member.advance(2)
    assert store.cache.get("x")
    member.gate.end(hold, 0)
    member.advance(3)
    assert not store.cache.entries


def test_a_new_informer_holds_back_new_work_until_it_has_listed():
    member, store = with_store(owning=[0])
    assert "informer" in member.gate.refusal(A.start, 1)
    run_list(store, 1, 10)
    member.advance(1)
    assert not member.gate.refusal(A.start, 1)


def test_a_slice_that_cannot_be_opened_within_the_warm_timeout_is_released():
    member, _ = with_store(warm_timeout_seconds=7)
    member.observe(shown(0), 1)
    member.advance(7.9)
    assert (released(member), member.wake_at(7.9)) == ([], 8)
    member.advance(8)
    assert released(member) == [("s0", 5)]
    assert (member.may_heartbeat(1, 7.9), member.may_heartbeat(1, 8)) == (True, False)


@pytest.mark.parametrize("ring_uid", ["ring", "remade"])
def test_a_lost_registration_stops_work_and_keeps_its_caches_for_the_same_ring(ring_uid):
    member, store = with_store(owning=[0])
    run_list(store, 1, 10, entry("x", 8))
    member.advance(1)
    hold = member.gate.hold(A.start, 1)
    member.lose(2)
    assert hold.why_over
    with pytest.raises(RuntimeError):
        member.register("me again", lease(), 2)
    member.gate.end(hold, 0)
    member.advance(2)
    member.set_ring(ring(ring_uid))
    member.register("me again", lease(), 3)
    assert list(store.cache.entries) == (["x"] if ring_uid == "ring" else [])
    assert store.cache.get("x") is None
    member.observe(shown(0, epoch=2, owner="me again"), 4)  # epochs start again after a wipe
    member.advance(4)
    assert "barrier" in member.gate.refusal(A.start, 4)


def test_caches_kept_in_vain_are_let_go():
    member, store = with_store(owning=[0], warm_timeout_seconds=7)
    run_list(store, 1, 10, entry("x", 8))
    member.lose(2)
    member.advance(2)
    member.register("me again", lease(), 3)
    member.advance(10)
    assert not store.cache.entries


def test_reports_go_at_once_in_batches_and_never_cost_the_lease():
    pacer = Pacer(lease(10), Random(0))
    pacer.succeeded(pacer.begin(0), 10)
    reports = tuple(Report(slice=f"s{index}", epoch=1) for index in range(MAX_REPORTS + 1))
    pacer.set_reports(Reports(released=reports))
    assert pacer.due_at() <= 0
    first = pacer.begin(0.1)
    assert first.reports.released == reports[:-1]
    pacer.failed(first, 0.2, retry_after=600)
    assert pacer.due_at() == 0.2 + 10 / 8
    bare = pacer.begin(1.5)
    assert bare.reports == Reports()
    pacer.succeeded(bare, 10)
    assert pacer.begin(1.6).reports.released[0] == reports[-1]
    pacer.set_reports(Reports())
    assert pacer.due_at() > 3


def intake_of(count, *, by_list=False, warm_timeout=120):
    intake, warming, ways = Intake(), [f"s{index}" for index in range(count)], {}

    def called(now, way=None):
        """How many are called for, once all earlier ones have come so far."""
        ways.update(dict.fromkeys(intake.called, way) if way else {})
        intake.advance(
            now,
            warming,
            is_warm=bool,
            way=lambda name: ways.get(name, Way.CALLED),
            proofs_need_lists=by_list,
            warm_timeout=warm_timeout,
        )
        return len(intake.called)

    return intake, called


@pytest.mark.parametrize(("by_list", "size"), [(False, 4), (True, 32)])
def test_warm_slices_are_called_for_in_batches_that_no_straggler_holds_up(by_list, size):
    intake, called = intake_of(128, by_list=by_list)
    assert (called(0), called(0.08, Way.DRAINING), called(0.16)) == (size, size, size)
    assert called(0.16, Way.OVER) == 2 * size
    assert intake.wake_at < 0.5
    assert called(intake.wake_at) == 3 * size


@pytest.mark.parametrize(("warm_timeout", "limit"), [(120, MOST_SECONDS), (4, 1)])
def test_no_more_are_called_for_while_some_wait_at_the_barrier_but_not_for_long(warm_timeout, limit):
    intake, called = intake_of(128, warm_timeout=warm_timeout)
    assert (called(0), called(0.1, Way.AT_BARRIER), called(limit - 0.01)) == (4, 4, 4)
    assert intake.wake_at == limit
    assert called(limit) == 128


def test_one_audit_serves_a_batch_and_begins_with_its_last_grant():
    member, store = with_store()
    for index in (0, 1):
        member.observe(shown(index, "Warming", owner="other", target="me"), 0)
    run_list(store, 1, 10)
    store.proofs_need_lists = True
    member.advance(1)
    member.observe(shown(0, epoch=7), 2)
    member.advance(2.1)
    assert store.begin_list(2.1) is None
    member.observe(shown(1, epoch=7), 2.2)
    member.advance(2.2)
    assert len(store.begin_list(2.2).demands) == 2
