"""The failover after a node is lost, on simulated time, and what it takes without each of its rules."""

import math

import pytest

from tests.simulation.lost_node import LEASE_SECONDS, LostNodeRun
from vnodeslice._membership.heartbeats import HeartbeatScheduler
from vnodeslice._membership.hedging import HedgeBudget, HedgedCall
from vnodeslice._membership.state_machine import MemberStateMachine
from vnodeslice._membership.watch_monitor import WatchMonitor

SEEDS = range(25)
FEW_DEAD_WATCHES = 5


def limit(spared):
    return LEASE_SECONDS + 3 if spared else 2 * LEASE_SECONDS + 5


@pytest.mark.parametrize("spared", [True, False], ids=["a replica", "etcd's leader and the planner"])
@pytest.mark.parametrize("per_request", [False, True], ids=["for each connection", "for each request"])
def test_no_healthy_member_pauses_and_the_dead_one_s_keys_are_soon_at_work(per_request, spared):
    runs = [LostNodeRun(seed, per_request=per_request) for seed in SEEDS]
    seconds = sorted(run.failover_seconds(spared=spared) for run in runs)
    # By chance, a watch can be renewed just as the slices are granted, and lose many attempts in a row.
    assert LEASE_SECONDS / 2 < seconds[0] < seconds[-2] < limit(spared)
    assert seconds[-1] < limit(spared) + 2
    assert not spared or sum(run.dead_watches for run in runs) < FEW_DEAD_WATCHES
    assert not any(run.late_renewals or run.verdict().findings for run in runs)


@pytest.mark.parametrize("per_request", [False, True], ids=["for each connection", "for each request"])
def test_healthy_members_pause_if_heartbeats_are_not_hedged(monkeypatch, per_request):
    monkeypatch.setattr(HeartbeatScheduler, "hedge_at", lambda self: math.inf)
    runs = (LostNodeRun(seed, per_request=per_request) for seed in SEEDS)
    assert any(run.failover_seconds(spared=True) and run.late_renewals for run in runs)


def without_tokens(machine, now):
    budget = HedgeBudget()
    budget.tokens = 0
    return HedgedCall(budget, 0, now)


@pytest.mark.parametrize(
    "removal",
    [
        (WatchMonitor, "is_dead", lambda self, now: False),
        (MemberStateMachine, "new_call", without_tokens),
    ],
    ids=["a dead watch is noticed before it is behind", "the opening of a watch is hedged"],
)
def test_members_have_no_slice_watch_when_the_failover_begins_unless(monkeypatch, removal):
    monkeypatch.setattr(*removal)
    runs = [LostNodeRun(seed, per_request=True) for seed in SEEDS]
    for run in runs:
        run.failover_seconds(spared=True)
    assert sum(run.dead_watches for run in runs) > 2 * FEW_DEAD_WATCHES
