"""An object that crashes whoever works on it costs one slice, and other failures cost none."""

import pytest

from tests.support.model_pods import ModelPods
from tests.support.model_ring import LEASE, ModelRing
from vnodeslice._api.kinds import RETRY_ANNOTATION
from vnodeslice_server.reporting.event_correlator import EventCorrelator
from vnodeslice_server.reporting.ring_observer import RingObserver


def poisoned(*indexes, replicas=4, **options):
    pods = ModelPods(replicas, **options)
    pods.poison = set(indexes)
    return pods


def in_trial(**options):
    """One replica tests 4 of 8 suspects, and the poison is among the others."""
    pods = poisoned(7, replicas=1, slices=8, **options)
    pods.run_until(lambda: pods.tester() and pods.records()[0].failed_trials)
    return pods


def held_back(**options):
    pods = poisoned(5, slices=8, **options)
    pods.run_until_held_back()
    return pods


def is_balanced(pods):
    return pods.model.reasons["Balanced"] == "Even" and not pods.unserved()


class TestNarrowing:
    @pytest.mark.parametrize("restart", ["quick", "backoff", 45])
    @pytest.mark.parametrize("new_identities", [False, True])
    @pytest.mark.parametrize("created_after", [0, 200])
    def test_four_replicas_die_at_most_ten_times(self, restart, new_identities, created_after):
        for seed in range(3):
            pods = ModelPods(seed=seed, restart=restart, new_identities=new_identities)
            pods.run(created_after)
            pods.poison = {pods.random.randrange(32)}
            pods.run_until_held_back(limit=300)
            assert pods.deaths <= 10

    @pytest.mark.parametrize(
        ("poison", "options", "deaths"),
        [
            ([0], {"replicas": 1}, 10),
            ([0], {"replicas": 1, "restart": 200}, 10),
            ([0], {"slices": 256}, 10),
            ([0], {"slices": 1}, 8),
            ([0], {"crash_after": 100}, 10),
            ([0], {"max_slices_per_member": 8}, 10),
            ([0, 1], {}, 16),
            ([3, 29], {"restart": "backoff"}, 16),
            ([3, 29], {"replicas": 1}, 18),
        ],
    )
    def test_other_rings_converge_too(self, poison, options, deaths):
        pods = poisoned(*poison, **options)
        pods.run_until_held_back()
        assert pods.deaths <= deaths

    def test_a_ring_that_balances_by_load_leaves_withheld_slices_out(self):
        pods = ModelPods(slices=8, balance_by="Load")
        pods.run(10)
        for pod in pods.pods:
            pods.model.report_load(pod.member, pods.model.load_report(pod.member, [1.0] * 8))
        pods.poison = {5}
        pods.run_until_held_back()
        pods.poison = set(range(8))
        pods.run_until(lambda: len(pods.records()) == 8)
        assert pods.model.view.costs.by_index

    def test_pinned_suspects_are_tested_anywhere_and_then_return_to_their_pins(self):
        pods = ModelPods(slices=8)
        pods.run(10)
        for index in range(4):
            pods.model.set_spec(pods.model.vslice(index), pinned_to="pod-0")
        pods.run(5)
        pods.poison = {3}
        pods.run_until_held_back()
        pods.run(30)
        assert pods.ever_recorded == {0, 1, 2, 3}
        assert [status.owner.identity for status in pods.model.statuses()[:3]] == ["pod-0"] * 3

    @pytest.mark.parametrize("state", ["Suspected", "Testing", "HeldBack"])
    def test_a_new_planner_carries_on(self, state):
        pods = poisoned(5)
        pods.run_until(lambda: state in pods.states().values())
        pods.model.views.restart(pods.model.now)
        pods.run_until_held_back()
        assert pods.deaths <= 10

    def test_a_controller_that_crashes_on_everything_recovers_once_it_is_fixed(self):
        pods = poisoned(*range(32))
        pods.run(300)
        assert pods.model.reasons["Ready"] != "AllOwned"
        pods.poison = set()
        pods.run_until(lambda: is_balanced(pods), limit=600)
        assert pods.records() == {}

    def test_the_ring_can_be_deleted_meanwhile(self):
        pods = in_trial()
        pods.model.delete_ring()
        pods.run(5)
        assert pods.model.etcd.keys == {}


