import pytest

from tests.support.model_registry import CALLER
from tests.support.model_ring import LEASE, balanced, warming
from vnodeslice._api.kinds import Heartbeat, HeartbeatSpec, MemberHealth, MemberReference, Report, Watches
from vnodeslice._api.meta import ObjectMeta
from vnodeslice_server.balancer.actions import ApplyReports, CommitWrites, ReadMember, RenewLease, SyncCache
from vnodeslice_server.balancer.heartbeat.steps import heartbeat_steps
from vnodeslice_server.balancer.plan import phases
from vnodeslice_server.balancer.plan.status import status_write
from vnodeslice_server.machinery.errors import StatusError
from vnodeslice_server.registry.strategy import Caller
from vnodeslice_server.storage.errors import Unavailable


class Driver:
    """Runs a member's heartbeats on the model, and records the type of each action."""

    def __init__(self, model, name):
        self.model, self.member, self.actions = model, model.member(name), []
        self.renewed_seconds = LEASE
        self.read = model.member
        self.commit = model.commit

    def send(self, caller=CALLER, **spec):
        model, meta = self.model, self.member.obj.metadata
        spec = HeartbeatSpec(member=MemberReference(name=meta.name, uid=meta.uid), **spec)
        heartbeat = Heartbeat(metadata=ObjectMeta(namespace="ns"), spec=spec)
        return self._run(
            heartbeat_steps(heartbeat, caller, model.cache, model.reports, model.departures, model.now)
        ).status

    def error_code(self, **options):
        with pytest.raises(StatusError) as raised:
            self.send(**options)
        return raised.value.code

    def _run(self, steps):
        try:
            action = next(steps)
            while True:
                self.actions.append(type(action))
                action = steps.send((self._perform(action), self.model.now))
        except StopIteration as finished:
            return finished.value

    def _perform(self, action):
        match action:
            case RenewLease():
                return self.renewed_seconds
            case ReadMember():
                return self.read(action.name)
            case SyncCache():
                return self.model.as_of
            case CommitWrites():
                return self.commit(*action.writes)
            case ApplyReports():
                return self._run(action.steps)


@pytest.fixture
def driver():
    return Driver(balanced("a", slices=1), "a")


def test_a_plain_heartbeat_only_renews_the_lease(driver):
    status = driver.send()
    assert (status.phase, status.lease_duration_seconds, driver.actions) == ("Active", LEASE, [RenewLease])


def test_a_health_report_that_changes_nothing_only_renews_the_lease(driver):
    driver.send(health=MemberHealth())
    assert driver.actions == [RenewLease]
    driver.send(health=MemberHealth(stalled="a\tb"))
    assert driver.model.member("a").obj.status.health.stalled == "a\\tb"
    driver.model.now, driver.actions = driver.model.now + 60, []
    driver.send(health=MemberHealth(stalled="a\tb"))
    assert driver.actions == [RenewLease]


def test_the_response_says_that_the_ring_was_deleted(driver):
    assert driver.send().reason == ""
    driver.model.delete_ring()
    driver.model.step()
    assert (driver.send().phase, driver.send().reason) == ("Leaving", "RingDeleted")


def test_a_410_says_whether_the_member_was_asked_to_leave():
    def causes(driver):
        with pytest.raises(StatusError) as raised:
            driver.send()
        assert raised.value.code == 410
        return [cause["reason"] for cause in raised.value.details.get("causes", ())]

    model = balanced("a", "b", "c", slices=3)
    expired, deleted, of_deleted_ring = (Driver(model, name) for name in "abc")
    model.commit(phases.mark_leaving(model.member("b"), model.as_of))
    model.commit(phases.mark_leaving(model.member("c"), model.as_of, "RingDeleted"))
    model.commit(phases.evict(model.member("b")))
    assert causes(deleted) == ["MemberDeleted"]
    for name in "abc":
        model.commit(phases.remove_member(model.member(name)))
    assert [causes(each) for each in (expired, deleted, of_deleted_ring)] == [
        [],
        ["MemberDeleted"],
        ["RingDeleted"],
    ]


def test_the_response_says_how_members_differ_while_they_do(driver):
    def response():
        model.commit(status_write(model.view, "", model.now, model.as_of)[0])
        return driver.send().members_differ

    model = driver.model
    for name in "bc":
        model.join(name, watches=Watches(fingerprint=name))
    assert response() == model.condition("MembersDiffer").message
    model.expire("c")
    assert response() == ""


def test_reports_are_applied_after_the_renewal_and_from_a_synced_cache():
    model, index = warming()
    driver, vslice = Driver(model, "b"), model.vslice(index).obj
    driver.send(ready=[Report(slice=vslice.metadata.name, epoch=vslice.status.epoch)])
    assert driver.actions == [RenewLease, ApplyReports, SyncCache, CommitWrites, SyncCache]
    assert model.vslice(index).obj.status.phase == "Draining"


def test_the_response_names_the_last_change_to_the_member_s_slices_even_one_that_took_a_slice_away():
    model, index = warming()
    vslice = model.vslice(index).obj
    report = Report(slice=vslice.metadata.name, epoch=vslice.status.epoch)
    assert Driver(model, "b").send().slices_resource_version == vslice.metadata.resource_version
    Driver(model, "b").send(ready=[report])
    status = Driver(model, "a").send(released=[report])
    assert model.vslice(index).obj.status.owner.name == "b"
    assert status.slices_resource_version == str(model.vslice(index).revision)


def test_the_members_share_the_hedges_that_the_server_allows(driver):
    alone = driver.send().max_hedges
    for name in "bcd":
        driver.model.join(name)
    assert driver.send().max_hedges == alone // 4 > 0


def test_a_member_that_the_cache_lacks_is_gone_only_if_a_consistent_read_agrees(driver):
    driver.model.expire("a")
    assert (driver.error_code(), driver.actions) == (410, [ReadMember])
    driver.read = lambda name: driver.member
    assert driver.send().lease_duration_seconds == LEASE


def test_a_new_member_with_the_same_name_is_not_renewed(driver):
    driver.model.expire("a")
    driver.model.join("a")
    assert (driver.error_code(), driver.actions) == (410, [ReadMember])


def test_a_failed_renewal_is_final_only_if_the_member_is_gone(driver):
    driver.renewed_seconds = 0
    with pytest.raises(Unavailable):
        driver.send()
    driver.read = lambda name: None
    assert driver.error_code() == 410


def test_an_evicted_member_is_not_renewed_but_may_stop(driver):
    driver.model.commit(phases.evict(driver.member))
    assert (driver.error_code(), driver.actions) == (410, [])
    driver.send(stopped=True)
    assert (driver.model.member("a"), driver.model.phases()) == (None, {"Pending": 1})


@pytest.mark.parametrize("stopped", [False, True])
def test_a_dry_run_and_another_user_s_heartbeat_cause_no_action(driver, stopped):
    driver.send(Caller(CALLER.user, dry_run=True), stopped=stopped)
    assert driver.error_code(caller=Caller("other"), stopped=stopped) == 403
    assert driver.actions == []


def test_writes_that_keep_failing_their_guards_are_tried_eight_times(driver):
    driver.commit = lambda *writes: None
    with pytest.raises(Unavailable):
        driver.send(stopped=True)
    assert driver.actions == [SyncCache, CommitWrites] * 8
