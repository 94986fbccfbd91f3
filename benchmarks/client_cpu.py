"""The CPU that a changed object costs a Controller, beside the last release and plain kopf in the same run.

All run throughout, on 2 KB ConfigMaps in namespaces of their own, and their objects are changed in turn.
In a burst the process is stopped while the changes are made, so it finds them waiting, as a busy one would.
Otherwise each change wakes it.
"""

import argparse
import operator
import os
import signal
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.kopf_adapter import Bench, Trial
from tests.compatibility.releases import RELEASES, SourceTree, extract
from vnodeslice_tools.cluster import Cluster
from vnodeslice_tools.fleet.replicas import Replica
from vnodeslice_tools.sandbox import Sandbox

CONTROLLER = Path(__file__).with_name("client_cpu_replica.py")
# These are the workloads of kopf_operator.py for each of ours. After an update handler, kopf itself patches.
PEERS = {
    "async": {"on.event": "async"},
    "async-patch": {"on.event": "async-patch", "on.update": "updates"},
    "plain": {"on.event": "plain"},
    "plain-patch": {"on.event": "plain-patch", "on.update": "plain-updates"},
}
ARRIVALS = "burst", "singly"
LEASE_SECONDS = 60  # A lease must outlast the time for which its member is stopped.
KOPF_IDLE_SECONDS = 6  # kopf ends an object's worker after 5 s.


def cpu_seconds(replica: Replica) -> float:
    """Read the process's CPU clock, which counts all its threads and is finer than the ticks in /proc."""
    return time.clock_gettime(~replica.process.pid << 3 | 2)


def measure(replicas: dict[Trial, Replica], *, burst: bool) -> list[float]:
    """Change every object once, and return each replica's milliseconds for a change."""
    costs = []
    for trial, replica in replicas.items():
        began, before = time.monotonic(), cpu_seconds(replica)
        if burst:
            replica.process.send_signal(signal.SIGSTOP)
        for name in trial.names:
            trial.change(trial.cluster, name)
        replica.process.send_signal(signal.SIGCONT)
        trial.wait_for_all("worked", since=began)
        time.sleep(KOPF_IDLE_SECONDS if replica.identity == "kopf" else 0.1)
        costs.append((cpu_seconds(replica) - before) / len(trial.names) * 1000)
    return costs


def compare(bench: Bench, workload: str, release: SourceTree, options: argparse.Namespace) -> None:
    with ExitStack() as stack:
        replicas = {}
        for variables in ({}, {"PYTHONPATH": release.pythonpath}):
            ours = stack.enter_context(
                bench.trial(workload, options.objects, leaseDurationSeconds=LEASE_SECONDS)
            )
            replicas[ours] = ours.fleet.launch("ours", CONTROLLER, ours.namespace, workload, **variables)
        for peer in PEERS[workload].values():
            theirs = stack.enter_context(bench.trial(peer, options.objects))
            replicas[theirs] = theirs.launch("kopf", sharded=False)
        for trial, replica in replicas.items():
            trial.settle(sharded=replica.identity == "ours")
        release.assert_imported_by(replicas[ours].process.pid)
        time.sleep(KOPF_IDLE_SECONDS)
        for arrival in options.arrival or ARRIVALS:
            rounds = [measure(replicas, burst=arrival == "burst") for _ in range(options.rounds)]
            controller, released, *peers = zip(*rounds, strict=True)
            for handler, kopf in zip(PEERS[workload], peers, strict=True):
                ratios = sorted(map(operator.truediv, kopf, controller))
                print(
                    f"| {workload} | {arrival} | {statistics.median(controller):.3f} ms "
                    f"| {statistics.median(released):.3f} ms | {handler} "
                    f"| {statistics.median(kopf):.2f} ms | {statistics.median(ratios):.1f} "
                    f"({ratios[0]:.1f} to {ratios[-1]:.1f}) | {os.getloadavg()[0]:.1f} |",
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PEERS, action="append")
    parser.add_argument("--objects", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--arrival", choices=ARRIVALS, action="append")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Sandbox.up(Path(folder) / "sandbox", end_with_caller=True) as sandbox,
        Cluster(sandbox.kubeconfig) as cluster,
    ):
        bench, release = Bench(sandbox, cluster), extract(RELEASES[-1], Path(folder))
        print("| handler | changes | Controller | released | kopf's handler | kopf | ratio | load average |")
        print("|---" * 8 + "|")
        for workload in options.only or PEERS:
            compare(bench, workload, release, options)


if __name__ == "__main__":
    main()
