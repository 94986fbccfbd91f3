from collections import Counter

import pytest
from msgspec.structs import replace

from tests.support.model_ring import load_ring
from vnodeslice._api.kinds import MAX_LISTED_SLICES, LoadReport
from vnodeslice_server.balancer.heartbeat.load_reports import problem_with
from vnodeslice_server.balancer.heartbeat.member_reports import MemberReports


def test_a_member_is_written_once_in_15_seconds_whichever_replica_receives_its_reports():
    model = load_ring(1, 4)
    other = MemberReports(model.cache)
    model.cache.observers.append(other)
    report, written = model.load_report("m0", [1.0] * 4), []
    for second in range(50):
        model.now += 1
        replica = (model.reports, other)[second % 2]
        if any(model.commit(*model.status_writes("m0", replica, load=report))):
            written.append(second)
    assert written == [0, 15, 30, 45]
    model.now += 15
    writes = [model.status_writes("m0", replica, load=report)[0] for replica in (model.reports, other)]
    assert model.commit(*writes) == [True, False]
    other.restart(model.now)
    assert other.load_wanted_after(model.member("m0"), model.now + 0.5) == 15


def test_a_ring_that_balances_by_count_takes_no_report_and_clears_the_last():
    model = load_ring(1, 4)
    report = model.load_report("m0", [1.0] * 4)
    model.report_load("m0", report)
    model.set_spec(model.ring, balance_by="Count")
    model.now += 15
    assert model.reports.load_wanted_after(model.member("m0"), model.now) is None
    assert model.report_load("m0", None) == [True]
    model.now += 15
    assert (model.report_load("m0", report), model.member("m0").obj.status.load) == ([], None)


def test_only_slices_that_the_member_owns_in_the_reported_epoch_count():
    model = load_ring(2, 4)
    (mine, stale), foreign = model.load_report("m0", [1.0] * 4).slices, model.load_report("m1", [9.0] * 4)
    slices = [mine, replace(stale, epoch=stale.epoch - 1), *foreign.slices, replace(mine, slice="../x")]
    model.report_load("m0", LoadReport(cost=99, slices=slices))
    load = model.member("m0").obj.status.load
    assert (load.cost, [each.index for each in load.slices]) == (1.0, [model.owners().index("m0")])


@pytest.mark.parametrize("figure", [-1, float("inf"), float("nan"), 1e13])
def test_a_report_with_an_invalid_number_is_ignored(figure):
    model = load_ring(1, 1)
    good = model.load_report("m0", [1.0])
    for bad, field in (
        (replace(good, busy=figure), "spec.load.busy"),
        (model.load_report("m0", [1.0], [figure]), "spec.load.slices[0].objects"),
        (replace(good, slices=[replace(good.slices[0], cost=figure)]), "spec.load.slices[0].cost"),
    ):
        assert problem_with(bad).startswith(field)
        assert model.report_load("m0", bad) == []


def test_slices_that_a_report_does_not_list_share_its_remaining_cost():
    model = load_ring(1, MAX_LISTED_SLICES + 10)
    whole = model.load_report("m0", [2.0] * MAX_LISTED_SLICES + [0.5] * 10)
    assert "more than 512" in problem_with(whole)
    model.report_load("m0", replace(whole, slices=whole.slices[:MAX_LISTED_SLICES]))
    assert Counter(cost.mean for cost in model.view.costs.by_index.values()) == {2.0: 512, 0.5: 10}
