"""Safety rules 3 and 4: what the gate admits, and when it releases a slice."""

import pytest

from tests.support.slices import A, B, joined, released, vslice
from vnodeslice import NotOwned
from vnodeslice._api.kinds import Report
from vnodeslice._membership.heartbeats import Reports


def test_only_keys_of_owned_slices_are_admitted():
    member = joined(owning=[0])
    member.observe(vslice(1, "Warming", owner="other", target="me"), 0)
    member.observe(vslice(2, owner="old uid"), 0)
    member.advance(0)
    assert member.gate.hold(A.end - 1, 1).ownership.epoch == 5
    for point in (B.start, B.end):
        with pytest.raises(NotOwned, match="not this member's"):
            member.gate.hold(point, 1)


def test_a_release_waits_for_running_work_and_is_repeated_until_the_watch_confirms_it():
    member = joined(owning=[0, 1])
    hold = member.gate.hold(A.start, 1)
    member.observe(vslice(0, "Draining"), 2)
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
    member.forget(vslice(0, "Draining"), 5)
    assert released(member) == []


def test_the_drain_timeout_cancels_work_but_the_release_still_waits_for_its_end():
    member = joined(owning=[0], drain_timeout_seconds=3)
    hold, cancelled = member.gate.hold(A.start, 0), []
    hold.cancel = lambda: cancelled.append(True)
    member.observe(vslice(0, "Draining"), 1)
    member.advance(1)
    assert member.wake_at(1) == 4
    with pytest.raises(NotOwned):
        member.gate.check(hold, 4)  # The check fails even before the next call to `advance`.
    member.advance(4)
    member.advance(50)
    assert (cancelled, released(member)) == ([True], [])
    member.gate.end(hold, 0)
    member.advance(50)
    assert released(member) == [("s0", 5)]


@pytest.mark.parametrize("forgotten", [False, True])
def test_a_closed_epoch_is_released_again_and_never_reopened(forgotten):
    member = joined(owning=[0])
    member.observe(vslice(0, "Draining"), 1)
    member.advance(1)
    if forgotten:
        member.forget(vslice(0, "Draining"), 2)
    member.observe(vslice(0, "Active"), 3)
    member.advance(3)
    assert member.gate.refusal(A.start, 3)
    assert released(member) == [("s0", 5)]
    member.observe(vslice(0, epoch=9), 4)
    member.advance(4)
    assert (member.gate.hold(A.start, 4).ownership.epoch, member.gate.open_count) == (9, 1)
    assert released(member) == []


def test_a_slice_taken_away_stops_its_work_at_once():
    member = joined(owning=[0])
    hold = member.gate.hold(A.start, 0)
    member.forget(vslice(0), 1)
    with pytest.raises(NotOwned, match="no longer"):
        member.gate.begin_write(hold, 1)


def test_work_stops_before_the_deadline_and_resumes_after_a_renewal():
    member = joined(10, owning=[0])
    hold = member.gate.hold(A.start, 6.9)
    assert member.wake_at(6.9) == 7
    member.advance(7)
    assert "lease" in hold.revoked_because
    assert "lease" in member.gate.refusal(A.start, 7)
    assert member.gate.exit_at == 9
    member.gate.end(hold, 0)
    member.gate.lease.renewed(60, 10)
    assert member.gate.hold(A.start, 61).ownership.epoch == 5
    with pytest.raises(NotOwned):
        member.gate.check(hold, 61)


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
        member.observe(vslice(0, "Draining"), closed_at)
    assert member.gate.begin_write(hold, now).timeout == timeout


@pytest.mark.parametrize(("known", "release_at"), [(True, 2), (False, 12), (None, 21)])
def test_a_write_of_unknown_outcome_delays_the_released_and_stopped_reports(known, release_at):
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


def test_a_chosen_write_timeout_may_outlast_the_lease_but_not_the_drain():
    member = joined(10, owning=[0], drain_timeout_seconds=30)
    hold = member.gate.hold(A.start, 0)
    assert [member.gate.begin_write(hold, 0, wanted).timeout for wanted in (None, 0.01, 12, 60)] == [
        4.5,
        0.01,
        12,
        15,
    ]
