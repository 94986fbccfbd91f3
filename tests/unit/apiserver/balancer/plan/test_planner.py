import math

import pytest

from tests.support.model_ring import LEASE, ModelRing, balanced
from vnodeslice._api.kinds import Report
from vnodeslice_server.balancer.heartbeat import handoff_reports
from vnodeslice_server.balancer.plan.status import status_write
from vnodeslice_server.balancer.plan.view import FIRST_BACKOFF_SECONDS
from vnodeslice_server.registry.strategy import with_metadata


def warming(**spec):
    """a owns two slices, and b is the target of one."""
    world = balanced("a", slices=2, **spec)
    world.join("b")
    world.step(1)
    (index,) = world.view.moving
    return world, index


class TestMoves:
    def test_a_planned_move_is_three_writes(self):
        world = balanced("a", slices=2)
        world.join("b")
        before = world.etcd.revision
        assert world.settle() == 1
        assert world.etcd.revision - before == 3

    def test_a_failover_is_one_write_for_each_slice_and_never_waits(self):
        world = balanced("a", "b", slices=8, settle_seconds=4, paused=True)
        world.join("c")
        world.expire("a")
        before = world.etcd.revision
        world.step()
        assert world.etcd.revision - before == 4
        assert "a" not in world.counts()
        assert world.phases() == {"Active": 8}

    def test_a_dead_owner_s_slice_goes_to_its_target(self):
        world, index = warming()
        world.join("c")
        world.expire("a")
        world.step()
        assert world.owners()[index] == "b"

    def test_a_target_that_goes_or_leaves_is_dropped(self):
        for end in (ModelRing.expire, ModelRing.leave):
            world, _ = warming()
            end(world, "b")
            world.step()
            assert world.phases() == {"Active": 2}
            assert world.counts() == {"a": 2}

    def test_draining_never_goes_back_to_active(self):
        world, index = warming()
        world.report("b", ready=[world.vslice(index)])
        epoch = world.vslice(index).obj.status.epoch
        world.expire("b")
        world.step(5)
        assert world.vslice(index).obj.status.phase == "Draining"
        world.settle()
        assert world.counts() == {"a": 2}
        assert world.vslice(index).obj.status.epoch > epoch

    def test_a_later_join_redirects_slices_that_are_still_warming(self):
        world = balanced("a", slices=12)
        world.join("b")
        world.step(1)
        world.join("c")
        assert world.settle() == 8

    def test_a_restarted_pod_gets_its_slices_back(self):
        world = balanced("a", "b", "c", slices=30)
        before = world.owners()
        world.leave("b")
        world.settle()
        world.join("b2", identity="b")
        world.settle()
        assert world.owners() == [name.replace("b", "b2") for name in before]

    def test_the_last_member_drains_to_nobody_and_is_removed(self):
        world = balanced("a", slices=3)
        world.leave("a")
        world.step()
        assert world.phases() == {"Draining": 3}
        assert world.member("a")
        world.settle()
        assert world.phases() == {"Pending": 3}
        assert world.member("a") is None
        assert world.reasons["Ready"] == "NoMembers"


class TestSettling:
    def test_joins_close_together_are_planned_once(self):
        world = balanced("a", slices=12, settle_seconds=2)
        for name in "bc":
            world.join(name)
            world.step(1.5)
            assert world.phases() == {"Active": 12}
        assert world.reasons["Balanced"] == "Settling"
        assert world.plan().replan_at == world.now + 0.5
        world.step(0.5)
        assert world.phases() == {"Active": 4, "Warming": 8}

    def test_a_stream_of_joins_is_held_five_times_as_long_at_most(self):
        world = balanced("a", slices=64)
        for number in range(10):
            assert not world.view.moving
            world.join(f"m{number}")
            world.step(0.5)
        assert world.view.moving

    def test_a_join_that_comes_just_before_the_round_does_not_hold_the_earlier_ones_again(self):
        world = balanced("a", slices=64)
        for number in range(11):
            world.join(f"m{number}")
            world.step()
            world.now += 0.5
        assert world.view.moving

    def test_the_first_one_back_does_not_get_the_whole_ring(self):
        world = balanced("a", "b", slices=8)
        world.expire("a")
        world.expire("b")
        world.step()
        world.join("c")
        world.step(2.5)
        assert world.counts() == {None: 8}
        world.join("d")
        world.step(3)
        assert world.counts() == {"c": 4, "d": 4}


