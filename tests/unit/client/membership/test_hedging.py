"""Hedged heartbeats: that they get past a lost replica, what they cost, and answers that overtake others."""

import heapq
import itertools
import math
from collections import Counter
from random import Random

import pytest
from msgspec.structs import replace

from tests.support.slices import ME, RENEWED, lease
from vnodeslice import ApiError, Unreachable
from vnodeslice._api.kinds import HeartbeatSpec, HeartbeatStatus, LoadReport, Report
from vnodeslice._membership.heartbeats import Attempt, Gone, HeartbeatScheduler, Reports
from vnodeslice._membership.hedging import (
    MAX_HEDGES,
    MAX_TOKENS,
    HeartbeatHedging,
    HedgeBudget,
    HedgedCall,
    RequestHedging,
)

LOST = math.inf
REPORT = Report(slice="s", epoch=1)


def scheduler_at_0(seed=0):
    scheduler = HeartbeatScheduler(ME, lease(10), Random(seed))
    scheduler.finish(scheduler.begin(0), RENEWED, 0)
    return scheduler


def run(schedulers, latency, until):
    """Drive the schedulers. `latency` is told the time of an attempt, and says when it is answered."""
    counts, order, polls = Counter(), itertools.count(), {}
    queue = [(0.0, next(order), scheduler, None, None) for scheduler in schedulers]
    while not until(queue[0][0], counts):
        now, number, scheduler, attempt, outcome = heapq.heappop(queue)
        if attempt:
            late = now >= scheduler.lease.stop_at
            if scheduler.finish(attempt, outcome, now):
                counts.update(renewals=1, late=late)
        elif polls.get(scheduler, number) != number:
            continue
        while isinstance(step := scheduler.poll(now, suspended=False), Attempt):
            counts["hedges" if step.is_hedge else "heartbeats"] += 1
            seconds = latency(now)
            outcome = RENEWED if seconds < step.timeout else Unreachable()
            heapq.heappush(queue, (now + min(seconds, step.timeout), next(order), scheduler, step, outcome))
        polls[scheduler] = next(order)
        heapq.heappush(queue, (step, polls[scheduler], scheduler, None, None))
    return counts


def with_one_of_two_replicas_lost(renewals):
    rng = Random(1)

    def latency(now):
        return LOST if rng.random() < 0.5 else rng.uniform(0.005, 0.1)

    return run([scheduler_at_0()], latency, lambda now, counts: counts["renewals"] == renewals)


def test_with_one_of_two_replicas_lost_fewer_than_one_renewal_in_10_000_comes_too_late():
    counts = with_one_of_two_replicas_lost(100_000)
    assert counts["late"] < 4  # With so few, the rate is below 1 in 10,000 with a confidence of 99%.
    assert counts["hedges"] < 1.05 * counts["renewals"]


@pytest.mark.parametrize(
    "removal",
    [
        (HeartbeatScheduler, "hedge_at", lambda self: math.inf),
        (HedgedCall, "answered", lambda self, seconds: None),
        (HeartbeatHedging, "hedge_at", lambda self, call: call.hedge_at()),
    ],
    ids=[
        "heartbeats are hedged, unlike in 0.1.0",
        "hedges are refunded",
        "hedges get closer as time runs out",
    ],
)
def test_many_more_renewals_come_too_late_unless(monkeypatch, removal):
    monkeypatch.setattr(*removal)
    counts = with_one_of_two_replicas_lost(10_000)
    assert counts["late"] > 10


def hedges_in_an_overload(*latencies):
    rng = Random(1)
    counts = run([scheduler_at_0()], lambda now: rng.choice(latencies), lambda now, _: now > 3600)
    return counts["hedges"], counts["heartbeats"]


@pytest.mark.parametrize("latencies", [(0.7, 1.5, 3), (2, 6), (30,)])
def test_an_hour_of_overload_gets_no_more_hedges_than_the_budget_holds(latencies):
    assert 0 < hedges_in_an_overload(*latencies)[0] <= MAX_TOKENS


