import pytest

from tests.support.model_ring import balanced, load_ring
from vnodeslice._api.kinds import (
    MAX_LISTED_PROBLEMS,
    MAX_TEXT_LENGTH,
    FailingKey,
    FailingWatch,
    MemberHealth,
    UnopenedSlice,
    Watches,
)
from vnodeslice_server.balancer.heartbeat.member_reports import MemberReports


def stored(model, name="a"):
    return model.member(name).obj.status.health


def test_the_first_problem_is_written_at_once_and_later_changes_every_15_seconds():
    model, written = balanced("a", slices=1), []
    for second in range(40):
        if model.report_health("a", failing_count=second + 1):
            written.append(second)
        model.now += 1
    assert written == [0, 15, 30]
    model.now += 5
    assert (model.report_health("a"), stored(model)) == ([True], None)


def test_nothing_is_written_for_an_absent_or_unchanged_report_or_while_all_is_well():
    model = balanced("a", slices=1)
    assert model.report_health("a") == model.report_health("a", queued=7) == []
    model.report_health("a", stalled="line\nbreak")
    model.now += 100
    assert model.status_writes("a") == model.report_health("a", stalled="line\nbreak") == []
    assert stored(model).stalled == "line\\nbreak"


def test_a_restarted_replica_keeps_the_limit():
    model = balanced("a", slices=1)
    model.report_health("a", backlog=True)
    model.reports.restart(model.now)
    assert model.report_health("a") == []


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("health_first", [True, False])
def test_load_and_health_share_the_writes_and_neither_starves(together, health_first):
    model, writes, changes = load_ring(1, 1), 0, {"load": set(), "health": set()}
    for second in range(150):
        model.now += 1
        health = {"health": MemberHealth(failing_count=second + 1)}
        due = model.reports.load_wanted_after(model.member("m0"), model.now - health_first) == 0
        load = {"load": model.load_report("m0", [1.0])} if due else {}
        for reported in [health | load] if together else [health, load] if health_first else [load, health]:
            writes += sum(model.commit(*model.status_writes("m0", **reported)))
        for name, seen in changes.items():
            seen.add(repr(getattr(model.member("m0").obj.status, name)))
    assert writes <= 150 / 15
    assert min(len(seen - {"None"}) for seen in changes.values()) >= (9 if together else 4)


def test_an_oversized_report_is_cut_down():
    model, long = balanced("a", slices=1), "\x1b" * 10_000
    model.report_health(
        "a",
        stalled=long,
        unopened_count=-5,
        failing_watches=[FailingWatch(resource=long, error=long)] * 99,
        failing=[FailingKey(key=long, controller=long, error=long)] * 99,
        queued=2**63 - 1,
        watches=Watches(fingerprint="\n" * 64, items=[long] * 99),
    )
    health = stored(model)
    texts = {health.stalled, health.failing_watches[0].error, health.failing[0].key, *health.watches.items}
    assert [(len(text), text.isprintable()) for text in texts] == [(MAX_TEXT_LENGTH, True)]
    lists = (health.failing_watches, health.failing, health.watches.items)
    assert set(map(len, lists)) == {MAX_LISTED_PROBLEMS}
    assert (health.unopened_count, health.failing_count, health.queued) == (0, 99, 10**9)
    assert len(health.watches.fingerprint) == 64


def test_only_slices_that_the_member_owns_in_the_reported_epoch_are_stored():
    model = balanced("a", "b", slices=4)
    reports = {"a": [], "b": []}
    for index, status in enumerate(model.statuses()):
        reports[status.owner.name].append((model.vslice(index).obj.metadata.name, status.epoch))
    mine, (name, epoch) = reports["a"]
    listed = [mine, mine, (name, epoch - 1), reports["b"][0], ("../x", epoch)]
    unopened = [UnopenedSlice(slice=name, epoch=epoch) for name, epoch in listed]
    assert model.report_health("a", unopened_count=3, unopened=unopened[2:], queued=1) == []
    model.report_health("a", unopened_count=5, unopened=unopened)
    assert (stored(model).unopened_count, stored(model).unopened) == (1, unopened[:1])


def test_past_the_budget_for_bytes_reports_keep_their_totals_and_lose_their_long_lists():
    model = load_ring(1, 64)
    full = MemberReports(model.cache, has_spare_bytes=lambda namespace: False)
    health = MemberHealth(
        failing=[FailingKey(key=f"k{number}") for number in range(9)],
        failing_watches=[FailingWatch(resource=f"r{number}") for number in range(9)],
    )
    model.commit(*model.status_writes("m0", full, health=health, load=model.load_report("m0", [1.0] * 64)))
    status = model.member("m0").obj.status
    assert (status.health.failing_count, len(status.health.failing), len(status.health.failing_watches)) == (
        9,
        1,
        1,
    )
    assert (status.load.cost, len(status.load.slices), status.load.truncated) == (64, 32, True)
    assert (model.reasons["Ready"], model.reasons["Degraded"]) == ("WatchFailing", "KeysFailing")
