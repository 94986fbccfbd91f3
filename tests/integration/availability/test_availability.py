"""Server replicas and etcd members are killed and restarted, without disturbing the controllers."""

import json
import os
import signal
import time

import pytest

from tests.support import API, Api, wait_for
from tests.support.scrape import Scrape
from tests.support.steady_controllers import steady_controllers

REPLICAS = ("server-0", "server-1")
ETCD = ("etcd-0", "etcd-1", "etcd-2")


@pytest.fixture(scope="module")
def sandbox(new_module_sandbox):
    options = {"replicas": 2, "etcd_members": 3, "events_etcd": True}
    return new_module_sandbox(**options, server_args=["--shutdown-delay-seconds=2"])


@pytest.fixture(scope="module")
def controllers(sandbox):
    with steady_controllers(sandbox, lease_seconds=10) as controllers:
        yield controllers


def is_planner(sandbox, replica):
    return Scrape.of(sandbox, replica).sum("vnodeslice_planner")


def planner_and_other(sandbox):
    (planner,) = wait_for(lambda: [name for name in REPLICAS if is_planner(sandbox, name)], "a planner")
    return planner, next(name for name in REPLICAS if name != planner)


def stored(sandbox, etcd, prefix):
    reply = sandbox.etcdctl(etcd, "get", prefix, "--prefix", "--keys-only", "--write-out=json")
    return {
        (kv["key"], kv["mod_revision"], kv.get("lease")) for kv in json.loads(reply.stdout).get("kvs", [])
    }


def test_every_replica_serves_every_request(sandbox, namespace):
    path = f"{API}/namespaces/{namespace}"
    with Api(sandbox, "server-0") as one, Api(sandbox, "server-1") as other:
        ring = one.create(f"{path}/rings", {"metadata": {"name": "r"}, "spec": {"slices": 3}})
        member = other.create(
            f"{path}/members", {"metadata": {"name": "m"}, "spec": {"ring": "r", "identity": "m"}}
        )
        reference = {"name": "m", "uid": member["metadata"]["uid"]}
        assert (
            one.create(f"{path}/heartbeats", {"spec": {"member": reference}})["status"]["phase"] == "Active"
        )
        with one.watch(f"{path}/members", resourceVersion=ring["metadata"]["resourceVersion"]) as events:
            assert next(events) == {"type": "ADDED", "object": member}
        wait_for(lambda: len(other.read(f"{path}/virtualnodeslices")["items"]) == 3, "the slices")
        token = one.read(f"{path}/virtualnodeslices", limit=2)["metadata"]["continue"]
        assert len(other.read(f"{path}/virtualnodeslices", **{"continue": token})["items"]) == 1
        other.create(f"{path}/heartbeats", {"spec": {"member": reference, "stopped": True}})
        assert one.get(f"{path}/members/m").status_code == 404


def test_events_report_member_churn_and_nothing_is_written_to_the_core_etcd(sandbox, api, namespace):
    path = f"{API}/namespaces/{namespace}"

    def join(name, lease_seconds):
        api.merge(f"{path}/rings/r", {"spec": {"leaseDurationSeconds": lease_seconds}})
        member = api.create(
            f"{path}/members", {"metadata": {"name": name}, "spec": {"ring": "r", "identity": name}}
        )
        return {"name": name, "uid": member["metadata"]["uid"]}

    def recorded_events():
        return {
            (e["type"], e["reason"], e["message"])
            for e in api.read(f"/api/v1/namespaces/{namespace}/events")["items"]
        }

    def has(reason):
        return any(each[1] == reason for each in recorded_events())

    def core_keys():
        # kube-apiserver renews its own Lease.
        own = stored(sandbox, "core-etcd", "/registry/leases/kube-system/apiserver-")
        return {
            key[:2] for key in stored(sandbox, "core-etcd", "") if key[0] not in {each[0] for each in own}
        }

    before = core_keys()
    spec = {"slices": 2, "settleSeconds": 0, "drainTimeoutSeconds": 1}
    api.create(f"{path}/rings", {"metadata": {"name": "r"}, "spec": spec})
    stubborn = {"spec": {"member": join("stubborn", 4)}}
    wait_for(
        lambda: api.post(f"{path}/heartbeats", json=stubborn).ok and has("Rebalanced"), "the first grants"
    )
    api.delete(f"{path}/members/stubborn")
    join("silent", 2)
    api.create(f"{path}/heartbeats", {"spec": {"member": join("polite", 60), "stopped": True}})
    wait_for(
        lambda: api.post(f"{path}/heartbeats", json=stubborn).status_code == 410, "the eviction", interval=0.2
    )
    expected = {
        ("Normal", "MemberJoined", "Joined: stubborn."),
        ("Normal", "Rebalanced", "Every member has its share. Members: 1. Slices moved: 2."),
        ("Normal", "MemberLeft", "Left after handing over: polite."),
        ("Warning", "MemberExpired", "Lease expired: silent."),
        ("Warning", "MemberEvicted", "Evicted for holding on to a Draining slice: stubborn."),
    }
    wait_for(lambda: expected <= recorded_events(), "the Events")

    described = sandbox.kubectl("describe", "ring", "r", "-n", namespace).stdout
    assert [described.count(message) for _, _, message in expected] == [1] * 5  # Only one replica sends.
    assert len(stored(sandbox, "events-etcd", f"/registry/events/{namespace}/")) >= 5
    assert core_keys() == before
    for replica in REPLICAS:
        scrape, ring = Scrape.of(sandbox, replica), {"ring_namespace": namespace, "ring": "r"}
        changes = ("joined", "left", "expired", "evicted")
        assert [scrape.sum("vnodeslice_ring_member_changes_total", change=c, **ring) for c in changes] == [
            3,
            1,
            1,
            1,
        ]
        assert scrape.sum("vnodeslice_ring_grants_total", cause="assignment", **ring) == 2


