"""The member's life cycle, driven by hand: events go in, and states and actions come out."""

import math
from random import Random

import pytest
from msgspec.structs import replace

from tests.support.slices import RENEWED, A, ring, vslice
from vnodeslice import ApiError, ConfigurationError, Unreachable
from vnodeslice._api.kinds import HeartbeatStatus, Member, MemberSpec, MemberStatus
from vnodeslice._api.meta import ObjectMeta
from vnodeslice._membership import actions
from vnodeslice._membership.actions import State
from vnodeslice._membership.heartbeats import Gone, Renewed
from vnodeslice._membership.state_machine import MemberConfig, MemberStateMachine
from vnodeslice._membership.work_queue import WorkQueue

CURRENT = replace(RENEWED, slices_resource_version="0")
RELEASED = RENEWED  # A server of version 0.1.0 names no version.


def step(machine, now):
    """Take the pending actions, advance, and return all of the actions."""
    taken = machine.take_actions()
    machine.advance(now)
    return taken + machine.take_actions()


def of(kind, taken):
    return [action for action in taken if isinstance(action, kind)]


def only(kind, taken):
    (action,) = of(kind, taken)
    return action


def stored(create, phase="Active", uid="me", **metadata):
    return Member(
        metadata=ObjectMeta(name=create.member.metadata.name, uid=uid, **metadata),
        spec=create.member.spec,
        status=MemberStatus(phase=phase, lease_duration_seconds=10),
    )


def reading_ring(**config):
    machine = MemberStateMachine(MemberConfig(MemberSpec(ring="r", identity="Pod_0"), **config), Random(0))
    machine.start("ns", 0)
    machine.request_succeeded(only(actions.CheckAccess, step(machine, 0)), None, 0)
    return machine


def create_request(machine, now, **spec):
    machine.request_succeeded(only(actions.ReadRing, step(machine, now)), ring(**spec), now)
    return only(actions.CreateMember, step(machine, now))


def active(answer=CURRENT, **spec):
    """Return a machine that joined at time 0 and has opened slice A, and its Member."""
    machine = reading_ring()
    create = create_request(machine, 0, **spec)
    machine.request_succeeded(create, stored(create), 0)
    machine.heartbeat_answered(Renewed("me", answer, after_outage=False), 0)
    machine.slice_changed(vslice(0), 0, deleted=False)
    step(machine, 0)
    return machine, stored(create)


def test_joining_starts_heartbeats_and_counts_the_lease_from_the_request():
    machine = reading_ring()
    create = create_request(machine, 2)
    assert (machine.state, create.member.spec.ring_uid) == (State.REGISTERING, "ring")
    machine.request_succeeded(create, stored(create), 5)
    taken = step(machine, 5)
    assert machine.state is State.ACTIVE
    assert only(actions.StartHeartbeats, taken).scheduler.lease.deadline == 2 + 9


@pytest.mark.parametrize(("answer", "watches_member"), [(CURRENT, False), (RELEASED, True)])
def test_the_first_answer_starts_one_watch_unless_the_server_is_too_old_for_that(answer, watches_member):
    machine = reading_ring()
    create = create_request(machine, 0)
    machine.request_succeeded(create, stored(create, resource_version="7"), 0)
    assert not of(actions.StartWatches, step(machine, 0))
    for _ in range(2):
        machine.heartbeat_answered(Renewed("me", answer, after_outage=False), 0)
    start = only(actions.StartWatches, step(machine, 0))
    assert (start.name, start.created_version) == (create.member.metadata.name, 7)
    assert bool(start.member_timing) == watches_member
    # Without regular bookmarks, only the end of the watch can show that it is alive.
    assert min(start.slice_timing.timeout_seconds, start.silence_seconds) == 20
    assert (start.slice_timing.timeout_seconds == 20) == watches_member


def test_a_member_that_was_found_after_a_lost_answer_lists_its_slices():
    machine = reading_ring()
    create = create_request(machine, 0)
    machine.request_failed(create, ApiError(409, "AlreadyExists"), 0)
    machine.request_succeeded(
        only(actions.GetMember, step(machine, 0)), stored(create, resource_version="7"), 0
    )
    machine.heartbeat_answered(Renewed("me", CURRENT, after_outage=False), 0)
    assert only(actions.StartWatches, step(machine, 0)).created_version is None


