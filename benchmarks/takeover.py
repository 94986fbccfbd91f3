"""Signals one of two replicas, and times how long the other takes to handle every ConfigMap.

Handlers do nothing. A kill -9 comes right after the victim has renewed its lease, which is the worst case.
With kopf's default peering the kill does not wait, because the next renewal is almost a minute away.
"""

import argparse
import itertools
import signal
import tempfile
import time
from functools import partial
from pathlib import Path

from vnodeslice._api.kinds import API_VERSION
from vnodeslice_tools.cluster import Cluster, ClusterError, wait_until
from vnodeslice_tools.fleet.replicas import Fleet, Replica
from vnodeslice_tools.sandbox import Sandbox

CONTENDERS = {
    "vnodeslice, 10 s lease": ("vnodeslice", 10),
    "kopf, 10 s lifetime": ("kopf", 10),
    "kubernetes.leaderelection, 10 s lease": ("leaderelection", 10),
    "kopf, default peering": ("kopf", 60),
}
PEERINGS = "/apis/kopf.dev/v1/namespaces/bench/kopfpeerings"
PEERING_DEFINITION = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "kopfpeerings.kopf.dev"},
    "spec": {
        "group": "kopf.dev",
        "scope": "Namespaced",
        "names": {"plural": "kopfpeerings", "kind": "KopfPeering"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
                },
            }
        ],
    },
}


def wait_for_event(replica: Replica, event: str, after: float = 0) -> float:
    """Return the time of the replica's next event of this kind."""
    deadline = time.monotonic() + 180
    while (seconds_left := deadline - time.monotonic()) > 0:
        reported, when = replica.receive(seconds_left).split()
        if reported == event and float(when) > after:
            return float(when)
    raise replica.error(f"did not report {event!r}")


def trial(sandbox: Sandbox, library: str, lease: int, name: str, objects: int, how: signal.Signals) -> float:
    program = Path(__file__).with_name("takeover_replica.py")
    with Fleet(sandbox.directory / name, sandbox.kubeconfig) as fleet:
        victim = fleet.launch("victim", program, library, lease, name, "victim", objects)
        wait_for_event(victim, "handled-all")
        survivor = fleet.launch("survivor", program, library, lease, name, "survivor", objects)
        wait_for_event(survivor, "ready")
        time.sleep(1)
        if how == signal.SIGKILL and lease < 60:
            wait_for_event(victim, "renewed", after=time.monotonic())
        began = time.monotonic()
        victim.process.send_signal(how)
        ended = wait_for_event(survivor, "handled-all")
    assert ended > began, "the survivor handled every object before the victim was signalled"
    return ended - began


def coordination_objects(name: str, lease: int) -> list[dict[str, object]]:
    """Return the Ring and the KopfPeering for one trial."""
    ring = {"metadata": {"name": name, "namespace": "default"}, "spec": {"leaseDurationSeconds": lease}}
    return [
        {"apiVersion": API_VERSION, "kind": "Ring", **ring},
        {
            "apiVersion": "kopf.dev/v1",
            "kind": "KopfPeering",
            "metadata": {"name": name, "namespace": "bench"},
        },
    ]


def peerings_not_served(cluster: Cluster) -> str | None:
    try:
        cluster.get(PEERINGS)
    except ClusterError as error:
        return str(error)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--objects", type=int, nargs="+", default=[2_000, 20_000], help="how many ConfigMaps of 2 KB"
    )
    parser.add_argument("--only", default="", help="run only the contenders whose title contains this text")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Sandbox.up(folder, end_with_caller=True) as sandbox,
        Cluster(sandbox.kubeconfig) as cluster,
    ):
        cluster.create(
            [{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "bench"}}, PEERING_DEFINITION]
        )
        wait_until(partial(peerings_not_served, cluster), "kopf's CRD", 60)
        names = (f"trial-{number}" for number in itertools.count())
        print("| objects | replicas | after SIGTERM | after kill -9 |\n|---|---|---|---|")
        for existing, objects in itertools.pairwise([0, *sorted(options.objects)]):
            cluster.create(
                {
                    "apiVersion": "v1",
                    "kind": "ConfigMap",
                    "metadata": {"name": f"item-{n}", "namespace": "bench"},
                    "data": {"pad": "x" * 1650},
                }
                for n in range(existing, objects)
            )
            for title, (library, lease) in CONTENDERS.items():
                if options.only not in title:
                    continue
                seconds = []
                for how, name in zip((signal.SIGTERM, signal.SIGKILL), names, strict=False):
                    cluster.create(coordination_objects(name, lease))
                    seconds.append(trial(sandbox, library, lease, name, objects, how))
                print(f"| {objects:,} | {title} | {seconds[0]:.2f} s | {seconds[1]:.2f} s |", flush=True)


if __name__ == "__main__":
    main()