def test_planning_continues_while_events_cannot_be_stored(sandbox, api, namespace):
    path, pid = f"{API}/namespaces/{namespace}", sandbox.process("events-etcd").pid
    api.create(f"{path}/rings", {"metadata": {"name": "r"}, "spec": {"slices": 2, "settleSeconds": 0}})
    os.kill(pid, signal.SIGSTOP)
    try:
        api.create(f"{path}/members", {"metadata": {"name": "m"}, "spec": {"ring": "r", "identity": "m"}})
        wait_for(lambda: api.read(f"{path}/rings/r")["status"]["activeSlices"] == 2, "the grants")
    finally:
        os.kill(pid, signal.SIGCONT)


def test_the_planner_waits_a_full_lease_if_one_is_revoked_after_an_etcd_election(sandbox, api, namespace):
    path, lease = f"{API}/namespaces/{namespace}", 4

    def in_doubt():
        return [Scrape.of(sandbox, name).sum("vnodeslice_etcd_expiries_in_doubt") for name in REPLICAS]

    def owner():
        items = api.read(f"{path}/virtualnodeslices")["items"]
        return items and items[0]["status"].get("owner", {}).get("name")

    def etcdctl(name, *args):
        return json.loads(sandbox.etcdctl(name, *args, "--write-out=json").stdout)

    wait_for(lambda: in_doubt() == [0, 0], "expiries to be trusted after the start", interval=0.5)
    statuses = {name: etcdctl(name, "endpoint", "status")[0]["Status"] for name in ETCD}
    ids = {name: status["header"]["member_id"] for name, status in statuses.items()}
    leader, follower, _ = sorted(ETCD, key=lambda name: ids[name] != statuses[name]["leader"])
    spec = {"slices": 1, "settleSeconds": 0, "leaseDurationSeconds": lease}
    api.create(f"{path}/rings", {"metadata": {"name": "r"}, "spec": spec})
    member = api.create(
        f"{path}/members", {"metadata": {"name": "m"}, "spec": {"ring": "r", "identity": "m"}}
    )
    wait_for(owner, "the grant")
    sandbox.etcdctl(leader, "move-leader", f"{ids[follower]:x}")
    sent_at = time.monotonic()
    api.create(f"{path}/heartbeats", {"spec": {"member": {"name": "m", "uid": member["metadata"]["uid"]}}})
    # Revoke the lease early, as a deposed etcd leader may do when it resumes.
    (key,) = etcdctl(leader, "get", f"/vnodeslice/members/{namespace}/m")["kvs"]
    sandbox.etcdctl(leader, "lease", "revoke", f"{key['lease']:x}")
    wait_for(lambda: not owner(), "the slice to be taken")
    assert time.monotonic() >= sent_at + lease, "the slice's owner could still be working"
    wait_for(lambda: in_doubt() == [0, 0], "expiries to be trusted again", interval=0.5)


