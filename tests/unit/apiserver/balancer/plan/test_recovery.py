"""How long a ring that has lost every owner waits before it grants its slices."""

from tests.support.model_ring import LEASE, balanced


def after_outage(*names, slices=6):
    model = balanced(*names, slices=slices)
    model.step(60)
    uids = {name: model.member(name).obj.metadata.uid for name in names}
    for name in names:
        model.expire(name)
    model.step()
    assert model.counts() == {None: slices}
    return model, lambda name: model.join(f"{name}2", identity=name, replaces=uids[name])


def test_survivors_that_return_over_four_seconds_apart_get_their_slices_back():
    model, rejoin = after_outage("a", "b")
    rejoin("a")
    model.step(4.5)
    assert model.counts() == {None: 6}
    rejoin("b")
    model.step(3)
    assert model.counts() == {"a2": 3, "b2": 3}


def test_a_survivor_waits_only_five_seconds_for_one_that_has_died():
    model, rejoin = after_outage("a", "b")
    rejoin("a")
    model.step(5)
    assert model.counts() == {"a2": 6}


def test_new_processes_do_not_wait_for_the_former_owners():
    model, _ = after_outage("a", "b")
    model.join("c")
    model.step(3)
    assert model.counts() == {"c": 6}


def test_a_stream_of_survivors_keeps_the_ring_from_working_for_at_most_a_lease():
    names = [f"m{number}x" for number in range(2 * LEASE)]
    model, rejoin = after_outage(*names, slices=len(names))
    for name in names[:LEASE]:
        assert model.counts().keys() == {None}
        rejoin(name)
        model.step(1)
    assert None not in model.counts()
