"""A fleet of the demo's controller, with its Ring and ConfigMaps in one namespace."""

import contextlib
from collections import Counter
from typing import Any, Self

from vnodeslice._api.hashing import hash_key, parse_bound
from vnodeslice._api.kinds import resource_path
from vnodeslice._api.ranges import Range, RangeMap
from vnodeslice_tools.cluster import Cluster, TimedOut, wait_until
from vnodeslice_tools.demo.replica import RING
from vnodeslice_tools.fleet.namespace import prepare_namespace
from vnodeslice_tools.fleet.records import now
from vnodeslice_tools.fleet.replicas import Fleet, Replica
from vnodeslice_tools.history import Settled, Verdict, check
from vnodeslice_tools.sandbox import Sandbox
from vnodeslice_tools.shipped import condition


class DemoFleet(Fleet):
    """Every replica must run until it is told to stop, and must then exit with status 0."""

    def __init__(self, sandbox: Sandbox, namespace: str, *, objects: int, ring_spec: dict[str, Any]) -> None:
        names = [f"item-{index:04}" for index in range(objects)]
        kubeconfig = prepare_namespace(sandbox, namespace, RING, ring_spec, names)
        super().__init__(sandbox.directory / "run" / f"fleet-{namespace}", kubeconfig)
        self.namespace = namespace
        self.keys = [f"{namespace}/{name}" for name in names]
        self._cluster = Cluster(sandbox.kubeconfig)
        self._stopped: set[str] = set()

    def __enter__(self) -> Self:
        self._cluster.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            super().__exit__()
        finally:
            self._cluster.__exit__()

    def start(self, identity: str, **variables: str) -> Replica:
        program = ["-m", "vnodeslice_tools.demo.replica", identity, self.directory / f"{identity}.jsonl"]
        flags = [f"--namespace={self.namespace}", f"--workers={len(self.keys) or 1}", "--end-with-stdin"]
        return self.launch(identity, *program, *flags, **variables)

    def terminate(self, identity: str) -> None:
        """Send SIGTERM, and wait for a clean exit."""
        self._stopped.add(identity)
        if status := self.replicas[identity].terminate():
            raise self.replicas[identity].error(f"exited with status {status} after SIGTERM")

    def kill(self, identity: str) -> float:
        """Send SIGKILL, and return the time at which it was sent."""
        self._stopped.add(identity)
        killed_at = now()
        self.replicas[identity].kill()
        return killed_at

    def slices(self) -> list[Any]:
        """Return the ring's slices, in the order of their ranges."""
        path = resource_path("virtualnodeslices", self.namespace)
        items = self._cluster.get(path, fieldSelector=f"spec.ring={RING}")["items"]
        return sorted(items, key=lambda vslice: parse_bound(vslice["spec"]["start"]))

    def key_owners(self) -> dict[str, str]:
        """Return the identity of each key's owner. Keys whose owner is not running are left out."""
        owners, live = RangeMap[str](), self.live
        for vslice in self.slices():
            if (owner := vslice["status"].get("owner", {}).get("identity")) in live:
                owners.add(Range(*(parse_bound(vslice["spec"][bound]) for bound in ("start", "end"))), owner)
        return {key: owner for key in self.keys if (owner := owners.at(hash_key("Name", key)))}

    def settle(self, timeout_seconds: float = 120) -> None:
        """Wait until the ring is balanced over the live replicas, and every key has been reconciled again."""
        since = now()
        wait_until(lambda: self._unbalanced() or self._idle(since, {}), "the ring to settle", timeout_seconds)

    def work(self, timeout_seconds: float = 120) -> None:
        """Wait until every key has been reconciled again by its owner, even if the ring is unbalanced."""
        since = now()
        wait_until(lambda: self._idle(since, {}), "every key to be reconciled", timeout_seconds)

    def verdict(self, timeout_seconds: float = 30) -> Verdict:
        """Give the owners time to reconcile everything written so far, then check the history."""
        listing = self._cluster.get(f"/api/v1/namespaces/{self.namespace}/configmaps")
        stored = {f"{self.namespace}/{i['metadata']['name']}": i["metadata"] for i in listing["items"]}
        versions = {key: int(stored[key]["resourceVersion"]) for key in self.keys}
        with contextlib.suppress(TimedOut):  # The verdict names the keys that were missed.
            wait_until(lambda: self._idle(0, versions), "the last changes", timeout_seconds)
        return check(self.history(), settled=Settled(versions, self.key_owners(), caches={}))

    def _unbalanced(self) -> str | None:
        for identity, replica in self.replicas.items():
            replica.records.catch_up()
            if replica.exited_at is not None and identity not in self._stopped:
                raise replica.error(f"exited unexpectedly with status {replica.process.returncode}")
        ring = self._cluster.get(resource_path("rings", self.namespace, RING))
        if condition(ring, "Balanced").get("status") != "True" or ring["status"]["members"] != len(self.live):
            return f"the Ring's status is {ring['status']}"
        statuses = [vslice["status"] for vslice in self.slices()]
        counts = Counter(s["owner"]["identity"] if s["phase"] == "Active" else s["phase"] for s in statuses)
        return None if counts.keys() == set(self.live) else f"the slices are {dict(counts)}"

    def _idle(self, since: float, versions: dict[str, int]) -> str | None:
        """Name the keys whose owner has finished no reconcile that began after `since` and saw `versions`."""
        owners = self.key_owners()
        for identity in self.live:
            self.replicas[identity].records.catch_up()

        def reconciled(key: str) -> bool:
            work = self.replicas[owners[key]].records.last_finished.get(key) if key in owners else None
            return work is not None and work.start >= since and (work.read or 0) >= versions.get(key, 0)

        idle = [key for key in self.keys if not reconciled(key)]
        return f"{len(idle)} keys have not been reconciled, such as {idle[0]}" if idle else None
