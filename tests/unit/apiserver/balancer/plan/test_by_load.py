"""`balanceBy: Load`, with the production planner and members that report what they are told to."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.model_ring import balanced
from vnodeslice._api.kinds import MAX_LISTED_SLICES, LoadReport
from vnodeslice_server.balancer.heartbeat.load_reports import LoadReports, problem_with
from vnodeslice_server.registry.members import MEMBERS


def ring(members=4, slices=64, **spec):
    return balanced(*(f"m{number}" for number in range(members)), slices=slices, balance_by="Load", **spec)


def zipf(slices, seed, objects=1000):
    rng, costs = random.Random(seed), [0.0] * slices
    for rank in range(1, objects + 1):
        costs[rng.randrange(slices)] += 1 / rank
    return costs


def run(world, costs, seconds, *, noise=0.0, objects=None, silent=()):
    """Members report every 15 s. Returns the number of moves."""
    before, rng = world.grants, random.Random(world.now)
    for _ in range(seconds // 15):
        world.step(15)
        measured = [cost * rng.uniform(1 - noise, 1 + noise) for cost in costs]
        for name in [member.obj.metadata.name for member in world.cache[MEMBERS.stored]]:
            if name not in silent:
                world.report_load(name, world.load_report(name, measured, objects))
        world.step()
        while world.advance_moves():
            world.step()
    return world.grants - before


def loads(world, costs):
    totals = Counter()
    for owner, cost in zip(world.owners(), costs, strict=True):
        totals[owner] += cost
    return totals


def heavier(world, name, factor):
    return [factor if owner == name else 1.0 for owner in world.owners()]


@pytest.mark.parametrize("members", [3, 5, 10])
@pytest.mark.parametrize("seed", range(5))
def test_zipf_costs_are_evened_out_by_few_moves_and_then_left_alone(members, seed):
    world, costs = ring(members, 256), zipf(256, seed)
    moves = run(world, costs, 90, noise=0.05)
    assert max(loads(world, costs).values()) <= 1.1 * max(sum(costs) / members, *costs)
    assert 0 < moves < 256 / 10
    assert run(world, costs, 300, noise=0.05) == 0
    assert world.reasons["Balanced"] == "Even"


def test_weights_are_respected():
    world, costs = ring(3, 256), zipf(256, 1)
    world.set_spec(world.member("m0"), weight=200)
    run(world, costs, 180)
    shares = {name: load / sum(costs) for name, load in loads(world, costs).items()}
    assert shares["m0"] <= 1.08 * 0.5
    assert max(shares["m1"], shares["m2"]) <= 1.08 * 0.25


def test_a_burst_moves_nothing_but_a_lasting_change_does():
    world = ring()
    even, skewed = [1.0] * 64, heavier(world, "m0", 3)
    assert run(world, even, 60) + run(world, skewed, 30) + run(world, even, 120) == 0
    assert run(world, skewed, 45) > 0


def test_a_small_difference_is_left_alone():
    world = ring(slices=256)
    assert run(world, heavier(world, "m0", 1.09), 300) == 0  # 1.066 times the mean
    assert run(world, heavier(world, "m0", 1.13), 300) > 0


def test_the_churn_budget_paces_the_moves():
    world = ring(slices=256)
    costs = heavier(world, "m0", 5)
    moves = [run(world, costs, 15) for _ in range(3)]
    assert moves == [0, 12, 0]
    assert world.reasons["Balanced"] == "ChurnBudget"
    assert world.plan().replan_at == world.now + 15
    run(world, costs, 180)
    assert max(loads(world, costs).values()) <= 1.08 * sum(costs) / 4


def test_joins_leaves_and_drains_wait_neither_for_reports_nor_for_the_budget():
    world, costs = ring(slices=256), [1.0] * 256
    run(world, costs, 30)
    world.join("new")
    world.settle()
    assert 49 <= world.counts()["new"] <= 53
    world.set_spec(world.member("m0"), weight=0)
    world.leave("m1")
    world.expire("m2")
    world.settle()
    assert world.counts().keys() == {"new", "m3"}
    assert abs(world.counts()["new"] - 128) <= 5


def test_a_returning_identity_gets_its_slices_back():
    world, costs = ring(), [1.0] * 64
    run(world, costs, 30)
    before = [owner == "m0" for owner in world.owners()]
    world.leave("m0")
    world.settle()
    world.join("again", identity="m0")
    world.settle()
    assert [owner == "again" for owner in world.owners()] == before


def test_a_slice_too_hot_for_any_member_is_named_and_gets_a_member_nearly_to_itself():
    world, costs = ring(), [1.0] * 64
    run(world, costs, 30)
    assert world.reasons["HotSlice"] == "AllFit"
    costs[7] = 50.0
    run(world, costs, 300)
    (hot,) = (condition for condition in world.status.conditions if condition.type == "HotSlice")
    assert (hot.status, "share: web-00007." in hot.message) == ("True", True)
    assert max(loads(world, costs).values()) <= 1.08 * 50
    world.set_spec(world.ring, balance_by="Count")
    assert "HotSlice" not in world.reasons


def test_an_idle_ring_is_balanced_by_its_objects():
    world = ring()
    objects = [int(100 * count) for count in heavier(world, "m0", 4)]
    run(world, [0.0] * 64, 300, objects=objects)
    assert max(loads(world, objects).values()) <= 1.08 * sum(objects) / 4


def test_pins_pause_and_the_cap_hold():
    world = ring(max_slices_per_member=18)
    costs = heavier(world, "m0", 5)
    pinned = [index for index, owner in enumerate(world.owners()) if owner == "m0"][:12]
    for index in pinned:
        world.set_spec(world.vslice(index), pinned_to="m0")
    world.set_spec(world.ring, paused=True)
    assert run(world, costs, 120) == 0
    assert world.reasons["Balanced"] == "Paused"
    world.set_spec(world.ring, paused=False)
    run(world, costs, 300)
    assert [index for index, owner in enumerate(world.owners()) if owner == "m0"] == pinned
    assert max(world.counts().values()) == 18
    world.set_spec(world.ring, max_slices_per_member=16)
    world.settle()
    assert set(world.counts().values()) == {16}


def test_a_new_planner_finds_the_reports_and_moves_nothing_for_having_taken_office():
    world, costs = ring(5, 256), zipf(256, 0)
    run(world, costs, 120)
    world.views.restart(world.now)
    assert [world.view.costs.by_index[index].mean for index in range(256)] == costs
    assert world.settle() + run(world, costs, 120) == 0


def test_a_member_that_never_reports_only_delays_balancing():
    world = ring(slices=256)
    costs = heavier(world, "m0", 2)
    assert run(world, costs, 60, silent=["m3"]) == 0
    assert run(world, costs, 30, silent=["m3"]) > 0


def test_a_member_is_written_once_in_15_seconds_whichever_replica_takes_its_reports():
    world = ring(1, 4)
    other = LoadReports(world.cache)
    world.cache.observers.append(other)
    report, written = world.load_report("m0", [1.0] * 4), []
    for second in range(50):
        world.now += 1
        replica = (world.loads, other)[second % 2]
        if any(world.commit(*replica.writes_for(report, world.member("m0"), world.now, world.as_of))):
            written.append(second)
    assert written == [0, 15, 30, 45]
    stale, world.now = world.member("m0"), world.now + 15
    writes = [
        replica.writes_for(report, stale, world.now, world.as_of)[0] for replica in (world.loads, other)
    ]
    assert world.commit(*writes) == [True, False]
    other.restart(world.now)
    assert other.wanted_after(world.member("m0"), world.now + 0.5) == 15


def test_a_ring_that_balances_by_count_takes_no_report_and_clears_the_last():
    world = ring(1, 4)
    report = world.load_report("m0", [1.0] * 4)
    world.report_load("m0", report)
    world.set_spec(world.ring, balance_by="Count")
    world.now += 15
    assert world.loads.wanted_after(world.member("m0"), world.now) is None
    assert world.report_load("m0", None) == [True]
    world.now += 15
    assert (world.report_load("m0", report), world.member("m0").obj.status.load) == ([], None)


def test_only_what_the_member_owns_in_that_epoch_counts():
    world = ring(2, 4)
    (mine, stale), foreign = world.load_report("m0", [1.0] * 4).slices, world.load_report("m1", [9.0] * 4)
    slices = [mine, replace(stale, epoch=stale.epoch - 1), *foreign.slices, replace(mine, slice="../x")]
    world.report_load("m0", LoadReport(cost=99, slices=slices))
    load = world.member("m0").obj.status.load
    assert (load.cost, [each.index for each in load.slices]) == (1.0, [world.owners().index("m0")])


@pytest.mark.parametrize("figure", [-1, float("inf"), float("nan"), 1e13])
def test_a_report_with_a_bad_figure_is_ignored(figure):
    world = ring(1, 1)
    good = world.load_report("m0", [1.0])
    for bad, field in (
        (replace(good, busy=figure), "spec.load.busy"),
        (world.load_report("m0", [1.0], [figure]), "spec.load.slices[0].objects"),
        (replace(good, slices=[replace(good.slices[0], cost=figure)]), "spec.load.slices[0].cost"),
    ):
        assert problem_with(bad).startswith(field)
        assert world.report_load("m0", bad) == []


def test_slices_beyond_the_listed_ones_share_the_rest():
    world = ring(1, MAX_LISTED_SLICES + 10)
    whole = world.load_report("m0", [2.0] * MAX_LISTED_SLICES + [0.5] * 10)
    assert "more than 512" in problem_with(whole)
    world.report_load("m0", replace(whole, slices=whole.slices[:MAX_LISTED_SLICES]))
    assert Counter(cost.mean for cost in world.view.costs.by_index.values()) == {2.0: 512, 0.5: 10}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    costs=st.lists(st.sampled_from([0, 1e-9, 0.1, 1, 1, 3, 40, 1e12]), min_size=1, max_size=24),
    weights=st.lists(st.sampled_from([0, 1, 100, 100, 250, 1_000_000]), min_size=1, max_size=5),
    cap=st.none() | st.integers(1, 24),
    pins=st.dictionaries(st.integers(0, 23), st.sampled_from(["m0", "w0", "w1", "absent"]), max_size=4),
)
def test_whatever_the_costs_it_comes_to_rest_with_every_slice_owned_that_fits(costs, weights, cap, pins):
    world = ring(1, len(costs))
    run(world, costs, 30)
    for number, weight in enumerate(weights):
        world.join(f"w{number}", weight=weight)
    for index, identity in pins.items():
        world.set_spec(world.vslice(index % len(costs)), pinned_to=identity)
    world.set_spec(world.ring, max_slices_per_member=cap)
    run(world, costs, 450)
    assert run(world, costs, 90) == 0
    counts = world.counts()
    assert None not in counts
    assert not [number for number, weight in enumerate(weights) if not weight and f"w{number}" in counts]
    if cap and cap * (1 + sum(map(bool, weights))) >= len(costs):
        assert max(counts.values()) <= cap