def test_a_server_that_is_only_sometimes_slow_gets_at_most_a_quarter_more_heartbeats():
    hedges, heartbeats = hedges_in_an_overload(0.01, 2)
    assert hedges < heartbeats / 4


def test_an_overload_keeps_getting_hedges_without_the_budget(monkeypatch):
    monkeypatch.setattr(HedgeBudget, "add", lambda self, tokens: None)
    hedges, _ = hedges_in_an_overload(0.7, 3)
    assert hedges > 10 * MAX_TOKENS


def test_hedges_add_more_than_a_quarter_unless_a_second_answer_is_charged(monkeypatch):
    monkeypatch.setattr(HedgedCall, "answered_again", lambda self: None)
    hedges, heartbeats = hedges_in_an_overload(0.01, 2)
    assert hedges > heartbeats / 4


def test_a_stall_of_two_seconds_costs_at_most_two_hedges():
    counts = run([scheduler_at_0()], lambda now: max(0.01, 4.3 - now), lambda now, _: now > 6)
    assert 0 < counts["hedges"] <= 2


def test_prompt_answers_fill_the_budget_again():
    scheduler = scheduler_at_0()
    scheduler.hedging.budget.tokens = 0
    run([scheduler], lambda now: 0.01, lambda now, _: now > 330)
    assert scheduler.hedging.budget.tokens == MAX_TOKENS


def next_attempt(scheduler):
    return scheduler.poll(min(scheduler.due_at(), scheduler.hedge_at()), suspended=False)


def first_and_hedge():
    scheduler = scheduler_at_0()
    return scheduler, scheduler.begin(2.5), next_attempt(scheduler)


def test_the_deadline_counts_from_the_attempt_that_was_answered_and_not_from_a_later_hedge():
    scheduler, first, hedge = first_and_hedge()
    assert (hedge.is_hedge, hedge.sent_at) == (True, 3.55)
    assert not scheduler.finish(first, RENEWED, 4).prompt
    assert (scheduler.lease.deadline, scheduler.hedge_at()) == (2.5 + 9, math.inf)
    assert scheduler.take_needless() == [hedge]


def test_an_answer_that_was_overtaken_changes_nothing():
    scheduler, first, hedge = first_and_hedge()
    assert scheduler.finish(hedge, RENEWED, 3.6).prompt
    assert scheduler.take_needless() == []  # The slow attempt keeps its connection.
    before = scheduler.lease.deadline, scheduler.lease.duration, scheduler.due_at()
    assert scheduler.finish(first, HeartbeatStatus(lease_duration_seconds=60), 3.7) is None
    assert (scheduler.lease.deadline, scheduler.lease.duration, scheduler.due_at()) == before


def test_a_410_is_final_whichever_attempt_gets_it_and_whatever_comes_later():
    scheduler, first, hedge = first_and_hedge()
    assert scheduler.finish(first, ApiError(410), 3.6) == Gone("me")
    assert scheduler.finish(hedge, RENEWED, 3.7) is None
    assert (scheduler.lease.deadline, scheduler.poll(9, suspended=False)) == (9, math.inf)


def test_a_renewal_that_is_answered_during_the_stop_does_not_count_as_the_stop():
    scheduler = scheduler_at_0()
    renewal = scheduler.begin(2.5)
    scheduler.set_reports(Reports(stopped=True))
    assert next_attempt(scheduler).spec.stopped
    assert not isinstance(scheduler.finish(renewal, RENEWED, 3.6), Gone)
    assert scheduler.poll(3.6, suspended=False).spec.stopped


def test_the_server_s_limit_holds_until_a_hedge_is_the_only_attempt_to_be_answered():
    scheduler, status = scheduler_at_0(), replace(RENEWED, max_hedges=2)
    scheduler.finish(scheduler.begin(0), status, 0)
    first, _, hedge = scheduler.begin(2.5), next_attempt(scheduler), next_attempt(scheduler)
    assert scheduler.hedge_at() == math.inf
    scheduler.finish(hedge, status, hedge.sent_at)
    assert [scheduler.hedging.limit(now) for now in (5, 70)] == [MAX_HEDGES, 2]
    scheduler.finish(first, status, 5)
    assert scheduler.hedging.limit(5) == 2


