"""The CPU that a changed object costs a Controller, beside plain kopf with the same handler in the same run.

Both run throughout, on 2 KB ConfigMaps in namespaces of their own, and their objects are changed in turn.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

from kopf_adapter import Bench, Trial

from vnodeslice_tools.cluster import Cluster
from vnodeslice_tools.fleet.replicas import Replica
from vnodeslice_tools.sandbox import Sandbox

CONTROLLER = Path(__file__).with_name("client_cpu_replica.py")
WORKLOADS = "async", "async-patch", "plain", "plain-patch"
KOPF_IDLE_SECONDS = 6  # kopf ends an object's worker after 5 s.


def cpu_seconds(replica: Replica) -> float:
    """Read the process's CPU clock, which counts all its threads and is finer than the ticks in /proc."""
    return time.clock_gettime(~replica.process.pid << 3 | 2)


def measure(replicas: dict[Trial, Replica], per_second: float) -> list[float]:
    """Change every object once, and return each replica's milliseconds for a change."""
    began, before = time.monotonic(), [cpu_seconds(each) for each in replicas.values()]
    for number, name in enumerate(next(iter(replicas)).names):
        time.sleep(max(0.0, began + number / per_second - time.monotonic()))
        for trial in replicas:
            trial.change(trial.cluster, name)
    for trial in replicas:
        trial.wait_for_all("worked", since=began)
    time.sleep(KOPF_IDLE_SECONDS)
    return [
        (cpu_seconds(replica) - earlier) / len(trial.names) * 1000
        for (trial, replica), earlier in zip(replicas.items(), before, strict=True)
    ]


def compare(bench: Bench, workload: str, options: argparse.Namespace) -> None:
    with bench.trial(workload, options.objects) as theirs, bench.trial(workload, options.objects) as ours:
        replicas = {
            theirs: theirs.launch("kopf", sharded=False),
            ours: ours.fleet.launch("ours", CONTROLLER, ours.namespace, workload),
        }
        theirs.settle(sharded=False)
        ours.settle()
        time.sleep(KOPF_IDLE_SECONDS)
        rounds = [measure(replicas, options.rate) for _ in range(options.rounds)]
    kopf, controller = map(statistics.median, zip(*rounds, strict=True))
    ratios = sorted(itertools.starmap(float.__truediv__, rounds))
    print(
        f"| {workload} | {kopf:.2f} ms | {controller:.3f} ms | {statistics.median(ratios):.1f} "
        f"({ratios[0]:.1f} to {ratios[-1]:.1f}) | {os.getloadavg()[0]:.1f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORKLOADS, action="append")
    parser.add_argument("--objects", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rate", type=float, default=float("inf"), help="the most changes a second")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Sandbox.up(Path(folder) / "sandbox", end_with_caller=True) as sandbox,
        Cluster(sandbox.kubeconfig) as cluster,
    ):
        bench = Bench(sandbox, cluster)
        print("| handler | kopf | Controller | ratio, and its range | load average |\n|---|---|---|---|---|")
        for workload in options.only or WORKLOADS:
            compare(bench, workload, options)


if __name__ == "__main__":
    main()
