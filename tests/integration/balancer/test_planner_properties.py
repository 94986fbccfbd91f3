"""Properties of the planner over random histories. They need no binary, but take seconds."""

import math
from fractions import Fraction

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.model_ring import balanced, load_ring, run_with_load

seeded = settings(derandomize=True, deadline=None, max_examples=150)
weights = st.sampled_from([0, 1, 50, 100, 100, 100, 250])
changes = st.lists(
    st.tuples(
        st.sampled_from(["join", "join", "leave", "expire", "change weight"]), st.integers(0, 99), weights
    ),
    min_size=1,
    max_size=12,
)


def change(model, number, what, pick, weight):
    names = [member.obj.metadata.name for member in model.view.members.values()]
    if what == "join" or not names:
        model.join(f"m{number}", weight=weight)
    elif what == "change weight":
        model.set_spec(model.member(names[pick % len(names)]), weight=weight)
    else:
        getattr(model, what)(names[pick % len(names)])


def exact_shares(model):
    active = [m.obj for m in model.view.members.values() if m.obj.status.phase == "Active"]
    total = sum(member.spec.weight for member in active)
    slices = model.ring.obj.spec.slices
    return {m.metadata.name: Fraction(slices * m.spec.weight, total) for m in active} if total else {}


def fewest_grants(counts, wanted, slices):
    """Return the number of slices minus the most that could stay with their owners."""
    spare = slices - sum(map(math.floor, wanted.values()))
    can_keep_extra = sum(
        counts.get(name, 0) > share and share.denominator > 1 for name, share in wanted.items()
    )
    kept = sum(min(counts.get(name, 0), math.floor(share)) for name, share in wanted.items())
    return slices - kept - min(spare, can_keep_extra)


def assert_even(model, wanted):
    counts = model.counts()
    assert set(counts) <= set(wanted)
    for name, share in wanted.items():
        assert math.floor(share) <= counts.get(name, 0) <= math.ceil(share)


@seeded
@given(st.integers(1, 70), changes)
def test_after_each_change_the_ring_is_balanced_with_the_fewest_moves(slices, history):
    model = balanced(slices=slices)
    for number, step in enumerate(history):
        before = model.counts()
        change(model, number, *step)
        wanted = exact_shares(model)
        grants = model.settle()
        if wanted:
            assert_even(model, wanted)
            assert grants == fewest_grants(before, wanted, slices)
            assert (model.reasons["Ready"], model.reasons["Balanced"]) == ("AllOwned", "Even")


@seeded
@given(st.integers(1, 40), changes, st.data())
def test_the_ring_ends_balanced_despite_changes_in_the_middle_of_moves(slices, history, data):
    model = balanced(slices=slices)
    for number, step in enumerate(history):
        change(model, number, *step)
        for _ in range(data.draw(st.integers(0, 2))):
            model.step(data.draw(st.sampled_from([0, 0.5, 4])))
            if data.draw(st.booleans()):
                model.advance_moves()
    model.join("last")
    model.settle()
    assert_even(model, exact_shares(model))
    assert model.phases() == {"Active": slices}
    assert all(member.obj.status.phase == "Active" for member in model.view.members.values())


@seeded
@given(
    st.integers(1, 30), changes, st.integers(1, 12), st.dictionaries(st.integers(0, 29), st.integers(0, 5))
)
def test_pins_and_the_cap_hold_together(slices, history, cap, pins):
    model = balanced(slices=slices, max_slices_per_member=cap)
    pins = {index: f"m{number}" for index, number in pins.items() if index < slices}
    for index, identity in pins.items():
        model.set_spec(model.vslice(index), pinned_to=identity)
    for number, (what, pick, weight) in enumerate(history):
        change(model, number, what, pick, weight or 1)
        model.settle()
        owners, eligible = model.owners(), exact_shares(model)
        assert owners.count(None) == max(0, slices - cap * len(eligible))
        if None not in owners:
            for name in eligible:
                pinned = [index for index, identity in pins.items() if identity == name]
                assert owners.count(name) <= cap
                assert sum(owners[index] == name for index in pinned) == min(cap, len(pinned))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    costs=st.lists(st.sampled_from([0, 1e-9, 0.1, 1, 1, 3, 40, 1e12]), min_size=1, max_size=24),
    weights=st.lists(st.sampled_from([0, 1, 100, 100, 250, 1_000_000]), min_size=1, max_size=5),
    cap=st.none() | st.integers(1, 24),
    pins=st.dictionaries(st.integers(0, 23), st.sampled_from(["m0", "w0", "w1", "absent"]), max_size=4),
)
def test_whatever_the_costs_moves_stop_and_every_slice_that_fits_is_owned(costs, weights, cap, pins):
    model = load_ring(1, len(costs))
    run_with_load(model, costs, 30)
    for number, weight in enumerate(weights):
        model.join(f"w{number}", weight=weight)
    for index, identity in pins.items():
        model.set_spec(model.vslice(index % len(costs)), pinned_to=identity)
    model.set_spec(model.ring, max_slices_per_member=cap)
    run_with_load(model, costs, 450)
    assert run_with_load(model, costs, 90) == 0
    counts = model.counts()
    assert None not in counts
    assert not [number for number, weight in enumerate(weights) if not weight and f"w{number}" in counts]
    if cap and cap * (1 + sum(map(bool, weights))) >= len(costs):
        assert max(counts.values()) <= cap
