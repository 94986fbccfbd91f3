"""How often a slice moves while kube-controller-manager rolls a Deployment of real replicas.

A sandbox has no nodes, so this acts as the kubelet: it runs a process for each pod, marks the pod ready some
time after that process has joined the ring, and sends SIGTERM when the pod is deleted.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from vnodeslice._api.kinds import resource_path
from vnodeslice_tools.cluster import Cluster, object_path, wait_until
from vnodeslice_tools.demo.fleet import DemoFleet
from vnodeslice_tools.sandbox import Sandbox

SLICES = 256
STRATEGIES = {
    "shipped": {"maxSurge": 1, "maxUnavailable": 0},
    "default": {"maxSurge": "25%", "maxUnavailable": "25%"},
    "in-place": {"maxSurge": 0, "maxUnavailable": 1},
}


class Rollout:
    def __init__(
        self, cluster: Cluster, fleet: DemoFleet, members: int, strategy: str, ready_after: float
    ) -> None:
        self._cluster, self._fleet = cluster, fleet
        self._members, self._strategy, self._ready_after = members, strategy, ready_after
        self._pods = f"/api/v1/namespaces/{fleet.namespace}/pods"
        self._joined_at: dict[str, float] = {}
        self._terminating: dict[str, Future[None]] = {}

    def to(self, version: str) -> None:
        deployment = self._cluster.apply(self._deployment(version))
        with ThreadPoolExecutor(self._members) as pool:

            def unfinished() -> str | None:
                self._sync_pods(pool)
                status = self._cluster.get(object_path(deployment))["status"]
                counts = {status.get(name) for name in ("replicas", "updatedReplicas", "availableReplicas")}
                current = status.get("observedGeneration") == deployment["metadata"]["generation"]
                done = current and counts | {len(self._fleet.live)} == {self._members}
                return None if done else str(status)

            wait_until(unfinished, "the rollout", 900)
        for termination in self._terminating.values():
            termination.result()
        self._fleet.settle()

    def _sync_pods(self, pool: ThreadPoolExecutor) -> None:
        pods = {pod["metadata"]["name"]: pod for pod in self._cluster.get(self._pods)["items"]}
        for member in self._cluster.get(resource_path("members", self._fleet.namespace))["items"]:
            self._joined_at.setdefault(member["spec"]["identity"], time.monotonic())
        live = self._fleet.live
        for name in live:
            if name not in pods and name not in self._terminating:
                self._terminating[name] = pool.submit(self._fleet.terminate, name)
        for name, pod in pods.items():
            due = self._joined_at.get(name, float("inf")) + self._ready_after
            if name not in live:
                self._fleet.start(name)
            elif pod["status"]["phase"] == "Pending" and time.monotonic() >= due:
                status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
                self._cluster.merge(f"{self._pods}/{name}/status", {"status": status})

    def _deployment(self, version: str) -> dict[str, Any]:
        labels, pod = {"app": "web"}, {"containers": [{"name": "web", "image": f"web:{version}"}]}
        return {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": "web", "namespace": self._fleet.namespace},
            "spec": {
                "replicas": self._members,
                "strategy": {"rollingUpdate": STRATEGIES[self._strategy]},
                "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": pod},
            },
        }


@contextlib.contextmanager
def counting_moves(sandbox: Sandbox, namespace: str) -> Iterator[Counter[str]]:
    """Count each slice's moves by its epochs, one for each grant. The counts are set after the block."""
    moves: Counter[str] = Counter()
    command = [
        *(sandbox.directory / "bin" / "kubectl", f"--kubeconfig={sandbox.kubeconfig}", "-n", namespace),
        *("get", "vns", "--watch", '--output=jsonpath={.metadata.name} {.status.epoch}{"\\n"}'),
    ]
    path = sandbox.directory / "logs" / f"epochs-{namespace}.log"
    with path.open("w") as output, path.open() as log:
        watch, lines = subprocess.Popen(command, stdout=output), []

        def not_listed_yet() -> str | None:
            lines.extend(log.readlines())
            return None if len(lines) >= SLICES else f"{len(lines)} slices"

        try:
            wait_until(not_listed_yet, "kubectl to list the slices", 60)
            yield moves
            if watch.poll() is not None:
                sys.exit("the watch ended early, so moves may have been missed")
        finally:
            watch.terminate()
            watch.wait()
        grants = Counter(line.split()[0] for line in {*lines, *log.readlines()})
    moves.update({name: count - 1 for name, count in grants.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=10)
    parser.add_argument("--strategy", choices=STRATEGIES, action="append", help="default: all")
    parser.add_argument("--ready-after", type=float, default=3, help="seconds from joining to being ready")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Sandbox.up(folder, controller_manager=True, end_with_caller=True) as sandbox,
        Cluster(sandbox.kubeconfig) as cluster,
    ):
        for strategy in arguments.strategy or STRATEGIES:
            with DemoFleet(sandbox, strategy, objects=50, ring_spec={"slices": SLICES}) as fleet:
                rollout = Rollout(cluster, fleet, arguments.members, strategy, arguments.ready_after)
                rollout.to("1")
                with counting_moves(sandbox, strategy) as moves:
                    rollout.to("2")
                findings = fleet.verdict().findings
            print(
                f"Rolling {arguments.members} members, {STRATEGIES[strategy]}: a slice moved "
                f"{moves.total() / SLICES:.2f} times on average, at most {max(moves.values())}",
                flush=True,
            )
            if findings:
                sys.exit(f"the history has a violation: {findings[0]}")


if __name__ == "__main__":
    main()
