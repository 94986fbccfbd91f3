"""`balanceBy: Load`, with the production planner and members that report given costs."""

import random
from collections import Counter

import pytest

from tests.support.model_ring import load_ring, run_with_load


def zipf(slices, seed, objects=1000):
    rng, costs = random.Random(seed), [0.0] * slices
    for rank in range(1, objects + 1):
        costs[rng.randrange(slices)] += 1 / rank
    return costs


def loads(model, costs):
    totals = Counter()
    for owner, cost in zip(model.owners(), costs, strict=True):
        totals[owner] += cost
    return totals


def heavier(model, name, factor):
    return [factor if owner == name else 1.0 for owner in model.owners()]


@pytest.mark.parametrize("members", [3, 5, 10])
@pytest.mark.parametrize("seed", range(5))
def test_zipf_costs_are_evened_out_by_few_moves_and_then_left_alone(members, seed):
    model, costs = load_ring(members, 256), zipf(256, seed)
    moves = run_with_load(model, costs, 90, noise=0.05)
    assert max(loads(model, costs).values()) <= 1.1 * max(sum(costs) / members, *costs)
    assert 0 < moves < 256 / 10
    assert run_with_load(model, costs, 300, noise=0.05) == 0
    assert model.reasons["Balanced"] == "Even"


def test_weights_are_respected():
    model, costs = load_ring(3, 256), zipf(256, 1)
    model.set_spec(model.member("m0"), weight=200)
    run_with_load(model, costs, 180)
    shares = {name: load / sum(costs) for name, load in loads(model, costs).items()}
    assert shares["m0"] <= 1.08 * 0.5
    assert max(shares["m1"], shares["m2"]) <= 1.08 * 0.25


def test_a_burst_moves_nothing_but_a_lasting_change_does():
    model = load_ring()
    even, skewed = [1.0] * 64, heavier(model, "m0", 3)
    assert (
        run_with_load(model, even, 60) + run_with_load(model, skewed, 30) + run_with_load(model, even, 120)
        == 0
    )
    assert run_with_load(model, skewed, 45) > 0


def test_a_small_difference_is_left_alone():
    model = load_ring(slices=256)
    assert run_with_load(model, heavier(model, "m0", 1.09), 300) == 0  # m0 is at 1.066 times the mean.
    assert run_with_load(model, heavier(model, "m0", 1.13), 300) > 0


def test_the_churn_budget_paces_the_moves():
    model = load_ring(slices=256)
    costs = heavier(model, "m0", 5)
    moves = [run_with_load(model, costs, 15) for _ in range(3)]
    assert moves == [0, 12, 0]
    assert model.reasons["Balanced"] == "ChurnBudget"
    assert model.plan().replan_at == model.now + 15
    run_with_load(model, costs, 180)
    assert max(loads(model, costs).values()) <= 1.08 * sum(costs) / 4


def test_joins_leaves_and_drains_wait_neither_for_reports_nor_for_the_budget():
    model, costs = load_ring(slices=256), [1.0] * 256
    run_with_load(model, costs, 30)
    model.join("new")
    model.settle()
    assert 49 <= model.counts()["new"] <= 53
    model.set_spec(model.member("m0"), weight=0)
    model.leave("m1")
    model.expire("m2")
    model.settle()
    assert model.counts().keys() == {"new", "m3"}
    assert abs(model.counts()["new"] - 128) <= 5


def test_a_returning_identity_gets_its_slices_back():
    model, costs = load_ring(), [1.0] * 64
    run_with_load(model, costs, 30)
    before = [owner == "m0" for owner in model.owners()]
    model.leave("m0")
    model.settle()
    model.join("again", identity="m0")
    model.settle()
    assert [owner == "again" for owner in model.owners()] == before


def test_a_slice_too_hot_for_any_member_is_named_and_gets_a_member_nearly_to_itself():
    model, costs = load_ring(), [1.0] * 64
    run_with_load(model, costs, 30)
    assert model.reasons["HotSlice"] == "AllFit"
    costs[7] = 50.0
    run_with_load(model, costs, 300)
    (hot,) = (condition for condition in model.status.conditions if condition.type == "HotSlice")
    assert (hot.status, "share: web-00007." in hot.message) == ("True", True)
    assert max(loads(model, costs).values()) <= 1.08 * 50
    model.set_spec(model.ring, balance_by="Count")
    assert "HotSlice" not in model.reasons


def test_an_idle_ring_is_balanced_by_its_objects():
    model = load_ring()
    objects = [int(100 * count) for count in heavier(model, "m0", 4)]
    run_with_load(model, [0.0] * 64, 300, objects=objects)
    assert max(loads(model, objects).values()) <= 1.08 * sum(objects) / 4


def test_pins_pausing_and_the_slice_limit_are_respected():
    model = load_ring(max_slices_per_member=18)
    costs = heavier(model, "m0", 5)
    pinned = [index for index, owner in enumerate(model.owners()) if owner == "m0"][:12]
    for index in pinned:
        model.set_spec(model.vslice(index), pinned_to="m0")
    model.set_spec(model.ring, paused=True)
    assert run_with_load(model, costs, 120) == 0
    assert model.reasons["Balanced"] == "Paused"
    model.set_spec(model.ring, paused=False)
    run_with_load(model, costs, 300)
    assert [index for index, owner in enumerate(model.owners()) if owner == "m0"] == pinned
    assert max(model.counts().values()) == 18
    model.set_spec(model.ring, max_slices_per_member=16)
    model.settle()
    assert set(model.counts().values()) == {16}


def test_a_new_planner_finds_the_reports_and_its_start_causes_no_move():
    model, costs = load_ring(5, 256), zipf(256, 0)
    run_with_load(model, costs, 120)
    model.views.restart(model.now)
    assert [model.view.costs.by_index[index].mean for index in range(256)] == costs
    assert model.settle() + run_with_load(model, costs, 120) == 0


def test_a_member_that_never_reports_only_delays_balancing():
    model = load_ring(slices=256)
    costs = heavier(model, "m0", 2)
    assert run_with_load(model, costs, 60, silent=["m3"]) == 0
    assert run_with_load(model, costs, 30, silent=["m3"]) > 0
