import math

import pytest

from tests.support.model_ring import LEASE, ModelRing, balanced, warming
from vnodeslice_server.balancer.plan.view import FIRST_BACKOFF_SECONDS
from vnodeslice_server.storage.records import with_metadata


class TestMoves:
    def test_a_planned_move_is_three_writes(self):
        model = balanced("a", slices=2)
        model.join("b")
        before = model.etcd.revision
        assert model.settle() == 1
        assert model.etcd.revision - before == 3

    def test_a_failover_is_one_write_for_each_slice_and_never_waits(self):
        model = balanced("a", "b", slices=8, settle_seconds=4, paused=True)
        model.join("c")
        model.expire("a")
        before = model.etcd.revision
        model.step()
        assert model.etcd.revision - before == 4
        assert "a" not in model.counts()
        assert model.phases() == {"Active": 8}

    def test_a_dead_owner_s_slice_goes_to_its_target(self):
        model, index = warming()
        model.join("c")
        model.expire("a")
        model.step()
        assert model.owners()[index] == "b"

    def test_a_target_that_expires_or_leaves_is_dropped(self):
        for end in (ModelRing.expire, ModelRing.leave):
            model, _ = warming()
            end(model, "b")
            model.step()
            assert model.phases() == {"Active": 2}
            assert model.counts() == {"a": 2}

    def test_draining_never_goes_back_to_active(self):
        model, index = warming()
        model.report("b", ready=[model.vslice(index)])
        epoch = model.vslice(index).obj.status.epoch
        model.expire("b")
        model.step(5)
        assert model.vslice(index).obj.status.phase == "Draining"
        model.settle()
        assert model.counts() == {"a": 2}
        assert model.vslice(index).obj.status.epoch > epoch

    def test_a_later_join_redirects_slices_that_are_still_warming(self):
        model = balanced("a", slices=12)
        model.join("b")
        model.step(1)
        model.join("c")
        assert model.settle() == 8

    def test_a_restarted_pod_gets_its_slices_back(self):
        model = balanced("a", "b", "c", slices=30)
        before = model.owners()
        model.leave("b")
        model.settle()
        model.join("b2", identity="b")
        model.settle()
        assert model.owners() == [name.replace("b", "b2") for name in before]

    def test_the_last_member_drains_without_a_target_and_is_removed(self):
        model = balanced("a", slices=3)
        model.leave("a")
        model.step()
        assert model.phases() == {"Draining": 3}
        assert model.member("a")
        model.settle()
        assert model.phases() == {"Pending": 3}
        assert model.member("a") is None
        assert model.reasons["Ready"] == "NoMembers"


class TestSettling:
    def test_joins_close_together_are_planned_once(self):
        model = balanced("a", slices=12, settle_seconds=2)
        for name in "bc":
            model.join(name)
            model.step(1.5)
            assert model.phases() == {"Active": 12}
        assert model.reasons["Balanced"] == "Settling"
        assert model.plan().replan_at == model.now + 0.5
        model.step(0.5)
        assert model.phases() == {"Active": 4, "Warming": 8}

    def test_a_stream_of_joins_delays_moves_by_at_most_five_settle_times(self):
        model = balanced("a", slices=64)
        for number in range(10):
            assert not model.view.moving
            model.join(f"m{number}")
            model.step(0.5)
        assert model.view.moving

    def test_a_join_that_comes_just_before_the_round_does_not_delay_the_earlier_ones_again(self):
        model = balanced("a", slices=64)
        for number in range(11):
            model.join(f"m{number}")
            model.step()
            model.now += 0.5
        assert model.view.moving

    def test_the_first_member_to_return_does_not_get_the_whole_ring(self):
        model = balanced("a", "b", slices=8)
        model.expire("a")
        model.expire("b")
        model.step()
        model.join("c")
        model.step(2.5)
        assert model.counts() == {None: 8}
        model.join("d")
        model.step(3)
        assert model.counts() == {"c": 4, "d": 4}