class TestTimeouts:
    def test_a_target_that_is_not_ready_in_time_is_backed_off_for_ever_longer(self):
        world, _ = warming(warm_timeout_seconds=20)
        for backoff in (FIRST_BACKOFF_SECONDS, 2 * FIRST_BACKOFF_SECONDS):
            world.step(19)
            assert world.view.moving
            world.step(1)
            world.step(backoff - 1)
            assert not world.view.moving
            assert world.reasons["Balanced"] == "MemberBackedOff"
            world.step(1)
            assert world.view.moving

    def test_a_label_does_not_restart_a_timeout(self):
        world, index = warming(warm_timeout_seconds=20)
        world.step(19)
        piece = world.vslice(index)
        world.commit(piece.replaced_by(with_metadata(piece.obj, labels={"a": "b"})))
        world.step(1)
        assert not world.view.moving

    def test_a_slice_given_up_unasked_goes_to_another_member(self):
        world = balanced("a", "b", slices=4)
        world.report("a", released=[world.vslice(world.owners().index("a"))])
        world.settle()
        assert world.counts() == {"a": 1, "b": 3}

    def test_a_backed_off_member_is_better_than_nobody(self):
        world = balanced("a", slices=1)
        world.report("a", released=[world.vslice(0)])
        world.step()
        assert world.owners() == ["a"]

    def test_an_owner_that_does_not_drain_is_evicted_and_keeps_the_slice_until_it_expires(self):
        world, index = warming(drain_timeout_seconds=30)
        world.report("b", ready=[world.vslice(index)])
        world.step(30 + LEASE - 1)
        assert world.member("a").obj.status.phase == "Active"
        world.step(1)
        assert world.member("a").obj.status.phase == "Evicted"
        world.step(100)
        assert world.counts() == {"a": 2}
        world.expire("a")
        world.step()
        assert world.counts() == {"b": 2}

    @pytest.mark.parametrize("steps", [1, 4, 9])
    def test_a_new_planner_misses_nothing_that_happens_while_it_reads_the_cache(self, steps, monkeypatch):
        monkeypatch.setattr("vnodeslice_server.balancer.plan.view._ENTRIES_PER_STEP", 1)
        world = balanced("a", "b", slices=6)
        restart = world.views.restart_in_steps(world.now)
        for _ in range(steps):
            next(restart)
        world.report(
            "a", released=[world.vslice(i) for i, owner in enumerate(world.owners()) if owner == "a"]
        )
        world.expire("b")
        world.join("c")
        list(restart)
        assert list(world.view.slices.values()) and all(
            piece is world.vslice(index) for index, piece in world.view.slices.items()
        )
        world.step(LEASE - 1)
        assert world.counts()["b"] == 3
        world.step(1)
        world.settle()
        assert world.counts() == {"a": 3, "c": 3}

    def test_a_new_planner_waits_a_lease_before_it_takes_from_a_vanished_owner(self):
        world = balanced("a", "b", slices=4)
        world.views.restart(world.now)
        world.expire("a")
        world.step(LEASE - 1)
        assert world.counts() == {"a": 2, "b": 2}
        assert world.status.pending_slices == 2
        world.step(1)
        assert world.counts() == {"b": 4}

    @pytest.mark.parametrize(("doubt", "wait"), [(math.inf, LEASE), (3, LEASE), (-4, LEASE - 4)])
    @pytest.mark.parametrize("moving", [False, True])
    def test_an_owner_whose_lease_may_have_ended_early_reaches_its_deadline_first(self, doubt, wait, moving):
        world = balanced("a", "b", slices=4)
        if moving:
            world.set_spec(world.member("a"), weight=0)
            world.step()
        world.doubt_until = world.now + doubt
        world.expire("a")
        world.step(wait - 1)
        assert world.counts() == {"a": 2, "b": 2}
        assert world.plan().replan_at == world.now + 1
        world.step(1)
        assert world.counts() == {"b": 4}

    def test_members_that_went_long_ago_are_forgotten(self):
        world = balanced("a", "b", slices=4)
        world.expire("a")
        world.step(LEASE)
        world.expire("b")
        assert len(world.view.stop_deadlines) == 1


class TestStalePlans:
    def test_a_grant_is_refused_once_its_heir_is_leaving_or_gone(self):
        for end in (ModelRing.leave, ModelRing.expire):
            world = balanced(slices=1, settle_seconds=0)
            world.join("a")
            stale = world.plan().writes
            end(world, "a")
            assert world.commit(*stale) == [False]

    def test_two_planners_cannot_both_grant(self):
        world = balanced(slices=1, settle_seconds=0)
        world.join("a")
        assert world.commit(*world.plan().writes, *world.plan().writes) == [True, False]

    def test_a_planner_that_wrongly_thinks_an_owner_gone_cannot_take_its_slice(self):
        world = balanced("a", "b", slices=2)
        world.view.member_changed(world.member("a"), None, world.now)
        assert world.commit(*world.plan().writes) == [False]

    def test_a_namesake_neither_keeps_nor_releases_its_predecessor_s_slices(self):
        world = balanced("a", slices=1, settle_seconds=0)
        old = world.vslice(0)
        world.expire("a")
        world.join("a")
        assert world.report("a", released=[old]) == []
        world.step()
        assert world.vslice(0).obj.status.owner.uid == world.member("a").obj.metadata.uid
        assert world.vslice(0).obj.status.epoch > old.obj.status.epoch

    def test_no_slice_is_made_for_a_ring_that_is_being_deleted(self):
        world = ModelRing(slices=1)
        stale = world.plan().writes
        world.delete_ring()
        assert world.commit(*stale) == [False]


