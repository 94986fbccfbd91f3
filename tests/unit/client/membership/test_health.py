"""What a member reports as wrong, and when its heartbeats say so."""

from random import Random

import pytest

from tests.support.slices import ME, RENEWED, A, entry, lease, ring, run_list, vslice
from vnodeslice._api.kinds import MemberHealth, MemberSpec, Watches
from vnodeslice._informer.store import InformerStore
from vnodeslice._membership.actions import State
from vnodeslice._membership.health import HealthMonitor
from vnodeslice._membership.heartbeats import Attempt, HeartbeatScheduler, Renewed
from vnodeslice._membership.state_machine import MemberConfig, MemberStateMachine
from vnodeslice._membership.work_queue import WorkQueue


class Watched:
    def __init__(self, *, listed=True):
        self.machine = MemberStateMachine(MemberConfig(MemberSpec(ring="r", identity="m")), Random(1))
        self.store, self.queue = InformerStore("v1/pods"), WorkQueue(self.machine.gate, Random(1))
        self.monitor = HealthMonitor(self.machine)
        self.monitor.queues["pods"] = self.queue
        slices = self.machine.slices
        slices.add_store(self.store, 0)
        slices.set_ring(ring())
        slices.register("me", lease(), 0)
        slices.observe(vslice(0), 0)
        if listed:
            run_list(self.store, 1, 10, entry("x", 8))
        self.at(0)

    def at(self, now):
        self.machine.slices.advance(now)
        self.monitor.assess(now)
        return self.monitor.report(now)

    def fail(self, now):
        self.queue.add("x", A.start)
        self.queue.failed(self.queue.take(now)[0], now, "ValueError: no")


def test_a_slice_is_reported_with_its_cause_once_it_has_not_opened_for_ten_seconds():
    member = Watched(listed=False)
    assert member.at(9) == MemberHealth()
    assert member.at(10).unopened[0].cause == "the cache of v1/pods is still filling"
    member.store.status.failed("list", "403 Forbidden", 10)
    assert member.at(11).unopened[0].cause == "cannot read v1/pods: 403 Forbidden"
    assert member.monitor.problem.startswith("1 slices are not open, such as s0")


def test_a_slice_is_reported_before_a_short_warm_timeout_passes_it_on():
    member = Watched(listed=False)
    member.machine.slices.set_timeouts(warm=8, drain=30)
    assert (member.at(3).unopened_count, member.at(4).unopened_count) == (0, 1)


def test_a_failing_watch_leaves_keys_without_a_worker_only_if_they_depend_on_it():
    member = Watched()
    for now in (1, 5):
        member.store.status.failed("watch", f"error at {now}", now)
    assert (member.at(10), member.at(11).failing_watches[0].error) == (MemberHealth(), "error at 5")
    member.store.status.needed = False
    assert (member.at(12).failing_watches, member.at(12).failing[0].controller) == ([], "informer")


@pytest.mark.parametrize(("broken_at", "reported_at"), [(2, 30), (0.5, 20)])
def test_a_watch_that_an_outage_has_broken_gets_ten_seconds_from_its_end(broken_at, reported_at):
    member, answer = Watched(), Renewed("me", RENEWED, after_outage=True)
    member.machine.state = State.ACTIVE
    member.machine.slice_watch.heartbeat_answered(answer, 1)
    member.store.status.failed("watch", "refused", broken_at)
    for now in range(20, 40):
        if member.at(now).failing_watches:
            break
        member.machine.slice_watch.heartbeat_answered(answer, now)
    assert now == reported_at


def test_a_key_is_failing_after_three_failures_over_five_seconds_until_it_succeeds():
    member = Watched()
    for now in (1, 1.1):
        member.fail(now)
    assert member.at(8) == MemberHealth()
    member.fail(8)
    assert (member.at(9).failing_count, member.monitor.problem) == (1, "")
    member.queue.done(member.queue.take(20)[0], 20, exists=True)
    assert member.at(20) == MemberHealth()


def test_queue_depth_is_reported_only_once_a_key_has_waited_for_a_minute():
    member = Watched()
    for index in range(40):
        member.queue.add(f"key-{index}", A.start)
    assert (member.at(59), member.at(60)) == (MemberHealth(), MemberHealth(queued=40, backlog=True))
    while taken := member.queue.take(61):
        member.queue.done(taken[0], 61, exists=True, error="PermanentError")
    assert (member.at(61).failing_count, len(member.at(61).failing), member.at(61).backlog) == (40, 32, False)


def test_the_heartbeat_thread_reports_a_blocked_event_loop():
    monitor = Watched().monitor
    assert (monitor.report(10).stalled, "event loop" in monitor.report(11).stalled) == ("", True)


def test_what_is_watched_is_reported_only_if_it_has_changed_since_the_registration():
    member = Watched()
    member.machine.watches = member.machine.registered_watches = Watches(fingerprint="a")
    assert member.at(1).watches is None
    member.machine.watches = Watches(fingerprint="b")
    assert member.at(2).watches.fingerprint == "b"


def test_under_a_long_lease_a_problem_and_its_end_are_still_reported_soon():
    def health(now):
        return MemberHealth(stalled="yes" if 100 <= now < 110 else "")

    scheduler, sent = HeartbeatScheduler(ME, lease(3600), Random(1), health), []
    for now in range(300):
        if isinstance(attempt := scheduler.poll(now, suspended=False), Attempt):
            sent.append((now, attempt.spec.health.stalled))
            scheduler.finish(attempt, type(RENEWED)(lease_duration_seconds=3600), now)
    assert sent == [(0, ""), (100, "yes"), (108, "yes"), (116, ""), (124, ""), (132, "")]