class TestTimeouts:
    def test_a_target_that_is_not_ready_in_time_is_backed_off_for_longer_each_time(self):
        model, _ = warming(warm_timeout_seconds=20)
        for backoff in (FIRST_BACKOFF_SECONDS, 2 * FIRST_BACKOFF_SECONDS):
            model.step(19)
            assert model.view.moving
            model.step(1)
            model.step(backoff - 1)
            assert not model.view.moving
            assert model.reasons["Balanced"] == "MemberBackedOff"
            model.step(1)
            assert model.view.moving

    def test_a_label_does_not_restart_a_timeout(self):
        model, index = warming(warm_timeout_seconds=20)
        model.step(19)
        vslice = model.vslice(index)
        model.commit(vslice.replaced_by(with_metadata(vslice.obj, labels={"a": "b"})))
        model.step(1)
        assert not model.view.moving

    def test_a_slice_that_is_released_without_being_asked_for_goes_to_another_member(self):
        model = balanced("a", "b", slices=4)
        model.report("a", released=[model.vslice(model.owners().index("a"))])
        model.settle()
        assert model.counts() == {"a": 1, "b": 3}

    def test_a_backed_off_member_gets_the_slice_if_there_is_no_other_member(self):
        model = balanced("a", slices=1)
        model.report("a", released=[model.vslice(0)])
        model.step()
        assert model.owners() == ["a"]

    def test_an_owner_that_does_not_drain_is_evicted_and_keeps_the_slice_until_it_expires(self):
        model, index = warming(drain_timeout_seconds=30)
        model.report("b", ready=[model.vslice(index)])
        model.step(30 + LEASE - 1)
        assert model.member("a").obj.status.phase == "Active"
        model.step(1)
        assert model.member("a").obj.status.phase == "Evicted"
        model.step(100)
        assert model.counts() == {"a": 2}
        model.expire("a")
        model.step()
        assert model.counts() == {"b": 2}

    @pytest.mark.parametrize("steps", [1, 4, 9])
    def test_a_new_planner_misses_nothing_that_happens_while_it_reads_the_cache(self, steps, monkeypatch):
        monkeypatch.setattr("vnodeslice_server.balancer.plan.ring_views._ENTRIES_PER_STEP", 1)
        model = balanced("a", "b", slices=6)
        restart = model.views.restart_in_steps(model.now)
        for _ in range(steps):
            next(restart)
        model.report(
            "a", released=[model.vslice(i) for i, owner in enumerate(model.owners()) if owner == "a"]
        )
        model.expire("b")
        model.join("c")
        list(restart)
        assert list(model.view.slices.values()) and all(
            vslice is model.vslice(index) for index, vslice in model.view.slices.items()
        )
        model.step(LEASE - 1)
        assert model.counts()["b"] == 3
        model.step(1)
        model.settle()
        assert model.counts() == {"a": 3, "c": 3}

    def test_a_new_planner_waits_a_lease_before_it_takes_from_a_deleted_owner(self):
        model = balanced("a", "b", slices=4)
        model.views.restart(model.now)
        model.expire("a")
        model.step(LEASE - 1)
        assert model.counts() == {"a": 2, "b": 2}
        assert model.status.pending_slices == 2
        model.step(1)
        assert model.counts() == {"b": 4}

    @pytest.mark.parametrize(("doubt", "wait"), [(math.inf, LEASE), (3, LEASE), (-4, LEASE - 4)])
    @pytest.mark.parametrize("moving", [False, True])
    def test_an_owner_whose_lease_may_have_ended_early_reaches_its_deadline_first(self, doubt, wait, moving):
        model = balanced("a", "b", slices=4)
        if moving:
            model.set_spec(model.member("a"), weight=0)
            model.step()
        model.doubt_until = model.now + doubt
        model.expire("a")
        model.step(wait - 1)
        assert model.counts() == {"a": 2, "b": 2}
        assert model.plan().replan_at == model.now + 1
        model.step(1)
        assert model.counts() == {"b": 4}

    def test_the_deadlines_of_long_deleted_members_are_forgotten(self):
        model = balanced("a", "b", slices=4)
        model.expire("a")
        model.step(LEASE)
        model.expire("b")
        assert len(model.view.stop_deadlines) == 1


class TestSteering:
    def test_paused_stops_balancing_but_not_leaving(self):
        model = balanced("a", "b", slices=6, paused=True)
        model.join("c")
        assert model.settle() == 0
        assert model.reasons["Balanced"] == "Paused"
        model.leave("a")
        assert model.settle() == 3
        assert model.member("a") is None

    def test_weight_zero_drains_a_member_unless_nobody_else_can_work(self):
        model = balanced("a", slices=4)
        model.set_spec(model.member("a"), weight=0)
        model.settle()
        assert model.counts() == {"a": 4}
        model.join("b")
        model.settle()
        assert model.counts() == {"b": 4}
        assert model.member("a")

    def test_a_pin_to_an_absent_identity_is_balanced_as_usual_and_reported(self):
        model = balanced("a", "b", slices=4)
        model.set_spec(model.vslice(0), pinned_to="nobody")
        assert model.settle() == 0
        assert model.status.conditions[1].message.endswith("balanced as usual: 1.")

    def test_slices_that_fit_nowhere_stay_pending_and_say_why(self):
        model = balanced("a", slices=5, max_slices_per_member=2)
        assert model.counts() == {"a": 2, None: 3}
        assert model.reasons["Ready"] == "NoRoom"


class TestDeletion:
    def test_a_ring_is_removed_after_its_members_and_slices_and_epochs_keep_growing(self):
        model, _ = warming()
        highest = max(status.epoch for status in model.statuses())
        model.delete_ring()
        model.step(5)
        assert model.phases() == {"Draining": 2}
        assert model.member("a").obj.status.phase == "Leaving"
        assert model.member("b") is None
        model.settle()
        assert not model.etcd.keys
        assert not model.views.rings
        model.create_ring(slices=3)
        model.join("c")
        model.settle()
        assert min(status.epoch for status in model.statuses()) > highest

    def test_a_user_s_finalizer_keeps_the_ring_but_not_its_slices(self):
        model = balanced(slices=2)
        model.commit(model.ring.replaced_by(with_metadata(model.ring.obj, finalizers=["example.com/mine"])))
        model.delete_ring()
        model.settle()
        assert list(model.etcd.keys) == ["rings/ns/web"]
        assert model.ring.obj.metadata.finalizers == ["example.com/mine"]


def test_a_large_ring_is_created_and_granted_in_bounded_plans():
    model = ModelRing(slices=3000, settle_seconds=0)
    model.join("a", "b", "c")
    assert len(model.plan().writes) == 1024
    model.step()
    assert model.counts() == {"a": 1000, "b": 1000, "c": 1000}