def test_a_bookmark_about_the_member_causes_a_heartbeat_at_once():
    machine, _ = active()
    machine.slice_watch.want_heartbeat(1)
    assert only(actions.SetReports, step(machine, 1)).reports.wanted_at == 1


@pytest.mark.parametrize(
    ("cause", "why"), [("MemberDeleted", "its Member pod-0-"), ("RingDeleted", "the Ring ns/r was deleted")]
)
def test_a_410_that_names_a_deletion_ends_the_member(cause, why):
    machine, _ = active()
    machine.heartbeat_answered(Gone("me", cause), 1)
    assert only(actions.AskedToLeave, step(machine, 1)).why.startswith(why)
    step(machine, 1)
    assert machine.state is State.LEFT


def test_a_create_of_unknown_outcome_keeps_its_name_and_work_waits_for_a_heartbeat():
    machine = reading_ring()
    first = create_request(machine, 0)
    machine.request_failed(first, Unreachable("no answer"), 1)
    assert only(actions.Retrying, step(machine, 1)).message == "Waiting for the API server: no answer"
    second = create_request(machine, machine.wake_at(1))
    assert second.member.metadata.name == first.member.metadata.name
    machine.request_failed(second, ApiError(409, "AlreadyExists"), 2)
    machine.request_succeeded(only(actions.GetMember, step(machine, 2)), stored(first), 2)
    assert (machine.state, machine.gate.in_time(2)) == (State.ACTIVE, False)


def test_a_member_whose_registration_timed_out_waits_for_seconds_and_does_not_hedge_the_next():
    machine = reading_ring()
    assert machine.new_call(0).hedge_at() == 1
    machine.request_failed(create_request(machine, 0), Unreachable("no answer"), 10)
    assert not of(actions.ReadRing, step(machine, 11.9))
    assert of(actions.ReadRing, step(machine, 14))
    call = machine.new_call(14)
    assert call.hedge_at() == math.inf
    call.answered(0.01)
    assert machine.new_call(15).hedge_at() == 16


def test_a_late_answer_to_an_abandoned_request_is_ignored():
    machine = reading_ring()
    create = create_request(machine, 0)
    machine.request_failed(create, Unreachable(), 1)
    machine.request_succeeded(create, stored(create), 1)
    assert machine.state is State.READING_RING


@pytest.mark.parametrize("code", [400, 401, 403, 422])
def test_a_refusal_is_fatal_at_start_up_but_is_retried_when_joining_again(code):
    machine = reading_ring()
    machine.request_failed(only(actions.ReadRing, step(machine, 0)), ApiError(code), 0)
    assert (machine.state, type(machine.failure)) == (State.LEFT, ConfigurationError)

    machine, member = active()
    machine.member_changed(member, 1, deleted=True)
    machine.request_failed(only(actions.CreateMember, step(machine, 1)), ApiError(code, retry_after=5), 1)
    assert (machine.state, machine.failure) == (State.READING_RING, None)
    assert not of(actions.ReadRing, step(machine, 6))
    assert of(actions.ReadRing, step(machine, 6.2))


def test_a_ring_that_is_being_deleted_is_waited_for():
    machine = reading_ring()
    deleted = replace(ring(), metadata=ObjectMeta(uid="ring", deletion_timestamp="2026-01-01T00:00:00Z"))
    machine.request_succeeded(only(actions.ReadRing, step(machine, 0)), deleted, 0)
    taken = step(machine, 0)
    assert "Waiting for a new Ring ns/r" in only(actions.Retrying, taken).message
    assert not of(actions.CreateMember, taken)


def test_leaving_deletes_the_member_and_says_stopped_only_after_the_work_has_ended():
    machine, _ = active()
    hold = machine.gate.hold(A.start, 0)
    machine.leave(1)
    machine.request_failed(only(actions.DeleteMember, step(machine, 1)), Unreachable(), 1)
    assert of(actions.DeleteMember, step(machine, 1.5))
    machine.slice_changed(vslice(0, "Draining"), 2, deleted=False)
    assert not of(actions.SetReports, step(machine, 2))
    assert machine.state is State.LEAVING
    machine.gate.end(hold, 3)
    assert only(actions.SetReports, step(machine, 3)).reports.stopped
    assert machine.state is State.STOPPING
    machine.heartbeat_answered(Gone("me"), 3)
    assert of(actions.StopWatches, step(machine, 3))
    assert machine.state is State.LEFT


