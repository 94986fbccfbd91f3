"""The guards that make a write from a stale plan harmless."""

from tests.support.model_ring import ModelRing, balanced


def test_a_grant_is_refused_once_its_new_owner_is_leaving_or_gone():
    for end in (ModelRing.leave, ModelRing.expire):
        model = balanced(slices=1, settle_seconds=0)
        model.join("a")
        stale = model.plan().writes
        end(model, "a")
        assert model.commit(*stale) == [False]


def test_two_planners_cannot_both_grant():
    model = balanced(slices=1, settle_seconds=0)
    model.join("a")
    assert model.commit(*model.plan().writes, *model.plan().writes) == [True, False]


def test_a_planner_that_wrongly_thinks_an_owner_gone_cannot_take_its_slice():
    model = balanced("a", "b", slices=2)
    model.view.member_changed(model.member("a"), None, model.now)
    assert model.commit(*model.plan().writes) == [False]


def test_a_new_member_with_the_same_name_neither_keeps_nor_releases_the_old_one_s_slices():
    model = balanced("a", slices=1, settle_seconds=0)
    old = model.vslice(0)
    model.expire("a")
    model.join("a")
    assert model.report("a", released=[old]) == []
    model.step()
    assert model.vslice(0).obj.status.owner.uid == model.member("a").obj.metadata.uid
    assert model.vslice(0).obj.status.epoch > old.obj.status.epoch


def test_no_slice_is_created_for_a_ring_that_is_being_deleted():
    model = ModelRing(slices=1)
    stale = model.plan().writes
    model.delete_ring()
    assert model.commit(*stale) == [False]