def test_a_429_ends_the_hedging_but_another_error_does_not():
    scheduler, _, hedge = first_and_hedge()
    scheduler.finish(hedge, ApiError(503, retry_after=1), 3.6)
    scheduler.finish(next_attempt(scheduler), ApiError(429), 4.5)
    assert (scheduler.hedge_at(), scheduler.failures) == (math.inf, 0)


def test_a_member_that_gives_up_its_lease_sends_no_hedge():
    scheduler = scheduler_at_0()
    scheduler.begin(2.5)
    assert not isinstance(scheduler.poll(4, suspended=True), Attempt)


def test_hedges_carry_the_reports_until_the_lease_is_at_risk():
    scheduler, load = scheduler_at_0(), LoadReport()
    scheduler.set_reports(Reports(released=(REPORT,), load=load))
    scheduler.begin(2.5)
    hedges = [next_attempt(scheduler) for _ in range(MAX_HEDGES)]
    assert (hedges[0].spec.released, hedges[0].spec.load) == ([REPORT], load)
    assert hedges[-1].spec == HeartbeatSpec(member=ME)
    assert hedges[-1].sent_at < scheduler.lease.stop_at - 0.25
    assert scheduler.hedge_at() == math.inf


def test_hedges_for_reports_leave_enough_of_the_budget_for_a_renewal():
    scheduler = scheduler_at_0()
    scheduler.set_reports(Reports(released=(REPORT,)))
    scheduler.begin(0.1)
    assert scheduler.hedge_at() == 1.35
    scheduler.hedging.budget.tokens = MAX_HEDGES
    assert scheduler.hedge_at() == scheduler.renew_at


def test_a_retry_is_not_put_off_until_no_hedge_would_fit():
    scheduler = scheduler_at_0()
    scheduler.finish(scheduler.begin(5.9), ApiError(503, retry_after=1), 6)
    assert scheduler.due_at() < 6.4


def test_a_dead_connection_reconnects_the_watches_although_a_hedge_got_through_but_not_every_time():
    scheduler, outages = scheduler_at_0(), []
    for now in range(2, 50, 2):
        first = scheduler.begin(now)
        if scheduler.finish(scheduler.begin(now + 0.5, hedge=True), RENEWED, now + 0.6).after_outage:
            outages.append(now)
        scheduler.finish(first, Unreachable(), now + 1)
    assert outages == [4, 24, 44]


def test_other_requests_are_hedged_soon_only_while_heartbeats_are_answered_promptly():
    hedging = RequestHedging()

    def gap(now):
        return hedging.new_call(10, now).hedge_at() - now

    assert gap(0) == 1
    hedging.heartbeat_answered(1, 10, prompt=True)
    assert (gap(2), gap(6)) == (0.25, 2.5)
    hedging.heartbeat_answered(1, 10, prompt=True, limit=4)
    assert gap(2) == 1
    hedging.heartbeat_answered(7, 10, prompt=False)
    assert gap(8) == 2.5
    hedging.registration_ended()
    assert gap(9) == 1


@pytest.mark.parametrize(("interval", "outages"), [(0, [5.5, 7]), (4_000, [7])])
def test_a_failure_is_an_outage_only_if_the_renewal_comes_a_quarter_of_a_lease_late(interval, outages):
    def is_outage(answered_at):
        scheduler, status = scheduler_at_0(), replace(RENEWED, interval_milliseconds=interval)
        scheduler.finish(scheduler.begin(0), status, 0)
        scheduler.finish(scheduler.begin(4), Unreachable(), 4)
        return scheduler.finish(scheduler.begin(answered_at), status, answered_at).after_outage

    assert list(filter(is_outage, [4.5, 5.5, 7])) == outages
