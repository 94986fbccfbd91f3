"""Replicas of the demo's controller as real processes, with their Ring and ConfigMaps, in one namespace."""

import bisect
import contextlib
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from vnodeslice._api.hashing import hash_key, parse_bound
from vnodeslice._api.kinds import API_VERSION
from vnodeslice_tools._text import log_tail
from vnodeslice_tools.cluster import Cluster, TimedOut, wait_until
from vnodeslice_tools.demo.records import Reader, now
from vnodeslice_tools.demo.replica import RING
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.history import Settled, Verdict, Work, check
from vnodeslice_tools.sandbox import Sandbox
from vnodeslice_tools.sandbox._processes import environment

_ACCOUNT = "demo"
_EXIT_TIMEOUT_SECONDS = 60


@dataclass
class _Replica:
    process: subprocess.Popen[bytes]
    reader: Reader
    dead_by: float | None = None


class Fleet:
    """A context manager: it makes the objects on entry, and on exit kills the replicas that are left."""

    def __init__(self, sandbox: Sandbox, namespace: str, *, objects: int, ring_spec: dict[str, Any]) -> None:
        self.namespace = namespace
        self.keys = [f"{namespace}/item-{index:04}" for index in range(objects)]
        self.directory = sandbox.directory / "run" / f"fleet-{namespace}"
        self._sandbox = sandbox
        self._ring_spec = ring_spec
        self._api = f"/apis/{API_VERSION}/namespaces/{namespace}"
        self._replicas: dict[str, _Replica] = {}

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._cluster = stack.enter_context(Cluster(self._sandbox.kubeconfig))
            stack.callback(self._kill_all)
            self.directory.mkdir()
            self._create_objects()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def live(self) -> list[str]:
        return [identity for identity, replica in self._replicas.items() if replica.dead_by is None]

    def start(self, identity: str) -> None:
        records = self.directory / f"{identity}.jsonl"
        records.touch(exist_ok=False)
        arguments = [
            identity,
            str(records),
            f"--namespace={self.namespace}",
            f"--workers={len(self.keys) or 1}",
        ]
        with records.with_suffix(".log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "vnodeslice_tools.demo.replica", *arguments, "--end-with-stdin"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self.directory,
                env=environment() | {"KUBECONFIG": str(self.kubeconfig)},
                start_new_session=True,
            )
        self._replicas[identity] = _Replica(process, Reader(records, identity))

    def terminate(self, identity: str) -> None:
        """Send SIGTERM, and wait for a clean exit."""
        replica = self._replicas[identity]
        replica.process.terminate()
        try:
            status = replica.process.wait(_EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise self._failure(identity, f"still runs {_EXIT_TIMEOUT_SECONDS} s after SIGTERM") from None
        replica.dead_by = now()
        if status:
            raise self._failure(identity, f"answered SIGTERM with the exit status {status}")

    def kill(self, identity: str) -> float:
        """Send SIGKILL. Returns when that was."""
        replica, killed_at = self._replicas[identity], now()
        replica.process.kill()
        replica.process.wait()
        replica.dead_by = now()
        return killed_at

    def slices(self) -> list[Any]:
        """The ring's slices, in the order of their ranges."""
        items = self._cluster.get(f"{self._api}/virtualnodeslices", fieldSelector=f"spec.ring={RING}")[
            "items"
        ]
        return sorted(items, key=lambda item: parse_bound(item["spec"]["start"]))

    def key_owners(self) -> dict[str, str]:
        """The identity of each key's owner, where that is a process that runs."""
        slices, live = self.slices(), self.live
        starts = [parse_bound(item["spec"]["start"]) for item in slices]
        owners = {}
        for key in self.keys if slices else ():
            position = hash_key("Name", key)
            item = slices[bisect.bisect_right(starts, position) - 1]
            owner = item["status"].get("owner", {}).get("identity")
            if owner in live and parse_bound(item["spec"]["start"]) <= position < parse_bound(
                item["spec"]["end"]
            ):
                owners[key] = owner
        return owners

    def settle(self, timeout_seconds: float = 120) -> None:
        """Wait until the ring is balanced over the live replicas, and each key's owner has worked on it."""
        since = now()
        wait_until(lambda: self._unbalanced() or self._idle(since, {}), "the ring to settle", timeout_seconds)

    def work(self, timeout_seconds: float = 120) -> None:
        """Wait until each key's owner has worked on it anew, however the ring is shared."""
        since = now()
        wait_until(lambda: self._idle(since, {}), "every key to be at work", timeout_seconds)

    def history(self) -> list[Work]:
        until = now()
        return [work for r in self._replicas.values() for work in r.reader.history(r.dead_by or until)]

    def verdict(self, timeout_seconds: float = 30) -> Verdict:
        """Give the owners time to reconcile all that has been written up to now, then judge the history."""
        listing = self._cluster.get(f"/api/v1/namespaces/{self.namespace}/configmaps")
        stored = {f"{self.namespace}/{i['metadata']['name']}": i["metadata"] for i in listing["items"]}
        versions = {key: int(stored[key]["resourceVersion"]) for key in self.keys}
        with contextlib.suppress(TimedOut):  # the verdict will name what was missed
            wait_until(lambda: self._idle(0, versions), "the last changes", timeout_seconds)
        return check(self.history(), settled=Settled(versions, self.key_owners(), caches={}))

    def _unbalanced(self) -> str | None:
        for identity in self.live:
            replica = self._replicas[identity]
            replica.reader.catch_up()
            if (status := replica.process.poll()) is not None:
                raise self._failure(identity, f"ended by itself with the exit status {status}")
        ring = self._cluster.get(f"{self._api}/rings/{RING}")
        conditions = {c["type"]: c["status"] for c in ring["status"].get("conditions", [])}
        if conditions.get("Balanced") != "True" or ring["status"]["members"] != len(self.live):
            return f"the Ring's status is {ring['status']}"
        statuses = [item["status"] for item in self.slices()]
        counts = Counter(s["owner"]["identity"] if s["phase"] == "Active" else s["phase"] for s in statuses)
        return None if counts.keys() == set(self.live) else f"the slices are {dict(counts)}"

    def _idle(self, since: float, versions: dict[str, int]) -> str | None:
        """Which keys their owners have yet to finish work on, begun since then and at those versions."""
        owners = self.key_owners()
        for identity in self.live:
            self._replicas[identity].reader.catch_up()

        def at_work(key: str) -> bool:
            work = self._replicas[owners[key]].reader.last_finished.get(key) if key in owners else None
            return work is not None and work.start >= since and (work.read or 0) >= versions.get(key, 0)

        idle = [key for key in self.keys if not at_work(key)]
        return f"{len(idle)} keys are not at work, such as {idle[0]}" if idle else None

    def _failure(self, identity: str, what: str) -> ToolError:
        return ToolError(f"{identity} {what}.\n{log_tail(self.directory / f'{identity}.log')}")

    def _kill_all(self) -> None:
        for identity in self.live:
            self.kill(identity)
        for replica in self._replicas.values():
            replica.process.communicate()  # closes its pipe

    def _create_objects(self) -> None:
        rbac = "rbac.authorization.k8s.io"

        def item(api_version: str, kind: str, name: str, **fields: Any) -> dict[str, Any]:
            metadata = {"name": name, "namespace": self.namespace}
            return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}

        rule = {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list", "watch", "patch"]}
        role = {"apiGroup": rbac, "kind": "Role", "name": _ACCOUNT}
        account = {"kind": "ServiceAccount", "namespace": self.namespace, "name": _ACCOUNT}
        self._cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.namespace}})
        self._cluster.apply(item(f"{rbac}/v1", "Role", _ACCOUNT, rules=[rule]))
        self._cluster.apply(item(f"{rbac}/v1", "RoleBinding", _ACCOUNT, roleRef=role, subjects=[account]))
        self.kubeconfig = self._sandbox.service_account_kubeconfig(self.namespace, _ACCOUNT)
        self._sandbox.grant_member(self.namespace, _ACCOUNT)
        self._cluster.create([item(API_VERSION, "Ring", RING, spec=self._ring_spec)])
        self._cluster.create(item("v1", "ConfigMap", key.partition("/")[2]) for key in self.keys)
