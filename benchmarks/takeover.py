"""Takeover: from a signal to one of two replicas until the other has handled every ConfigMap.

Handlers do nothing. A kill -9 comes right after the victim has renewed its lease, which is the worst case.
kopf's default is spared that, as its next renewal is most of a minute away.
"""

import argparse
import asyncio
import itertools
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from vnodeslice_tools.cluster import Cluster, ClusterError, wait_until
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


async def hear(replica: asyncio.subprocess.Process, word: str, after: float = 0) -> float:
    """When the replica next said this."""
    async with asyncio.timeout(180):
        while line := await replica.stdout.readline():
            said, when = line.decode().split()
            if said == word and float(when) > after:
                return float(when)
    raise RuntimeError(f"a replica ended before it said {word!r}")


async def trial(
    sandbox: Sandbox, library: str, lease: int, name: str, objects: int, how: signal.Signals
) -> float:
    replicas = []

    async def start(role: str) -> asyncio.subprocess.Process:
        program = Path(__file__).with_name("takeover_replica.py")
        arguments = map(str, (program, sandbox.kubeconfig, library, lease, name, role, objects))
        replicas.append(
            await asyncio.create_subprocess_exec(sys.executable, *arguments, stdout=asyncio.subprocess.PIPE)
        )
        return replicas[-1]

    try:
        victim = await start("victim")
        await hear(victim, "all")
        survivor = await start("survivor")
        await hear(survivor, "ready")
        await asyncio.sleep(1)
        if how == signal.SIGKILL and lease < 60:
            await hear(victim, "renewed", after=time.monotonic())
        began = time.monotonic()
        victim.send_signal(how)
        ended = await hear(survivor, "all")
        assert ended > began, "the survivor had not waited for its turn"
        return ended - began
    finally:
        for replica in replicas:
            if replica.returncode is None:
                replica.kill()
            await replica.wait()


def unserved(cluster: Cluster) -> str | None:
    try:
        cluster.get(PEERINGS)
    except ClusterError as error:
        return str(error)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, nargs="+", default=[2_000, 20_000], help="of 2 KB each")
    parser.add_argument("--only", default="", help="the contenders whose titles hold this text")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Sandbox.up(folder, end_with_caller=True) as sandbox,
        Cluster(sandbox.kubeconfig) as cluster,
    ):
        cluster.create(
            [{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "bench"}}, PEERING_DEFINITION]
        )
        wait_until(partial(unserved, cluster), "kopf's CRD", 60)
        names = (f"trial-{number}" for number in itertools.count())
        print("| objects | replicas | after SIGTERM | after kill -9 |\n|---|---|---|---|")
        for made, objects in itertools.pairwise([0, *sorted(options.objects)]):
            cluster.create(
                {
                    "apiVersion": "v1",
                    "kind": "ConfigMap",
                    "metadata": {"name": f"item-{n}", "namespace": "bench"},
                    "data": {"pad": "x" * 1650},
                }
                for n in range(made, objects)
            )
            for title, (library, lease) in CONTENDERS.items():
                if options.only not in title:
                    continue
                seconds = []
                for how, name in zip((signal.SIGTERM, signal.SIGKILL), names, strict=False):
                    metadata = {"name": name, "namespace": "bench"}
                    cluster.create(
                        [{"apiVersion": "kopf.dev/v1", "kind": "KopfPeering", "metadata": metadata}]
                    )
                    seconds.append(asyncio.run(trial(sandbox, library, lease, name, objects, how)))
                print(f"| {objects:,} | {title} | {seconds[0]:.2f} s | {seconds[1]:.2f} s |", flush=True)


if __name__ == "__main__":
    main()
