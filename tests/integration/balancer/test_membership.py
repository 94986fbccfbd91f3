"""Tests the membership protocol with plain HTTP requests to a real server, with real leases."""

from unittest.mock import ANY

import pytest

from tests.integration.balancer.ring_client import RingClient, reports
from tests.support import API, Api, wait_for


@pytest.fixture
def ring(api, namespace):
    return RingClient(api, namespace)


def test_a_slice_moves_through_the_barrier_and_each_member_sees_only_its_own(ring):
    a = ring.join("a")
    ring.wait_for(4, "status.owner.name=a")
    with ring.api.watch(f"{ring.base}/virtualnodeslices", fieldSelector="member=b") as events:
        b = ring.join("b")
        moving = ring.wait_for(2, "member=b")
        status = ring.heartbeat(b, ready=reports(moving)).json()["status"]
        assert status.pop("maxHedges") > 0
        assert status.pop("intervalMilliseconds") > 0
        assert status.pop("slicesResourceVersion").isdecimal()
        assert status == {
            "phase": "Active",
            "leaseDurationSeconds": 120,
            "warmTimeoutSeconds": ANY,
            "drainTimeoutSeconds": ANY,
        }
        ring.wait_for(2, "status.phase=Draining,status.owner.name=a")
        assert ring.heartbeat(a, released=reports(moving)).status_code == 201
        seen = [next(events) for _ in range(6)]
    steps = [(event["type"], event["object"]["status"]["phase"]) for event in seen]
    assert steps == [("ADDED", "Warming")] * 2 + [("MODIFIED", "Draining")] * 2 + [("MODIFIED", "Active")] * 2
    assert seen[-1]["object"]["status"]["epoch"] > seen[0]["object"]["status"]["epoch"]
    assert seen[-1]["object"]["status"]["lastIdentity"] == "a"
    assert len(ring.slices("member=a")) == 2


def test_tables_show_the_state_of_rings_members_and_slices(ring, sandbox, namespace):
    ring.join("a")
    ring.wait_for(4, "status.owner.name=a")
    ring.join("b", weight=300)
    wait_for(lambda: ring.table("rings")[0]["Moving"] == 3, "the ring's status")
    assert ring.table("rings")[0].items() >= {"Members": 2, "Slices": "4/4", "Ready": "True"}.items()
    assert [(row["Slices"], row["Weight"]) for row in ring.table("members")] == [(4, 100), (0, 300)]
    assert sorted(row["Target"] for row in ring.table("virtualnodeslices")) == ["<none>", *"bbb"]

    def header(*args):
        return sandbox.kubectl("get", "-n", namespace, *args).stdout.splitlines()[0].split()

    assert header("rings") == ["NAME", "MEMBERS", "SLICES", "MOVING", "READY", "AGE"]
    assert header("members") == ["NAME", "RING", "PHASE", "SLICES", "WEIGHT", "AGE"]
    assert header("vns") == ["NAME", "RING", "OWNER", "PHASE", "TARGET", "EPOCH", "AGE"]
    assert header("vns", "-o", "wide")[7:9] == ["START", "END"]


def test_a_watch_on_members_shows_joining_leaving_and_expiry_and_an_update_keeps_the_lease(api, namespace):
    ring = RingClient(api, namespace, leaseDurationSeconds=3)
    ring.wait_for(4, "status.phase=Pending")
    with api.watch(f"{ring.base}/members", fieldSelector="spec.ring=web") as events:
        a = ring.join("a")
        wait_for(lambda: ring.heartbeat(a).ok and len(ring.slices("member=a")) == 4, "a's grants")
        api.merge(f"{ring.base}/members/a", {"spec": {"weight": 7}})
        forced = api.delete(
            f"{ring.base}/members/a", json={"gracePeriodSeconds": 0, "propagationPolicy": "Orphan"}
        )
        assert forced.json()["status"]["phase"] == "Leaving"
        seen = [next(events) for _ in range(4)]
    assert [(event["type"], event["object"]["status"]["phase"]) for event in seen] == [
        ("ADDED", "Active"),
        ("MODIFIED", "Active"),
        ("MODIFIED", "Leaving"),
        ("DELETED", "Leaving"),
    ]
    assert ring.heartbeat(a).status_code == 410
    ring.wait_for(4, "status.phase=Pending")


def test_heartbeats_keep_a_member_while_a_silent_one_expires(api, namespace):
    ring = RingClient(api, namespace, leaseDurationSeconds=3)
    a, _ = ring.join("a"), ring.join("b")

    def only_a_is_left():
        assert ring.heartbeat(a).status_code == 201
        return [member["metadata"]["name"] for member in api.read(f"{ring.base}/members")["items"]] == ["a"]

    wait_for(only_a_is_left, "b's expiry", interval=0.2)


def test_a_member_that_does_not_drain_is_evicted_and_its_lease_runs_out(api, namespace):
    ring = RingClient(api, namespace, leaseDurationSeconds=3, drainTimeoutSeconds=1)
    a = ring.join("a")
    wait_for(lambda: ring.heartbeat(a).ok and len(ring.slices("member=a")) == 4, "a's grants")
    api.delete(f"{ring.base}/members/a")
    refusal = wait_for(
        lambda: (reply := ring.heartbeat(a)).status_code != 201 and reply.json(), "eviction", interval=0.2
    )
    assert (refusal["code"], "evicted" in refusal["message"]) == (410, True)
    wait_for(
        lambda: ring.heartbeat(a).status_code == 410 and not ring.slices("member=a"), "expiry", interval=0.2
    )


