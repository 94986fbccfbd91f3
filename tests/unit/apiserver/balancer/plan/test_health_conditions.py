"""The Ring's status says what its members report."""

from tests.support.model_ring import ModelRing, balanced, warming
from vnodeslice._api.kinds import FailingWatch, UnopenedSlice, Watches
from vnodeslice_server.balancer.plan import phases

FORBIDDEN = [FailingWatch(resource="apps/v1/deployments", error="403 Forbidden")]


def unopened(model, index):
    vslice = model.vslice(index).obj
    return UnopenedSlice(slice=vslice.metadata.name, epoch=vslice.status.epoch, cause="the list is forbidden")


def watching(namespace):
    return Watches(fingerprint=namespace, items=["singleton census", f"v1/pods in {namespace}"])


def test_a_healthy_ring_has_every_condition_with_ready_and_balanced_first():
    conditions = balanced("a", slices=1).status.conditions
    assert [(each.type, each.status) for each in conditions[:4]] == [
        ("Ready", "True"),
        ("Balanced", "True"),
        ("Degraded", "False"),
        ("MembersDiffer", "False"),
    ]


def test_unopened_slices_count_until_they_change_hands():
    model = balanced("a", slices=3)
    model.report_health("a", unopened_count=2, unopened=[unopened(model, 0), unopened(model, 1)])
    assert (model.status.unopened_slices, model.reasons["Balanced"]) == (2, "SlicesNotOpen")
    assert model.condition("Ready").message == (
        "Slices that have an owner but are not open: web-00000, web-00001. Their owners: a. "
        "a reports: the list is forbidden."
    )
    for index, left in ((0, 1), (1, 0)):
        model.report("a", released=[model.vslice(index)])
        model.step()
        assert (model.counts(), model.status.unopened_slices) == ({"a": 3}, left)
    assert model.reasons["Ready"] == "AllOwned"


def test_unlisted_slices_count_up_to_the_number_that_the_member_owns():
    model = balanced("a", slices=40)
    model.report_health("a", unopened_count=99, unopened=[unopened(model, index) for index in range(32)])
    assert model.status.unopened_slices == 40
    assert "web-00004 and 35 more." in model.condition("Ready").message


def test_all_slices_of_a_stalled_member_count_until_it_is_gone():
    model = balanced("a", "b", slices=6)
    model.report_health("b", stalled="its event loop is blocked")
    assert (model.reasons["Ready"], model.status.unopened_slices) == ("MemberStalled", 3)
    assert "b reports: its event loop is blocked." in model.condition("Ready").message
    model.expire("b")
    model.step(10)
    assert (model.reasons["Ready"], model.status.unopened_slices) == ("AllOwned", 0)


def test_a_failing_watch_counts_only_while_its_member_owns_slices():
    model = balanced("a", slices=1)
    model.join("b")
    model.report_health("b", failing_watches=FORBIDDEN)
    assert model.reasons["Ready"] == "AllOwned"
    model.expire("a")
    model.step(10)
    ready = model.condition("Ready")
    assert (ready.status, ready.reason) == ("False", "WatchFailing")
    assert "apps/v1/deployments" in ready.message
    assert "b reports: 403 Forbidden." in ready.message


def test_failing_keys_and_backlogs_degrade_a_ring_that_stays_ready():
    model = balanced("a", "b", "c", slices=3)
    model.report_health("a", backlog=True, queued=500)
    assert (model.reasons["Ready"], model.reasons["Degraded"]) == ("AllOwned", "Backlog")
    model.report_health("b", failing_count=2, queued=1)
    model.report_health("c", failing_count=3)
    status = model.status
    assert (model.reasons["Degraded"], status.failing_keys, status.queued_keys) == ("KeysFailing", 5, 501)
    assert "vnodeslice why web --failing" in model.condition("Degraded").message
    model.now += 15
    for name in "abc":
        model.report_health(name)
    assert (model.condition("Degraded").status, model.status.queued_keys) == ("False", 0)


def test_members_that_watch_different_things_are_named_with_the_difference():
    model = ModelRing(slices=1)
    model.join("a1", "a2", watches=watching("team-a"))
    model.join("released")
    assert model.condition("MembersDiffer").status == "False"
    model.join("b", watches=watching("team-b"))
    assert model.condition("MembersDiffer").message.endswith(
        'Group 1 (a1, a2) has "v1/pods in team-a". Group 2 (b) has "v1/pods in team-b".'
    )
    model.report_health("b", watches=watching("team-a"))
    assert model.condition("MembersDiffer").status == "False"
    model.report_health("a1", watches=watching("team-c"))
    assert model.condition("MembersDiffer").status == "True"
    model.commit(phases.evict(model.member("a1")))
    assert model.condition("MembersDiffer").status == "False"


def test_the_message_is_bounded_however_many_members_differ():
    model = ModelRing(slices=1)
    for number in range(200):
        model.join(f"m{number}", watches=watching(str(number)))
    message = model.condition("MembersDiffer").message
    assert (len(message) < 300, message.endswith("Further groups: 197.")) == (True, True)


def test_a_target_that_is_still_listing_gets_ten_warm_timeouts():
    model, _ = warming(warm_timeout_seconds=20)
    model.report_health("b", listing=True)
    model.step(199)
    assert (model.phases()["Warming"], model.view.backoffs) == (1, {})
    model.step(1)
    assert (model.phases(), len(model.view.backoffs)) == ({"Active": 2}, 1)


def test_a_target_has_time_to_report_ready_after_a_slow_list():
    model, _ = warming(warm_timeout_seconds=20)
    model.report_health("b", listing=True)
    model.step(50)
    model.report_health("b")
    model.step(19)
    assert model.phases()["Warming"] == 1
    model.step(1)
    assert model.phases() == {"Active": 2}
