"""Kills one of two members, and times how long a busy survivor takes to open its slices, beside an idle one.

The time runs from the expiry of the victim's Member until the survivor has opened every slice. A busy
survivor has an endless backlog, and each of its handlers uses 50 ms of CPU, or 0.3 ms if it is cheap.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

from takeover import wait_for_event

from vnodeslice._api.kinds import API_VERSION, resource_path
from vnodeslice_tools.cluster import Cluster
from vnodeslice_tools.fleet.replicas import Fleet
from vnodeslice_tools.sandbox import Sandbox

HANDLERS = ("idle", "async", "plain", "cheap")


def trial(sandbox: Sandbox, cluster: Cluster, name: str, handler: str, workers: int) -> float:
    program = Path(__file__).with_name("busy_takeover_replica.py")
    cluster.create(
        [{"apiVersion": API_VERSION, "kind": "Ring", "metadata": {"name": name, "namespace": "default"}}]
    )
    with Fleet(sandbox.directory / name, sandbox.kubeconfig) as fleet:
        victim = fleet.launch("victim", program, name, "victim", 1)
        wait_for_event(victim, "opened-all")
        survivor = fleet.launch("survivor", program, name, handler, workers)
        wait_for_event(survivor, "opened-half")
        members = f"{resource_path('members', 'default')}?fieldSelector=spec.ring%3D{name}"
        victim.kill()
        while len(cluster.get(members)["items"]) > 1:
            time.sleep(0.05)
        began = time.monotonic()
        return wait_for_event(survivor, "opened-all") - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, default=50_000, help="how many ConfigMaps of 2 KB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=8)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Sandbox.up(folder, end_with_caller=True) as sandbox,
        Cluster(sandbox.kubeconfig) as cluster,
    ):
        cluster.create([{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "bench"}}])
        cluster.create(
            {
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": {"name": f"item-{n}", "namespace": "bench"},
                "data": {"pad": "x" * 1650},
            }
            for n in range(options.objects)
        )
        seconds: dict[str, list[float]] = {handler: [] for handler in HANDLERS}
        for number, (_, handler) in enumerate(itertools.product(range(options.rounds), HANDLERS)):
            seconds[handler].append(trial(sandbox, cluster, f"trial-{number}", handler, options.workers))
        print("| survivor | seconds | median, over the idle one's |\n|---|---|---|")
        for handler, times in seconds.items():
            ratio = statistics.median(times) / statistics.median(seconds["idle"])
            print(f"| {handler} | {', '.join(f'{each:.2f}' for each in times)} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