def test_a_stopped_heartbeat_releases_all_slices_at_once(ring):
    a = ring.join("a")
    ring.wait_for(4, "status.owner.name=a")
    assert ring.heartbeat(a, stopped=True).status_code == 201
    assert ring.api.get(f"{ring.base}/members/a").status_code == 404
    assert len(ring.slices("status.phase=Pending")) == 4
    assert ring.heartbeat(a, stopped=True).status_code == 410


def test_a_heartbeat_must_name_the_right_uid_and_come_from_the_user_who_registered(ring, sandbox, namespace):
    a = ring.join("a")
    assert ring.heartbeat({"metadata": {"name": "a", "uid": "another"}}).status_code == 410
    kubeconfig = sandbox.service_account_kubeconfig(namespace, "other")
    sandbox.grant_member(namespace, "other")
    with Api(sandbox, kubeconfig=kubeconfig) as other:
        wait_for(lambda: "did not register" in ring.heartbeat(a, other, stopped=True).text, "the refusal")
        assert ring.heartbeat(a, other).status_code == 403
    assert ring.heartbeat(a).status_code == 201


def test_any_replica_knows_a_member_as_soon_as_it_is_created(ring, sandbox):
    with Api(sandbox, "server-0") as first, Api(sandbox, "server-1") as second:
        ring.api = first
        for number in range(20):
            assert ring.heartbeat(ring.join(f"m{number}", weight=0), second).status_code == 201


def test_joining_needs_the_same_ring_and_one_that_is_not_being_deleted(ring):
    missing = ring.try_join("x", ring="other")
    assert (missing.status_code, missing.json()["details"]["kind"]) == (404, "rings")
    assert ring.try_join("x", ringUID="another").status_code == 409
    a = ring.join("a")
    assert a["spec"]["ringUID"] == ring.created["metadata"]["uid"]
    owned = ring.wait_for(4, "status.owner.name=a")
    ring.api.delete(f"{ring.base}/rings/web")
    assert "being deleted" in ring.try_join("x").json()["message"]
    ring.api.merge(f"{ring.base}/rings/web", {"metadata": {"finalizers": None}})
    ring.wait_for(4, "status.phase=Draining")
    assert ring.heartbeat(a, released=reports(owned)).json()["status"]["phase"] == "Leaving"
    wait_for(lambda: ring.api.get(f"{ring.base}/rings/web").status_code == 404, "the ring to be deleted")
    assert ring.slices("") == []


def test_no_write_changes_ownership_or_a_lease(ring):
    a = ring.join("a")
    vslice = ring.wait_for(4, "status.owner.name=a")[0]
    path, member = f"{ring.base}/virtualnodeslices/{vslice['metadata']['name']}", f"{ring.base}/members/a"
    changed = ring.api.merge(path, {"status": {"owner": None, "epoch": 1}, "metadata": {"labels": None}})
    assert changed == vslice
    status = {"phase": "Evicted", "leaseDurationSeconds": 1, "registeredBy": "x"}
    assert ring.api.merge(member, {"status": status})["status"] == a["status"]
    merge = {"Content-Type": "application/merge-patch+json"}
    for target, patch, field in [
        (path, {"spec": {"start": "0x1"}}, "spec.start"),
        (path, {"metadata": {"finalizers": ["a.b/c"]}}, "metadata.finalizers"),
        (member, {"metadata": {"finalizers": ["a.b/c"]}}, "metadata.finalizers"),
        (member, {"spec": {"ring": "other"}}, "spec.ring"),
        (member, {"spec": {"identity": "other"}}, "spec.identity"),
        (member, {"spec": {"ringUID": "other"}}, "spec.ringUID"),
        (f"{ring.base}/rings/web", {"spec": {"slices": 5}}, "spec.slices"),
        (f"{ring.base}/rings/web", {"spec": {"shardBy": "UID"}}, "spec.shardBy"),
    ]:
        refusal = ring.api.patch(target, json=patch, headers=merge).json()
        assert (refusal["code"], refusal["details"]["causes"][0]["field"]) == (422, field)
    assert ring.api.delete(path).status_code == 405
    assert ring.api.post(f"{ring.base}/virtualnodeslices", json=vslice).status_code == 405


@pytest.mark.parametrize(
    ("name", "spec", "field"),
    [
        ("web", {"slices": 0}, "spec.slices"),
        ("web", {"slices": 65_537}, "spec.slices"),
        ("web", {"slices": "many"}, "spec.slices"),
        ("web", {"shardBy": "name"}, "spec.shardBy"),
        ("web", {"leaseDurationSeconds": 1}, "spec.leaseDurationSeconds"),
        ("w" * 58, {}, "metadata.name"),
        ("a.b", {}, "metadata.name"),
    ],
)
def test_an_invalid_ring_is_a_422_that_names_the_field(api, name, spec, field):
    reply = api.post(f"{API}/namespaces/default/rings", json={"metadata": {"name": name}, "spec": spec})
    assert reply.status_code == 422
    assert [cause["field"] for cause in reply.json()["details"]["causes"]] == [field]
    assert field in reply.json()["message"]
