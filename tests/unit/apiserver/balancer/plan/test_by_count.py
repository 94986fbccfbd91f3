import math
from fractions import Fraction

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.model_ring import ModelRing, balanced
from vnodeslice_server.balancer.plan.shares import Demand, shares

seeded = settings(derandomize=True, deadline=None, max_examples=150)
weights = st.sampled_from([0, 1, 50, 100, 100, 100, 250])
changes = st.lists(
    st.tuples(st.sampled_from(["join", "join", "leave", "expire", "reweigh"]), st.integers(0, 99), weights),
    min_size=1,
    max_size=12,
)


def change(world, number, what, pick, weight):
    names = [member.obj.metadata.name for member in world.view.members.values()]
    if what == "join" or not names:
        world.join(f"m{number}", weight=weight)
    elif what == "reweigh":
        world.set_spec(world.member(names[pick % len(names)]), weight=weight)
    else:
        getattr(world, what)(names[pick % len(names)])


def exact_shares(world):
    active = [m.obj for m in world.view.members.values() if m.obj.status.phase == "Active"]
    total = sum(member.spec.weight for member in active)
    slices = world.ring.obj.spec.slices
    return {m.metadata.name: Fraction(slices * m.spec.weight, total) for m in active} if total else {}


def fewest_grants(counts, wanted, slices):
    """All slices but the most that could stay where they are."""
    spare = slices - sum(map(math.floor, wanted.values()))
    can_keep_extra = sum(
        counts.get(name, 0) > share and share.denominator > 1 for name, share in wanted.items()
    )
    kept = sum(min(counts.get(name, 0), math.floor(share)) for name, share in wanted.items())
    return slices - kept - min(spare, can_keep_extra)


def assert_even(world, wanted):
    counts = world.counts()
    assert set(counts) <= set(wanted)
    for name, share in wanted.items():
        assert math.floor(share) <= counts.get(name, 0) <= math.ceil(share)


@seeded
@given(st.integers(1, 70), changes)
def test_each_change_ends_even_after_the_fewest_moves(slices, history):
    world = balanced(slices=slices)
    for number, step in enumerate(history):
        before = world.counts()
        change(world, number, *step)
        wanted = exact_shares(world)
        grants = world.settle()
        if wanted:
            assert_even(world, wanted)
            assert grants == fewest_grants(before, wanted, slices)
            assert world.reasons == {"Ready": "AllOwned", "Balanced": "Even"}


@seeded
@given(st.integers(1, 40), changes, st.data())
def test_changes_in_the_middle_of_moves_still_end_even(slices, history, data):
    world = balanced(slices=slices)
    for number, step in enumerate(history):
        change(world, number, *step)
        for _ in range(data.draw(st.integers(0, 2))):
            world.step(data.draw(st.sampled_from([0, 0.5, 4])))
            if data.draw(st.booleans()):
                world.advance_moves()
    world.join("last")
    world.settle()
    assert_even(world, exact_shares(world))
    assert world.phases() == {"Active": slices}
    assert all(member.obj.status.phase == "Active" for member in world.view.members.values())


@seeded
@given(
    st.integers(1, 30), changes, st.integers(1, 12), st.dictionaries(st.integers(0, 29), st.integers(0, 5))
)
def test_pins_and_the_cap_hold_together(slices, history, cap, pins):
    world = balanced(slices=slices, max_slices_per_member=cap)
    pins = {index: f"m{number}" for index, number in pins.items() if index < slices}
    for index, identity in pins.items():
        world.set_spec(world.vslice(index), pinned_to=identity)
    for number, (what, pick, weight) in enumerate(history):
        change(world, number, what, pick, weight or 1)
        world.settle()
        owners, takers = world.owners(), exact_shares(world)
        assert owners.count(None) == max(0, slices - cap * len(takers))
        if None not in owners:
            for name in takers:
                pinned = [index for index, identity in pins.items() if identity == name]
                assert owners.count(name) <= cap
                assert sum(owners[index] == name for index in pinned) == min(cap, len(pinned))


@seeded
@given(
    st.integers(0, 500),
    st.lists(
        st.tuples(st.integers(1, 300), st.integers(0, 200), st.integers(0, 40), st.integers(0, 200)),
        max_size=9,
    ),
)
def test_shares_keep_their_bounds_and_leave_nothing_that_fits(extra, rows):
    claims = [Demand(weight, held, least, least + room) for weight, held, least, room in rows]
    total = extra + sum(claim.minimum for claim in claims)
    result = shares(total, claims)
    assert all(claim.minimum <= share <= claim.maximum for claim, share in zip(claims, result, strict=True))
    assert sum(result) == min(total, sum(claim.maximum for claim in claims))


def test_a_large_ring_is_made_and_granted_in_bounded_plans():
    world = ModelRing(slices=3000, settle_seconds=0)
    world.join("a", "b", "c")
    assert len(world.plan().writes) == 1024
    world.step()
    assert world.counts() == {"a": 1000, "b": 1000, "c": 1000}