class TestTrials:
    def test_after_deaths_with_another_cause_one_trial_clears_all_and_no_key_waits_for_it(self):
        pods = poisoned(7, replicas=1, slices=8)
        pods.run_until(lambda: pods.deaths == 3)
        pods.poison = set()
        pods.run_until(pods.tester)
        assert (list(pods.states().values()), pods.model.reasons["Ready"]) == (["Testing"] * 8, "AllOwned")
        seconds = pods.records()[0].trial_seconds
        assert pods.run_until(lambda: not pods.records()) == seconds

    def test_half_are_tested_and_stay_with_a_member_that_lives(self):
        pods = in_trial()
        assert sorted(pods.states().values()) == ["Suspected"] * 4 + ["Testing"] * 4
        assert (pods.model.reasons["Ready"], pods.model.reasons["CrashLoop"]) == ("HeldBack", "Narrowing")
        epoch, seconds = pods.model.statuses()[0].epoch, pods.records()[0].trial_seconds
        assert pods.run_until(lambda: 0 not in pods.records()) == seconds >= 1.5 * LEASE
        assert pods.model.statuses()[0].epoch == epoch

    def test_a_death_frees_the_untested_suspects(self):
        pods = in_trial()
        pods.poison = {0}
        pods.run_until(lambda: pods.records()[0].deaths == 5)
        assert set(pods.records()) == {0, 1, 2, 3}

    def test_slices_under_test_do_not_move_for_balance(self):
        pods = in_trial()
        pods.add()
        pods.run(10)
        assert pods.model.counts() == {pods.tester().member: 4, None: 4}

    def test_a_trial_starts_again_once_the_slices_are_open(self):
        pods = in_trial()
        pods.model.report_health(pods.tester().member, unopened_count=4)
        pods.run(60)
        pods.model.report_health(pods.tester().member)
        seconds = pods.records()[0].trial_seconds
        assert pods.run_until(lambda: 0 not in pods.records()) == seconds

    def test_a_member_that_leaves_proves_nothing_and_is_removed_only_after_its_release(self):
        pods = in_trial()
        model, name, before = pods.model, pods.tester().member, pods.records()
        model.leave(name)
        model.step(30)
        assert (pods.records(), model.phases()) == (before, {"Draining": 4, "Pending": 4})
        assert model.member(name)
        model.settle()
        assert {(each.state, each.deaths) for each in pods.records().values()} == {("Suspected", 4)}
        assert (len(pods.records()), model.member(name)) == (8, None)

    def test_the_newest_healthy_member_is_chosen(self):
        pods = in_trial()
        model = pods.model
        model.join("older", "newer", "stalled")
        model.join("weightless", weight=0)
        model.report_health("stalled", stalled="blocked")
        model.leave(pods.tester().member)
        model.settle()
        assert model.counts() == {"newer": 4, None: 4}


class TestHoldingBack:
    def test_the_ring_names_the_slice_and_the_command_and_then_stays_still(self):
        pods = held_back()
        pods.run(20)
        model, revision = pods.model, pods.model.etcd.revision
        assert (model.reasons["Ready"], model.reasons["CrashLoop"]) == ("HeldBack", "HeldBack")
        assert "web-00005" in model.condition("Ready").message
        command = "kubectl annotate vns web-00005 -n ns loadbalance.k8s.io/retry=now"
        assert command in model.condition("CrashLoop").message
        assert sorted(model.counts().values()) == [1, 1, 2, 2, 2]
        pods.run(60)
        assert model.etcd.revision == revision

    def test_the_delay_doubles_up_to_an_hour_and_each_trial_costs_one_death(self):
        pods, delays = held_back(), []
        deaths = pods.deaths
        for _ in range(7):
            pods.run(20)
            delays.append(pods.records()[5].delay_seconds)
            pods.model.now += delays[-1] - 60
            assert pods.run_until(lambda: pods.states() == {5: "Testing"}) > 20
            pods.run_until_held_back()
        assert (delays, pods.deaths) == ([120, 240, 480, 960, 1920, 3600, 3600], deaths + 7)

    def test_a_slice_that_passes_its_next_trial_is_cleared(self):
        pods = held_back()
        pods.poison = set()
        pods.run_until(lambda: is_balanced(pods), limit=160)
        assert pods.model.condition("CrashLoop").status == "False"

    def test_the_annotation_lifts_it_in_one_write(self):
        model = held_back().model
        model.settle()
        model.annotate(model.vslice(5), {RETRY_ANNOTATION: "", "other": "kept"})
        (write,) = model.plan().writes
        assert (write.value.status.crash_loop, write.value.metadata.annotations) == (None, {"other": "kept"})
        model.settle()
        assert model.reasons["Balanced"] == "Even"

    def test_a_slice_that_is_lifted_too_soon_is_held_back_after_three_deaths(self):
        pods = held_back()
        pods.run(80)
        deaths = pods.deaths
        pods.model.annotate(pods.model.vslice(5), {RETRY_ANNOTATION: "now"})
        pods.run(1)
        pods.run_until_held_back()
        assert pods.deaths == deaths + 3

    def test_a_needless_annotation_is_removed_even_while_the_slice_fails_over(self):
        model = ModelRing(slices=1)
        model.join("a", "b")
        model.settle()
        model.now += LEASE
        model.annotate(model.vslice(0), {RETRY_ANNOTATION: "now"})
        model.expire("a")
        model.step()
        assert (model.vslice(0).obj.metadata.annotations, model.owners()) == ({}, ["b"])

    def test_events_name_the_slices(self):
        pods, correlator = poisoned(1, replicas=1, slices=2), EventCorrelator()
        observer = RingObserver(pods.model.cache)
        observer.restart(pods.model.now)
        observer.on_ring_event = correlator.add
        pods.model.cache.observers.append(observer)
        pods.run_until_held_back()
        pods.poison = set()
        pods.run_until(lambda: not pods.records())
        events = [each for each in iter(lambda: correlator.take(0), None) if "Slice" in each.reason]
        assert [(each.type, each.reason, each.message.rpartition(": ")[2]) for each in events] == [
            ("Warning", "SlicesSuspected", "web-00001, web-00000."),
            ("Warning", "SliceHeldBack", "web-00001."),
            ("Normal", "SliceCleared", "web-00001."),
        ]


