"""What a member measures for `balanceBy: Load`, and when it reports that."""

import pytest

from tests.support.slices import A, B, entry, joined, run_list, vslice
from vnodeslice._api.kinds import MAX_LISTED_SLICES
from vnodeslice._informer.store import InformerStore
from vnodeslice._membership.load_meter import LoadMeter


@pytest.fixture
def member():
    """This member has owned two slices since time 0. At 100 it is asked for a report that is due at 120."""
    member = joined(owning=[0, 1])
    member.gate.meter.schedule(20, 100)
    return member


def work(member, span, start, end, *charges, **options):
    hold = member.gate.hold(span.start, start, **options)
    for cost in charges:
        hold.usage.charge(cost)
    member.gate.end(hold, end)


def report(member, now=120):
    member.gate.meter.due_at = now
    member.advance(now)
    return member.reports().load


def costs(load):
    return {each.slice: each.cost for each in load.slices}


def test_busy_time_is_a_rate_since_the_last_report(member):
    work(member, A, 101, 105)
    work(member, A, 103, 109)
    work(member, B, 110, 111)
    load = report(member)
    assert (costs(load), load.cost, load.busy, load.workers) == ({"s0": 0.5, "s1": 0.05}, 0.55, 0.55, 1)
    assert report(member, 140).cost == 0


def test_work_that_outlasts_a_report_counts_in_each(member):
    hold = member.gate.hold(A.start, 110)
    assert costs(report(member))["s0"] == 0.5
    assert costs(report(member, 140))["s0"] == 1
    member.gate.end(hold, 145)
    assert costs(report(member, 160))["s0"] == 0.25


def test_a_charge_replaces_the_measured_cost_but_not_the_busy_time(member):
    work(member, A, 100, 110, 30, 10)
    work(member, B, 100, 110, 0)
    load = report(member)
    assert (costs(load), load.busy) == ({"s0": 2, "s1": 0}, 1)


def test_a_singleton_costs_only_what_it_charges(member):
    work(member, A, 100, 120, daemon=True)
    work(member, B, 100, 120, 5, daemon=True)
    load = report(member)
    assert (costs(load), load.busy) == ({"s0": 0, "s1": 0.25}, 0)


def test_a_new_slice_s_first_pass_and_a_closed_slice_do_not_count():
    member = joined(owning=[1])
    member.gate.meter.schedule(0, 100)
    for index, now in ((0, 105), (2, 112)):
        member.observe(vslice(index), now)
        member.advance(now)
    work(member, A, 105, 111)
    member.observe(vslice(1, "Draining"), 113)
    assert costs(report(member)) == {"s0": 0.1}


def test_objects_are_counted(member):
    store = InformerStore()
    member.add_store(store, 100, late=True)
    run_list(store, 103, 9, entry("a", 1), entry("b", 2), entry("c", 3, B))
    assert [(each.slice, each.objects) for each in report(member).slices] == [("s0", 2), ("s1", 1)]


def test_load_is_reported_only_when_requested_and_after_a_full_interval():
    member = joined(owning=[0])
    member.advance(500)
    assert member.reports().load is None
    member.gate.meter.schedule(0, 500)
    assert member.gate.meter.due_at == 515
    member.gate.meter.schedule(None, 501)
    member.advance(600)
    assert member.reports().load is None


def test_only_the_most_expensive_slices_are_listed():
    meter = LoadMeter()
    meter.schedule(0, 0)
    for number in range(600):
        meter.open(f"s{number}", 1, -5)
        usage = meter.begin(f"s{number}", 1, timed=True)
        usage.charge(10 * number)
        meter.end(usage, 1)
    load = meter.report(10, lambda name: 2)
    assert sorted(costs(load).values()) == list(range(600 - MAX_LISTED_SLICES, 600))
    assert (load.cost, load.objects) == (sum(range(600)), 1200)


def test_a_report_with_the_same_figures_as_the_last_is_still_sent(member):
    """Otherwise the planner's mean would never come down to the cost of a member that has gone idle."""
    first = report(member, 120), member.reports()
    second = report(member, 140), member.reports()
    assert first[0] == second[0]
    assert first[1] != second[1]  # Only reports that differ are passed to the heartbeat scheduler.
