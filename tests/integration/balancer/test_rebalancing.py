"""Real replicas join, leave and die on a real control plane, and the history checker reads their records."""

import base64
import json
from collections import Counter

import pytest

from tests.support import API, wait_for
from vnodeslice_tools.demo.fleet import DemoFleet
from vnodeslice_tools.demo.replica import RING

SLICES = 32
LEASE_SECONDS = 6


@pytest.fixture(scope="module")
def sandbox(new_module_sandbox):
    """This module has its own sandbox, so that no other test writes to its etcds."""
    return new_module_sandbox(replicas=2, events_etcd=True)


def stored(sandbox, etcd):
    """Return the last revision of each key, and the revision of the whole store."""
    reply = json.loads(sandbox.etcdctl(etcd, "get", "", "--prefix", "--keys-only", "--write-out=json").stdout)
    return {base64.b64decode(kv["key"]).decode(): kv["mod_revision"] for kv in reply["kvs"]}, reply["header"][
        "revision"
    ]


def test_heartbeats_write_to_neither_etcd(sandbox, api, namespace):
    """Heartbeats keep a real member alive for longer than its lease, and nothing is stored meanwhile."""
    ring = {"slices": 4, "leaseDurationSeconds": LEASE_SECONDS}
    members = f"{API}/namespaces/{namespace}/members"
    with DemoFleet(sandbox, namespace, objects=0, ring_spec=ring) as fleet:
        fleet.start("a")
        fleet.settle()
        wait_for(
            lambda: api.read(f"{API}/namespaces/{namespace}/rings/{RING}")["status"]["activeSlices"] == 4,
            "the Ring's status",
        )
        registered = api.read(members)["items"]
        ours, (core, _) = stored(sandbox, "etcd-0"), stored(sandbox, "core-etcd")
        with api.watch(members, resourceVersion=ours[1], timeoutSeconds=LEASE_SECONDS + 2) as events:
            assert list(events) == []
        assert api.read(members)["items"] == registered
        assert stored(sandbox, "etcd-0") == ours
        changed = {key for key, _ in stored(sandbox, "core-etcd")[0].items() ^ core.items()}
        own = "/registry/leases/kube-system/apiserver-"  # kube-apiserver renews a Lease of its own.
        assert [key for key in changed if not key.startswith(own)] == []
        fleet.terminate("a")


def owners_and_epochs(fleet):
    return {
        s["metadata"]["name"]: (s["status"]["owner"]["identity"], s["status"]["epoch"])
        for s in fleet.slices()
    }


def step(fleet, action):
    """Run the action, wait for the ring to settle, and return (old owner, new owner) for each new grant."""
    before = owners_and_epochs(fleet)
    action()
    fleet.settle()
    after = owners_and_epochs(fleet)
    counts = Counter(owner for owner, _ in after.values())
    assert (counts.keys(), counts.total()) == (set(fleet.live), SLICES)
    assert max(counts.values()) - min(counts.values()) <= 1
    return [(before[name][0], after[name][0]) for name in before if before[name] != after[name]]


def owned_by(fleet, identity):
    return sum(owner == identity for owner, _ in owners_and_epochs(fleet).values())


def test_join_leave_and_kill(sandbox, api, namespace):
    ring = {"slices": SLICES, "leaseDurationSeconds": LEASE_SECONDS}
    with DemoFleet(sandbox, namespace, objects=200, ring_spec=ring) as fleet:
        fleet.start("a")
        fleet.settle()

        # A join moves the new member's share, rounded down, and nothing else.
        assert step(fleet, lambda: fleet.start("b")) == [("a", "b")] * (SLICES // 2)
        assert [to for _, to in step(fleet, lambda: fleet.start("c"))] == ["c"] * (SLICES // 3)

        # When a member leaves or dies, only its own slices move.
        had = owned_by(fleet, "a")
        assert [old for old, _ in step(fleet, lambda: fleet.terminate("a"))] == ["a"] * had

        orphans = {key for key, owner in fleet.key_owners().items() if owner == "b"}
        members = f"{API}/namespaces/{namespace}/members"
        version = api.read(members)["metadata"]["resourceVersion"]
        killed_at = []
        assert step(fleet, lambda: killed_at.append(fleet.kill("b"))) == [("b", "c")] * (SLICES // 2)
        with api.watch(members, resourceVersion=version) as events:
            expiry = next(event["object"] for event in events if event["type"] == "DELETED")

        verdict = fleet.verdict()
        fleet.terminate("c")
        assert verdict.findings == []
        assert sum(len(work.writes) for work in fleet.history()) > 0, (
            "without writes, the check for missed writes proves nothing"
        )

        # All keys of the dead member are reconciled again, with tokens from after its lease expired.
        taken_over = [h.after for h in verdict.handoffs if h.after.start > killed_at[0]]
        assert Counter(work.key for work in taken_over) == Counter(orphans)
        assert expiry["spec"]["identity"] == "b"
        assert min(work.token for work in taken_over) > int(expiry["metadata"]["resourceVersion"])

        # No key passed through a third member on its way to its new owner.
        assert {(h.before.member, h.after.member) for h in verdict.handoffs} <= {
            ("a", "b"),
            ("a", "c"),
            ("b", "c"),
        }