def test_a_leaving_member_that_cannot_reach_the_server_ends_at_its_deadline():
    machine, _ = active()
    machine.leave(1, at_once=True)
    step(machine, 1)
    step(machine, 1)
    step(machine, 8)
    assert (machine.state, machine.wake_at(8)) == (State.STOPPING, 9)
    step(machine, 9)
    assert machine.state is State.LEFT


@pytest.mark.parametrize(("answered", "state"), [(True, State.STOPPING), (False, State.LEFT)])
def test_leaving_during_the_create_waits_briefly_so_that_the_member_can_be_deleted(answered, state):
    machine = reading_ring()
    create = create_request(machine, 0)
    machine.leave(1)
    if answered:
        machine.request_succeeded(create, stored(create), 1.1)
    step(machine, 1.5)
    assert machine.state is state


def test_an_expired_member_cancels_its_work_and_joins_again_only_after_that_has_ended():
    machine, member = active()
    hold = machine.gate.hold(A.start, 0)
    machine.heartbeat_answered(Gone("me"), 1)
    taken = step(machine, 1)
    assert (machine.state, only(actions.CancelWork, taken).hold) == (State.RELEASING, hold)
    assert actions.StateChanged(State.ACTIVE, State.EXPIRED) in taken
    assert of(actions.StopHeartbeats, taken)
    assert not of(actions.CreateMember, step(machine, 5))
    machine.gate.end(hold, 6)
    again = only(actions.CreateMember, step(machine, 6)).member
    assert (again.spec.ring_uid, again.spec.replaces) == ("ring", "me")
    assert again.metadata.name != member.metadata.name


def test_a_member_that_is_told_to_wait_repeats_only_its_registration_and_not_too_soon():
    machine = reading_ring()
    machine.request_failed(create_request(machine, 0), ApiError(429, message="no room", retry_after=8), 0)
    assert "no room" in only(actions.Retrying, step(machine, 7.9)).message
    assert [type(each) for each in step(machine, 10.5)] == [actions.StateChanged, actions.CreateMember]


def test_a_leaving_member_does_not_register_again_if_a_410_arrives_before_the_watch_event():
    machine, member = active(RELEASED)
    machine.heartbeat_answered(Gone("me"), 1)
    assert of(actions.ResumeMemberWatch, step(machine, 1))
    machine.member_changed(replace(member, status=MemberStatus(phase="Leaving")), 1.5, deleted=True)
    assert not of(actions.CreateMember, step(machine, 1.5))
    assert machine.state is State.LEFT


def test_an_answer_for_an_earlier_registration_is_ignored():
    machine, _ = active()
    machine.heartbeat_answered(Gone("old uid"), 1)
    assert machine.state is State.ACTIVE


def test_a_heartbeat_s_answer_reconnects_watches_after_an_outage_and_can_ask_the_member_to_leave():
    machine, _ = active()
    machine.heartbeat_answered(Renewed("me", RENEWED, after_outage=False), 1)
    assert not of(actions.ReconnectWatches, step(machine, 1))
    machine.heartbeat_answered(Renewed("me", HeartbeatStatus(phase="Leaving"), after_outage=True), 2)
    assert of(actions.ReconnectWatches, step(machine, 2))
    assert machine.state is State.LEAVING


def test_a_silent_slice_watch_causes_a_heartbeat_at_once_and_is_then_reconnected():
    machine = reading_ring()
    create = create_request(machine, 0)
    machine.request_succeeded(create, stored(create), 0)
    scheduler = only(actions.StartHeartbeats, step(machine, 0)).scheduler
    status = replace(RENEWED, slices_resource_version="0")
    machine.slice_watch.progressed(1, 0)
    machine.heartbeat_answered(scheduler.finish(scheduler.begin(2), status, 2), 2)
    assert machine.wake_at(2) == 2.5
    scheduler.set_reports(only(actions.SetReports, step(machine, 2.5)).reports)
    machine.heartbeat_answered(scheduler.finish(scheduler.poll(2.5, suspended=False), status, 2.6), 2.6)
    assert scheduler.due_at() > 4.5
    assert of(actions.ReconnectSliceWatch, step(machine, machine.wake_at(2.6)))


