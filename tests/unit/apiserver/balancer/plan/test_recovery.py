"""How long a ring that has lost every owner waits before it grants its slices."""

import pytest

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


def test_survivors_that_return_over_four_seconds_apart_get_only_their_own_slices_back_at_once():
    model, rejoin = after_outage("a", "b")
    rejoin("a")
    model.step()
    assert model.counts() == {"a2": 3, None: 3}
    model.step(4.5)
    assert model.counts() == {"a2": 3, None: 3}
    rejoin("b")
    model.step()
    assert model.counts() == {"a2": 3, "b2": 3}


def test_a_restarted_process_waits_although_it_has_a_former_owner_s_identity():
    model, rejoin = after_outage("a", "b", "c")
    model.join("b2", identity="b")
    rejoin("a")
    model.step(1)
    assert model.counts() == {"a2": 2, None: 4}


def test_failover_does_not_wait_for_joins_once_the_ring_has_recovered():
    model, rejoin = after_outage("a", "b")
    rejoin("a")
    rejoin("b")
    model.step(60)
    model.join("c")
    model.expire("a2")
    model.step()
    assert None not in model.counts()
    assert "a2" not in model.counts()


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


def test_a_stream_of_survivors_keeps_the_absent_ones_slices_waiting_for_at_most_a_lease():
    names = [f"m{number}x" for number in range(2 * LEASE)]
    model, rejoin = after_outage(*names, slices=len(names))
    for name in names[:LEASE]:
        assert None in model.counts()
        rejoin(name)
        model.step(1)
    assert None not in model.counts()


@pytest.mark.parametrize(("gap", "after_one"), [(0.5, {"d2": 2, None: 6}), (LEASE, {"d2": 8})])
def test_slices_do_not_return_to_an_owner_that_was_already_dead_when_they_failed_over(gap, after_one):
    model = balanced(*"abcd", slices=8)
    model.step(60)
    uid = model.member("d").obj.metadata.uid
    for name in "abcd":
        model.expire(name)
        model.step()
        model.step(gap)
    model.join("d2", identity="d", replaces=uid)
    model.step()
    assert model.counts() == after_one
