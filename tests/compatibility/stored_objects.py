"""Fills a namespace with objects in every state, and with every field set, by acting as members over HTTP."""

import json

from tests.support import API, wait_for

TYPE = {"apiVersion": "loadbalance.k8s.io/v1"}
FINALIZER = "example.com/keep"
# Nothing here may time out while the server is upgraded.
LONG_TIMEOUTS = {"leaseDurationSeconds": 3600, "warmTimeoutSeconds": 3000, "drainTimeoutSeconds": 2000}
METADATA = {
    "labels": {"example.com/team": "web"},
    "annotations": {"example.com/note": 'Grüße, 世界 🌍 "quoted"\n'},
    "ownerReferences": [
        {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web", "uid": "1234", "controller": True}
    ],
}


class StoredObjects:
    def __init__(self, api, namespace):
        self._api = api
        self.path = f"{API}/namespaces/{namespace}"
        api.create("/api/v1/namespaces", {"metadata": {"name": namespace}})

    def create_all(self):
        """Create the rings `moving`, `capped`, `loaded` and `deleted`."""
        # The server's request metrics count a watch only once it has ended.
        with self._api.watch(f"{self.path}/rings") as events:
            self.create_ring("moving", slices=8, shardBy="Namespace", maxSlicesPerMember=8)
            assert next(events)["type"] == "ADDED"
        assert self.apply("rings", "Ring", "moving", "operator", {"maxSlicesPerMember": 8}).ok
        self.join("moving", "old")
        self.wait_for_phases("moving", Active=8)
        pin = {"metadata": {"labels": METADATA["labels"]}, "spec": {"pinnedTo": "old"}}
        self._api.merge(f"{self.path}/virtualnodeslices/moving-00007", pin)
        self.join("moving", "new")
        self.wait_for_phases("moving", Active=4, Warming=4)
        self.heartbeat("new", ready=self.slices("moving", "Warming")[:2])
        self.heartbeat("old", released=self.slices("moving", "Draining")[:1])
        self.wait_for_phases("moving", Active=5, Warming=2, Draining=1)

        self.create_ring("capped", slices=3, shardBy="UID", maxSlicesPerMember=2, paused=True)
        self.join("capped", "full")
        self.wait_for_phases("capped", Active=2, Pending=1)

        self.create_ring("loaded", slices=2, balanceBy="Load")
        self.join("loaded", "busy")
        self.wait_for_phases("loaded", Active=2)

        self.create_ring("deleted", slices=1)
        self.join("deleted", "leaving")
        self.wait_for_phases("deleted", Active=1)
        assert self._api.delete(f"{self.path}/rings/deleted").ok
        self.wait_for_phases("deleted", Draining=1)

    def report_load(self):
        """A server takes its first load report 15 s after it has started."""
        slices = [_report(vslice) | {"cost": 0.25, "objects": 5} for vslice in self.slices("loaded")]
        load = {"cost": 0.5, "objects": 10, "busy": 1.5, "workers": 8, "slices": slices}

        def stored():
            self.heartbeat("busy", load=load)
            return "load" in self.read("members/busy")["status"]

        wait_for(stored, "the load report to be stored", timeout=60, interval=0.5)

    def create_ring(self, name, **spec):
        metadata = {"name": name, "finalizers": [FINALIZER], **METADATA}
        spec = {"settleSeconds": 0, **LONG_TIMEOUTS, **spec}
        self._api.create(f"{self.path}/rings", {**TYPE, "kind": "Ring", "metadata": metadata, "spec": spec})

    def join(self, ring, name):
        spec = {"ring": ring, "identity": name, "weight": 7, "address": "[::1]:8081"}
        member = {**TYPE, "kind": "Member", "metadata": {"name": name, **METADATA}, "spec": spec}
        self._api.create(f"{self.path}/members", member)

    def apply(self, plural, kind, name, manager, spec):
        return self._api.patch(
            f"{self.path}/{plural}/{name}",
            params={"fieldManager": manager},
            data=json.dumps({**TYPE, "kind": kind, "metadata": {"name": name}, "spec": spec}),
            headers={"Content-Type": "application/apply-patch+yaml"},
        )

    def heartbeat(self, name, *, ready=(), released=(), **spec):
        member = {"name": name, "uid": self.read(f"members/{name}")["metadata"]["uid"]}
        spec |= {
            "member": member,
            "ready": list(map(_report, ready)),
            "released": list(map(_report, released)),
        }
        return self._api.create(f"{self.path}/heartbeats", {**TYPE, "kind": "Heartbeat", "spec": spec})[
            "status"
        ]

    def read(self, path, **params):
        return self._api.read(f"{self.path}/{path}", **params)

    def read_all(self):
        return {plural: self.read(plural)["items"] for plural in ("rings", "members", "virtualnodeslices")}

    def slices(self, ring, phase=None):
        selector = f"spec.ring={ring}" + (f",status.phase={phase}" if phase else "")
        return self.read("virtualnodeslices", fieldSelector=selector)["items"]

    def wait_for_phases(self, ring, **counts):
        """Wait until so many slices are in each phase, and the Ring's status has caught up with them."""
        expected = sorted(phase for phase, count in counts.items() for _ in range(count))
        moving = counts.get("Warming", 0) + counts.get("Draining", 0)
        pending = counts.get("Pending", 0)

        def reached():
            status = self.read(f"rings/{ring}")["status"]
            summary = [status[name] for name in ("activeSlices", "movingSlices", "pendingSlices")]
            phases = sorted(vslice["status"]["phase"] for vslice in self.slices(ring))
            return phases == expected and summary == [len(expected) - pending, moving, pending]

        wait_for(reached, f"the slices of {ring} to be {counts}", timeout=60, interval=0.1)


def _report(vslice):
    return {"slice": vslice["metadata"]["name"], "epoch": vslice["status"]["epoch"]}
