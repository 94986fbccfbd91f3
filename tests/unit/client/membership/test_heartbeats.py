"""When heartbeats are sent, and what they carry."""

import math
from random import Random

import pytest
from msgspec.structs import replace

from tests.support.slices import ME, RENEWED, lease
from vnodeslice import ApiError, Unreachable
from vnodeslice._api.kinds import HeartbeatSpec, LoadReport, Report
from vnodeslice._membership.heartbeats import MAX_REPORTS, HeartbeatScheduler, Reports


def test_the_deadline_counts_from_the_sending_of_a_heartbeat():
    scheduler = HeartbeatScheduler(ME, lease(10), Random(0))
    scheduler.finish(scheduler.begin(2), RENEWED, 0)  # The time of the response does not matter.
    assert scheduler.lease.deadline == 11
    assert 4.2 < scheduler.due_at() <= 4.5


@pytest.mark.parametrize(
    ("seconds", "wanted", "interval"),
    [(10, 0.05, 2.5), (10, 3, 3), (10, 100, 4), (4, 100, 1), (20, 100, 9), (60, 100, 27)],
)
def test_a_server_with_many_members_gets_later_renewals_as_far_as_the_lease_allows(seconds, wanted, interval):
    scheduler = HeartbeatScheduler(ME, lease(seconds), Random(0))
    status = replace(RENEWED, lease_duration_seconds=seconds, interval_milliseconds=int(1000 * wanted))
    scheduler.finish(scheduler.begin(0), status, 0)
    assert 0.9 * interval <= scheduler.due_at() <= interval


@pytest.mark.parametrize(
    ("details", "why"),
    [({"causes": [{"reason": "RingDeleted"}]}, "RingDeleted"), ({}, ""), ({"causes": "junk"}, "")],
)
def test_a_410_passes_on_its_cause(details, why):
    scheduler = HeartbeatScheduler(ME, lease(10), Random(0))
    assert scheduler.finish(scheduler.begin(0), ApiError(410, details=details), 0).why_deleted == why


def test_reports_are_sent_at_once_in_batches_and_left_out_after_a_failed_heartbeat():
    scheduler = HeartbeatScheduler(ME, lease(10), Random(0))
    scheduler.finish(scheduler.begin(0), RENEWED, 0)
    reports = tuple(Report(slice=f"s{index}", epoch=1) for index in range(MAX_REPORTS + 1))
    scheduler.set_reports(Reports(released=reports))
    assert scheduler.due_at() <= 0
    first = scheduler.begin(0.1)
    assert tuple(first.spec.released) == reports[:-1]
    scheduler.finish(first, ApiError(429, retry_after=600), 0.2)
    assert scheduler.due_at() == 0.2 + 10 / 8
    bare = scheduler.begin(1.5)
    assert bare.spec == HeartbeatSpec(member=ME)
    scheduler.finish(bare, RENEWED, 0)
    assert scheduler.begin(1.6).spec.released[0] == reports[-1]
    scheduler.set_reports(Reports())
    assert scheduler.due_at() > 3


def test_a_load_report_is_sent_at_once_and_never_retried():
    scheduler, load = HeartbeatScheduler(ME, lease(10), Random(0)), LoadReport()
    scheduler.finish(scheduler.begin(0), RENEWED, 0)
    scheduler.set_reports(Reports(load=load))
    assert scheduler.due_at() <= 0
    attempt = scheduler.begin(1)
    assert attempt.spec.load is load
    scheduler.finish(attempt, Unreachable(), 1)
    scheduler.set_reports(Reports(load=load))
    assert scheduler.begin(2).spec.load is None


@pytest.mark.parametrize(("max_hedges", "in_overload"), [(2, (20, False)), (16, (1, True))])
@pytest.mark.parametrize("late", [(RENEWED, 0.9), (Unreachable(), 1)], ids=["late answers", "timeouts"])
def test_many_members_of_a_slow_server_neither_hedge_nor_close_their_connections(
    late, max_hedges, in_overload
):
    scheduler, seen = HeartbeatScheduler(ME, lease(3), Random(0)), []
    status = replace(RENEWED, lease_duration_seconds=3, interval_milliseconds=4000, max_hedges=max_hedges)
    for now, (outcome, seconds) in enumerate([(RENEWED, 0), late, late, (RENEWED, 0), (RENEWED, 0)]):
        attempt = scheduler.begin(now)
        seen.append((attempt.timeout, scheduler.hedge_at() < math.inf))
        scheduler.finish(attempt, status if outcome is RENEWED else outcome, now + seconds)
    assert seen == [(1, True), (1, True), (1, True), in_overload, (1, True)]


@pytest.mark.parametrize(("seconds", "hedges"), [(0.01, 16), (2, 1)])
def test_the_first_heartbeat_after_a_slow_registration_is_hedged_only_once(seconds, hedges):
    scheduler, now, sent = HeartbeatScheduler(ME, lease(10), Random(0)), 0, 0
    scheduler.hedging.registered(seconds)
    while now < 10:
        if isinstance(step := scheduler.poll(now, suspended=False), float):
            now = step
        else:
            sent += step.is_hedge
    assert sent == hedges