def test_a_closed_slice_watch_is_resumed_when_a_heartbeat_names_a_change():
    machine, _ = active()
    machine.slice_watch.progressed(5, 0)
    machine.slice_watch.closed()
    for version, resumed in (("5", 0), ("6", 1)):
        machine.heartbeat_answered(Renewed("me", replace(CURRENT, slices_resource_version=version), False), 1)
        assert len(of(actions.ResumeSliceWatch, step(machine, 1))) == resumed


def test_a_slice_watch_does_not_reconnect_while_heartbeats_are_overdue_unless_they_wait_for_it():
    machine, _ = active(warm_timeout_seconds=7)
    machine.slice_watch_changed(1, healthy=False)
    allowed = []
    for now in (3, 4, 17.9, 18):
        step(machine, now)
        allowed.append(machine.may_reconnect_slice_watch(now))
    assert allowed == [True, False, False, True]


def test_a_late_answer_lets_the_slice_watch_reconnect():
    machine, _ = active()
    machine.heartbeat_answered(Renewed("me", CURRENT, False, sent_at=2.5), 8)
    assert machine.may_reconnect_slice_watch(8)


def test_heartbeats_are_suspended_once_the_event_loop_has_stalled_for_the_warm_timeout():
    machine, _ = active(warm_timeout_seconds=7)
    step(machine, 1)
    assert not machine.why_suspend_heartbeats(7.9)
    assert "event loop has been blocked for 7 s" in machine.why_suspend_heartbeats(8)


def test_heartbeats_are_suspended_while_the_slice_watch_keeps_failing():
    machine, _ = active(warm_timeout_seconds=7)
    for now in (1, 10):
        machine.slice_watch_changed(now, healthy=False)
    step(machine, 17)
    assert not machine.why_suspend_heartbeats(17.9)
    assert "watch on this member's slices" in machine.why_suspend_heartbeats(18)
    machine.slice_watch_changed(18, healthy=True)
    assert not machine.why_suspend_heartbeats(18)


def test_the_ring_s_timeouts_come_with_a_heartbeat_which_a_moving_slice_hastens():
    machine, _ = active(replace(CURRENT, warm_timeout_seconds=8, drain_timeout_seconds=9))
    assert (machine.slices.spec.warm_timeout_seconds, machine.slices.spec.drain_timeout_seconds) == (8, 9)
    machine.slice_changed(vslice(1), 5, deleted=False)
    taken = step(machine, 5)
    assert only(actions.SetReports, taken).reports.wanted_at == 5
    assert not of(actions.RefreshRing, taken)


def test_the_members_of_a_large_server_spread_their_return_over_a_lease():
    machine, _ = active(replace(CURRENT, interval_milliseconds=100_000))
    machine.heartbeat_answered(Gone("me"), 1)
    assert not of(actions.CreateMember, step(machine, 1))
    assert of(actions.CreateMember, step(machine, 11))


def test_moving_slices_refresh_the_ring_but_never_replace_it_by_another():
    machine, _ = active()
    machine.slice_changed(vslice(1), 4.9, deleted=False)
    assert not of(actions.RefreshRing, step(machine, 4.9))
    machine.slice_changed(vslice(2), 5, deleted=False)
    refresh = only(actions.RefreshRing, step(machine, 5))
    for uid, timeout in (("ring", 3), ("recreated", 4)):
        machine.request_succeeded(refresh, ring(uid, drain_timeout_seconds=timeout), 5)
    assert machine.slices.spec.drain_timeout_seconds == 3


def test_a_slice_is_not_released_before_the_work_queue_has_seen_it_close():
    machine, _ = active()
    queue = WorkQueue(machine.gate, Random(0))
    queue.add("deleted", A.start, deleted=True)
    machine.slice_changed(vslice(0, "Draining"), 1, deleted=False)
    machine.advance(1)
    assert "s0" in machine.gate.owned
    queue.observe(only(actions.SliceClosed, machine.take_actions()))
    assert machine.wake_at(1) == 1
    assert not of(actions.SliceReleased, step(machine, 1))
    queue.done(queue.take(1)[0], 1, exists=False)
    assert of(actions.SliceReleased, step(machine, 1))
    assert 1 < machine.wake_at(1) < math.inf


def test_aborting_cancels_work_and_tells_the_server_nothing():
    machine, _ = active()
    machine.gate.hold(A.start, 0)
    machine.abort(1)
    taken = step(machine, 1)
    assert of(actions.CancelWork, taken) and of(actions.StopHeartbeats, taken)
    assert not of(actions.DeleteMember | actions.SetReports, taken)
