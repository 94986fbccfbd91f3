"""Real replicas join, leave and die, on a real control plane. Their own records are the evidence."""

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
    """Its own, so that nothing else writes to its etcds."""
    return new_module_sandbox(replicas=2, events_etcd=True)


def stored(sandbox, etcd):
    """Each key's last revision, and the whole store's."""
    reply = json.loads(sandbox.etcdctl(etcd, "get", "", "--prefix", "--keys-only", "--write-out=json").stdout)
    return {base64.b64decode(kv["key"]).decode(): kv["mod_revision"] for kv in reply["kvs"]}, reply["header"][
        "revision"
    ]


def test_heartbeats_write_to_neither_etcd(sandbox, api, namespace):
    """A real member outlives its lease, on heartbeats alone, and meanwhile nothing is stored."""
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
        own = "/registry/leases/kube-system/apiserver-"  # kube-apiserver renews a Lease of its own
        assert [key for key in changed if not key.startswith(own)] == []
        fleet.terminate("a")


def holdings(fleet):
    return {
        s["metadata"]["name"]: (s["status"]["owner"]["identity"], s["status"]["epoch"])
        for s in fleet.slices()
    }


def step(fleet, action):
    """Act, let the ring settle, and return each slice that was granted anew as (from, to)."""
    before = holdings(fleet)
    action()
    fleet.settle()
    after = holdings(fleet)
    counts = Counter(owner for owner, _ in after.values())
    assert (counts.keys(), counts.total()) == (set(fleet.live), SLICES)
    assert max(counts.values()) - min(counts.values()) <= 1
    return [(before[name][0], after[name][0]) for name in before if before[name] != after[name]]


def owned_by(fleet, identity):
    return sum(owner == identity for owner, _ in holdings(fleet).values())


def test_join_leave_and_kill(sandbox, api, namespace):
    ring = {"slices": SLICES, "leaseDurationSeconds": LEASE_SECONDS}
    with DemoFleet(sandbox, namespace, objects=200, ring_spec=ring) as fleet:
        fleet.start("a")
        fleet.settle()

        # A join moves the newcomer's share, rounded down, and nothing else.
        assert step(fleet, lambda: fleet.start("b")) == [("a", "b")] * (SLICES // 2)
        assert [to for _, to in step(fleet, lambda: fleet.start("c"))] == ["c"] * (SLICES // 3)

        # A leave, and a death, move what that member had, and nothing else.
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
        assert sum(len(work.writes) for work in fleet.history()) > 0, "or no write could have been missed"

        # The dead member's keys are all at work again, under tokens from after its lease ran out.
        taken_over = [h.after for h in verdict.handoffs if h.after.start > killed_at[0]]
        assert Counter(work.key for work in taken_over) == Counter(orphans)
        assert expiry["spec"]["identity"] == "b"
        assert min(work.token for work in taken_over) > int(expiry["metadata"]["resourceVersion"])

        # Nor did a key make a detour within a step.
        assert {(h.before.member, h.after.member) for h in verdict.handoffs} <= {
            ("a", "b"),
            ("a", "c"),
            ("b", "c"),
        }