class TestOtherFailures:
    @pytest.mark.parametrize("apart", [0, 3, 12, 40])
    @pytest.mark.parametrize("replaced_after", [None, 5, 30])
    def test_five_of_six_nodes_fail(self, apart, replaced_after):
        pods = ModelPods(6)
        pods.run(20)
        for pod in pods.pods[:5]:
            pods.kill(pod)
            if replaced_after:
                pods.add(replaced_after)
            pods.run(apart)
        pods.run(60)
        assert (pods.ever_recorded, is_balanced(pods)) == (set(), True)

    @pytest.mark.parametrize("graceful", [True, False])
    @pytest.mark.parametrize(("replicas", "start_seconds"), [(4, 0), (4, 15), (20, 0), (20, 15)])
    def test_a_rolling_update(self, graceful, replicas, start_seconds):
        pods = ModelPods(replicas, slices=64)
        pods.run(20)
        for pod in reversed(pods.pods[:]):
            if graceful:
                pods.model.leave(pod.member)
                pods.run_until(lambda pod=pod: not pods.model.member(pod.member))
            pods.kill(pod)
            pods.add(start_seconds)
            pods.run(start_seconds + 3)
        pods.run(30)
        assert (pods.ever_recorded, is_balanced(pods)) == (set(), True)

    @pytest.mark.parametrize(("replicas", "apart"), [(2, 20), (3, 16), (4, 12), (4, 30)])
    def test_two_rolling_updates_by_sigkill_start_a_trial_but_withhold_no_slice(self, replicas, apart):
        pods, states = ModelPods(replicas), set()
        pods.run(200)
        for second in range(2 * replicas * apart + 240):
            if second % apart == 0 and second < 2 * replicas * apart:
                pods.kill(pods.pods[0])
                pods.add(1)
            pods.run(1)
            states |= set(pods.states().values())
        assert (states, pods.records(), is_balanced(pods)) == ({"Testing"}, {}, True)

    def test_deaths_that_are_far_apart(self):
        pods = ModelPods(1, slices=2)
        for _ in range(8):
            pods.run(135)
            pods.kill(pods.pods[0])
            pods.add()
        assert pods.ever_recorded == set()

    @pytest.mark.parametrize("registers_first", [False, True])
    def test_outages_after_which_the_processes_register_again(self, registers_first):
        model, replaces = ModelRing(slices=4), ""
        for number in range(10):
            model.join(f"a{number}", replaces=replaces)
            if number and registers_first:
                model.expire(f"a{number - 1}")
            model.settle()
            model.step(20)
            assert model.counts() == {f"a{number}": 4}
            replaces = model.member(f"a{number}").obj.metadata.uid
            if not registers_first:
                model.expire(f"a{number}")
                model.step()
                assert model.view.crash_loops == {}

    @pytest.mark.parametrize("new_planner", [False, True])
    def test_a_record_is_cleared_when_its_last_owner_turns_out_to_be_alive(self, new_planner):
        pods = poisoned(0, replicas=1, slices=4, restart=30)
        pods.run_until(pods.records)
        if new_planner:
            pods.model.views.restart(pods.model.now)
        pods.model.join("back", replaces=pods.records()[0].last_owner_uid)
        pods.model.settle()
        assert (pods.records(), pods.model.counts()) == ({}, {"back": 4})

    def test_a_trial_waits_for_joins_to_settle_once_the_ring_has_lost_every_owner(self):
        pods = poisoned(0, replicas=1, slices=4, restart=30)
        pods.run_until(pods.records)
        model = pods.model
        model.join("first")
        model.step(2)
        assert model.counts() == {None: 4}
        model.join("back", replaces=pods.records()[0].last_owner_uid)
        model.step()
        model.step(3)
        assert (pods.records(), model.counts()) == ({}, {"first": 2, "back": 2})

    def test_a_suspect_is_not_taken_before_its_owner_must_have_stopped(self):
        pods = poisoned(0, replicas=1, slices=1, restart=30)
        pods.run_until(lambda: pods.deaths == 3)
        pods.model.doubt_until = pods.model.now + 100
        pods.run_until(lambda: not pods.model.view.members)
        assert pods.run_until(pods.records) == LEASE
