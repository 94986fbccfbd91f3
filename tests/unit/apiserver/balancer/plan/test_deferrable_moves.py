"""A move that is only for balance or a pin waits for the owner's work, and never evicts the owner."""

import pytest

from tests.support.model_ring import LEASE, ModelRing, deferring, run_with_load, warming


def draining(model):
    return {index: each.obj.status.deferrable for index, each in model.view.moving.items()}


def time_out(model):
    """Let the current moves time out, and report ready for those that replace them."""
    model.step(model.ring.obj.spec.balance_timeout_seconds)
    model.report("b", ready=list(model.view.moving.values()))


def test_a_member_that_does_not_defer_gets_an_ordinary_drain():
    model, index = warming()
    model.report("b", ready=[model.vslice(index)])
    assert draining(model) == {index: False}


def test_a_leaving_owner_s_move_is_not_deferrable():
    model = deferring(slices=2)
    model.settle()
    model.leave("a")
    model.step()
    model.report("b", ready=list(model.view.moving.values()))
    assert list(draining(model).values()) == [False]


def test_the_owner_is_not_evicted_and_its_release_completes_the_move():
    model = deferring()
    model.step(599)
    assert (model.member("a").obj.status.phase, draining(model)) == ("Active", {3: True, 2: True})
    assert model.settle() == 2
    assert not any(status.deferrable for status in model.statuses())


def test_balanced_names_the_slices_after_five_seconds():
    model = deferring()
    assert (model.reasons["Balanced"], model.plan().replan_at) == ("Moving", model.now + 5)
    model.step(5)
    assert (model.reasons["Ready"], model.reasons["Balanced"]) == ("AllOwned", "WaitingForWork")
    assert "web-00002, web-00003." in model.condition("Balanced").message


def test_a_timeout_keeps_the_epoch_backs_nobody_off_and_picks_other_slices():
    model = deferring()
    epochs = [status.epoch for status in model.statuses()]
    time_out(model)
    assert draining(model) == {0: True, 1: True}
    assert [(each.phase, each.target, each.deferrable) for each in model.statuses()[2:]] == [
        ("Active", None, False)
    ] * 2
    assert ([status.epoch for status in model.statuses()], model.view.backoffs) == (epochs, {})


def test_busy_slices_are_used_last_and_take_turns():
    model, tried = deferring(slices=3), []
    for _ in range(6):
        tried += draining(model)
        time_out(model)
    assert sorted(tried[:3]) == [0, 1, 2]
    assert tried[3:] == tried[:3]
    model.settle()
    assert len(model.view.busy) == 2, "the slice that has moved is no longer busy"


@pytest.mark.parametrize("balance_by", ["Count", "Load"])
@pytest.mark.parametrize("why", ["pin", "weight"])
def test_a_move_that_no_other_can_replace_is_tried_again(why, balance_by):
    model = deferring(slices=2, balance_by=balance_by)
    model.settle()
    run_with_load(model, [1.0, 1.0], 30)
    index = model.owners().index("a")
    if why == "pin":
        model.set_spec(model.vslice(index), pinned_to="b")
    else:
        model.set_spec(model.member("a"), weight=0)
    model.step()
    model.report("b", ready=[model.vslice(index)])
    time_out(model)
    assert (index in model.view.busy, draining(model)[index]) == (True, True)


def test_balancing_by_load_prefers_other_slices_and_then_tries_busy_ones():
    model = ModelRing(slices=4, balance_by="Load")
    model.join("a", defers_moves=True)
    model.settle()
    run_with_load(model, [1.0] * 4, 30)
    model.join("b")
    model.step(1)
    model.report("b", ready=list(model.view.moving.values()))
    first = set(draining(model))
    time_out(model)
    assert (len(first), set(draining(model))) == (2, {0, 1, 2, 3} - first)
    time_out(model)
    assert len(draining(model)) == 2


@pytest.mark.parametrize("end", [ModelRing.expire, ModelRing.leave])
def test_the_move_is_called_off_when_its_target_goes(end):
    model = deferring()
    end(model, "b")
    model.step()
    assert (model.phases(), model.counts(), model.view.busy) == ({"Active": 4}, {"a": 4}, {})


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.set_spec(model.ring, paused=True),
        lambda model: model.set_spec(model.member("b"), weight=0),
        lambda model: model.set_spec(model.vslice(1), pinned_to="a"),
    ],
)
def test_a_waiting_move_that_is_no_longer_wanted_is_called_off(change):
    model = deferring(slices=2)
    change(model)
    model.step(5)
    assert model.vslice(1).obj.status.phase == "Active"


def test_a_release_that_crosses_the_call_off_backs_nobody_off():
    model = deferring(slices=2)
    closed = model.vslice(1)
    model.step(600)
    assert model.report("a", released=[closed]) == [True]
    assert (model.vslice(1).obj.status.phase, model.view.backoffs) == ("Pending", {})


@pytest.mark.parametrize("end", [lambda model: model.leave("a"), ModelRing.delete_ring])
def test_the_drain_timeout_starts_when_the_owner_must_leave(end):
    model = deferring(slices=2)
    model.step(100)
    end(model)
    model.step()
    assert draining(model)[1] is False
    model.step(30 + LEASE - 1)
    assert model.member("a").obj.status.phase == "Leaving"
    model.step(1)
    assert model.member("a").obj.status.phase == "Evicted"


def test_a_dead_owner_s_slice_goes_to_its_target_and_is_no_longer_deferrable():
    model = deferring(slices=2)
    model.step(LEASE)
    model.expire("a")
    model.step()
    assert [(each.owner.name, each.deferrable) for each in model.statuses()] == [("b", False)] * 2