class TestReports:
    def test_only_the_right_member_and_epoch_count(self):
        world, index = warming()
        piece = world.vslice(index)
        other_epoch = Report(slice=piece.obj.metadata.name, epoch=piece.obj.status.epoch - 1)
        assert world.report("a", ready=[piece], released=[other_epoch]) == []
        assert world.report("b", ready=[other_epoch, Report(slice="none", epoch=1)], released=[piece]) == []

    def test_repeats_change_nothing(self):
        world, index = warming()
        piece = world.vslice(index)
        assert world.report("b", ready=[piece, piece]) == [True]
        assert world.report("b", ready=[piece]) == []
        assert world.report("a", released=[piece, piece]) == [True]
        assert world.report("a", released=[piece]) == []
        assert world.owners()[index] == "b"

    def test_a_release_while_warming_grants_to_the_target(self):
        world, index = warming()
        world.report("a", released=[world.vslice(index)])
        assert world.owners()[index] == "b"

    def test_stopping_bars_grants_then_releases_then_removes(self):
        world, _ = warming()
        steps = []
        while member := world.member("a"):
            steps.append(len(world.commit(*handoff_reports.writes_to_stop(member, world.cache, world.as_of))))
        assert steps == [1, 2, 1]
        assert world.counts() == {None: 1, "b": 1}


class TestSteering:
    def test_paused_holds_balancing_but_not_leaving(self):
        world = balanced("a", "b", slices=6, paused=True)
        world.join("c")
        assert world.settle() == 0
        assert world.reasons["Balanced"] == "Paused"
        world.leave("a")
        assert world.settle() == 3
        assert world.member("a") is None

    def test_weight_zero_drains_a_member_unless_nobody_else_can_work(self):
        world = balanced("a", slices=4)
        world.set_spec(world.member("a"), weight=0)
        world.settle()
        assert world.counts() == {"a": 4}
        world.join("b")
        world.settle()
        assert world.counts() == {"b": 4}
        assert world.member("a")

    def test_a_pin_to_an_absent_identity_is_balanced_as_usual_and_reported(self):
        world = balanced("a", "b", slices=4)
        world.set_spec(world.vslice(0), pinned_to="nobody")
        assert world.settle() == 0
        assert world.status.conditions[1].message.endswith("balanced as usual: 1.")

    def test_slices_that_fit_nowhere_stay_pending_and_say_why(self):
        world = balanced("a", slices=5, max_slices_per_member=2)
        assert world.counts() == {"a": 2, None: 3}
        assert world.reasons["Ready"] == "NoRoom"


class TestDeletion:
    def test_a_ring_goes_after_its_members_and_slices_and_tokens_go_on_growing(self):
        world, _ = warming()
        highest = max(status.epoch for status in world.statuses())
        world.delete_ring()
        world.step(5)
        assert world.phases() == {"Draining": 2}
        assert world.member("a").obj.status.phase == "Leaving"
        assert world.member("b") is None
        world.settle()
        assert not world.etcd.keys
        assert not world.views.rings
        world.make_ring(slices=3)
        world.join("c")
        world.settle()
        assert min(status.epoch for status in world.statuses()) > highest

    def test_a_user_s_finalizer_keeps_the_ring_but_not_its_slices(self):
        world = balanced(slices=2)
        world.commit(world.ring.replaced_by(with_metadata(world.ring.obj, finalizers=["example.com/mine"])))
        world.delete_ring()
        world.settle()
        assert list(world.etcd.keys) == ["rings/ns/web"]
        assert world.ring.obj.metadata.finalizers == ["example.com/mine"]


def test_status_counts_are_throttled_but_conditions_are_not():
    def due():
        return status_write(world.view, world.plan().unbalanced_reason, world.now, world.as_of)

    world = balanced("a", slices=4)
    world.commit(due()[0])
    world.view.status_written_at = world.now
    assert due()[0] is None
    world.join("b")
    assert world.commit(due()[0]) == [True]
    world.join("c")
    assert due() == (None, world.now + 1)