def test_metrics_show_the_ring_the_cache_and_every_etcd_member(sandbox, controllers):
    scrape, ring = Scrape.of(sandbox, "server-1"), {"ring_namespace": controllers.fleet.namespace}
    names = ("slices", "members", "unowned_slices", "moving_slices", "oldest_move_seconds")
    assert [scrape.sum(f"vnodeslice_ring_{name}", **ring) for name in names] == [8, 2, 0, 0, 0]
    assert scrape.sum("vnodeslice_cache_objects", resource="virtualnodeslices") == scrape.sum(
        "vnodeslice_ring_slices"
    )
    assert (scrape.sum("vnodeslice_etcd_up"), scrape.sum("vnodeslice_etcd_alarm")) == (3, 0)
    assert (
        0
        < scrape.sum("vnodeslice_etcd_db_size_bytes")
        < scrape.sum("vnodeslice_etcd_quota_bytes")
        == 3 * 2**33
    )
    assert scrape.sum("vnodeslice_etcd_request_duration_seconds_count", operation="range") > 0


def test_killing_the_planning_replica_expires_no_lease_and_moves_no_slice(sandbox, controllers):
    planner, other = planner_and_other(sandbox)
    sandbox.stop(planner, grace_seconds=0)
    wait_for(lambda: is_planner(sandbox, other), "the other replica to plan")
    controllers.assert_undisturbed()
    sandbox.restart(planner)


def test_a_rolling_restart_is_graceful_and_releases_the_planner_election_at_once(sandbox, controllers):
    for _ in REPLICAS:
        planner, other = planner_and_other(sandbox)
        election_key, logged = (
            stored(sandbox, "etcd-0", "/vnodeslice/planner"),
            len(sandbox.log(planner).read_text()),
        )
        with Api(sandbox, planner) as leaving, leaving.watch(f"{controllers.path}/members") as events:
            os.kill(sandbox.process(planner).pid, signal.SIGTERM)
            wait_for(lambda: leaving.get("/readyz").status_code == 500, "readiness to fail")
            served = leaving.get(f"{controllers.path}/rings")
            assert (served.status_code, served.headers["Connection"]) == (200, "close")
            assert {event["type"] for event in events} == {"ADDED"}  # A broken stream would raise.
        # The 4 s lease was renewed within a second of the signal, so it cannot have expired yet.
        assert stored(sandbox, "etcd-0", "/vnodeslice/planner") != election_key
        wait_for(lambda name=planner: not sandbox.running(name), "the replica to exit")
        assert "Traceback" not in sandbox.log(planner).read_text()[logged:]
        wait_for(lambda name=other: is_planner(sandbox, name), "the other replica to plan")
        sandbox.restart(planner)
        controllers.assert_undisturbed()


def test_etcd_endpoints_fail_over(sandbox, api, controllers):
    def writes(label):
        ring = api.read(f"{controllers.path}/rings")["items"][0]["metadata"]["name"]
        patch = {"json": {"metadata": {"labels": {"lost": label}}}}
        patch["headers"] = {"Content-Type": "application/merge-patch+json"}
        for replica in REPLICAS:
            with Api(sandbox, replica) as direct:
                wait_for(
                    lambda: direct.patch(f"{controllers.path}/rings/{ring}", **patch).ok,
                    f"a write at {replica}",
                )
                wait_for(
                    lambda: direct.get(f"{controllers.path}/rings").ok, f"a consistent read at {replica}"
                )

    def up():
        return Scrape.of(sandbox, "server-0").sum("vnodeslice_etcd_up")

    # Both replicas start on the first endpoint, and move on to the second. Then the second is frozen.
    for member, fault in zip(ETCD, (signal.SIGKILL, signal.SIGSTOP), strict=False):
        os.kill(sandbox.process(member).pid, fault)
        try:
            wait_for(lambda: api.get(f"{controllers.path}/rings").ok, "reads")
            writes(member)
            if fault == signal.SIGSTOP:
                controllers.assert_undisturbed_after_a_lease()
                assert up() == 2
        finally:
            sandbox.stop(member, grace_seconds=0)
        if fault == signal.SIGKILL:
            sandbox.restart(member)
    assert controllers.fleet.verdict().findings == []


def test_with_no_replica_left_clients_get_a_plain_text_503(sandbox, api):
    for replica in REPLICAS:
        sandbox.stop(replica, grace_seconds=0)
    reply = api.get(f"{API}/rings")
    assert reply.status_code == 503
    assert reply.headers["Content-Type"].startswith("text/plain")
