"""Compares `balanceBy: Load` with `Count`, on real controllers whose objects have Zipf-distributed costs.

All rings reconcile the same ConfigMaps, and begin balanced by count. A handler sleeps for its object's cost,
and every figure comes from the time that the handlers themselves measured.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from vnodeslice import Controller, Request, Requeue
from vnodeslice._api.hashing import hash_key
from vnodeslice._api.kinds import API_VERSION, resource_path
from vnodeslice_tools.cluster import Cluster
from vnodeslice_tools.sandbox import Sandbox

NAMESPACE = "default"
SLICES = 256
PERIOD_SECONDS = 4.0
HOTTEST_OBJECT = 0.7  # The most expensive object is being reconciled for this share of the time.
TOLERANCE, SECONDS_TO_BALANCE, MOST_MOVED = 1.1, 90, 0.1


@dataclass
class MeasuredRing:
    balance_by: str
    members: int
    by_member: Counter[str] = field(default_factory=Counter)
    by_slice: Counter[int] = field(default_factory=Counter)
    moves: list[tuple[float, int]] = field(default_factory=list)
    tokens: dict[int, int] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.balance_by.lower()}-{self.members}"

    async def reconcile(self, identity: str, request: Request) -> Requeue | None:
        if request.object is None:
            return None
        began = time.monotonic()
        await asyncio.sleep(float(request.object["data"]["seconds"]) * random.uniform(0.9, 1.1))
        took = time.monotonic() - began
        self.by_member[identity] += took
        self.by_slice[hash_key("Name", request.key) * SLICES >> 64] += took
        return Requeue(after=max(0, PERIOD_SECONDS * random.uniform(0.9, 1.1) - took))

    async def record_moves(self, cluster: Cluster) -> bool:
        """Record new moves, and return whether every slice is Active and the counts are even."""
        path = resource_path("virtualnodeslices", NAMESPACE)
        items = (await asyncio.to_thread(cluster.get, path, fieldSelector=f"spec.ring={self.name}"))["items"]
        for item in items:
            index, epoch = item["spec"]["index"], item["status"]["epoch"]
            if self.tokens.setdefault(index, epoch) != epoch:
                self.tokens[index] = epoch
                self.moves.append((time.monotonic(), index))
        owners = Counter(i["status"]["owner"]["uid"] for i in items if i["status"]["phase"] == "Active")
        even = len(owners) == self.members and min(owners.values()) >= SLICES // self.members
        return even and owners.total() == SLICES


async def watch_moves(cluster: Cluster, rings: list[MeasuredRing], until: float) -> None:
    while (left := until - time.monotonic()) > 0:
        await asyncio.sleep(min(3, left))
        for ring in rings:
            await ring.record_moves(cluster)


async def run(kubeconfig: Path, cluster: Cluster, rings: list[MeasuredRing], quiet_seconds: float) -> bool:
    """Return whether each ring balanced by load came within the tolerance in time, with few moves."""
    async with AsyncExitStack() as stack:
        for ring in rings:
            for identity in (f"{ring.name}-{number}" for number in range(ring.members)):
                controller = Controller(
                    ring=ring.name,
                    namespace=NAMESPACE,
                    resource="v1/configmaps",
                    watch_namespace=NAMESPACE,
                    reconcile=partial(ring.reconcile, identity),
                    identity=identity,
                    workers=32,
                    kubeconfig=kubeconfig,
                )
                await stack.enter_async_context(controller.member)
        async with asyncio.timeout(180):
            while not all([await ring.record_moves(cluster) for ring in rings]):
                await asyncio.sleep(2)
        for ring in rings:
            ring.moves.clear()
            await asyncio.to_thread(cluster.apply, manifest(ring, ring.balance_by))
        began = time.monotonic()
        await watch_moves(cluster, rings, began + SECONDS_TO_BALANCE)
        for ring in rings:
            ring.by_member.clear()
            ring.by_slice.clear()
        await watch_moves(cluster, rings, began + SECONDS_TO_BALANCE + quiet_seconds)
        print("| members | balanceBy | hottest / mean | busiest / the larger | last move | moved | later |")
        print("|---|---|---|---|---|---|---|")
        met = [report(ring, began) for ring in rings]
        return all(met)


def manifest(ring: MeasuredRing, balance_by: str) -> dict[str, object]:
    metadata, spec = {"name": ring.name, "namespace": NAMESPACE}, {"slices": SLICES, "balanceBy": balance_by}
    return {"apiVersion": API_VERSION, "kind": "Ring", "metadata": metadata, "spec": spec}


def report(ring: MeasuredRing, began: float) -> bool:
    mean, hottest = ring.by_member.total() / ring.members, max(ring.by_slice.values())
    ratio = max(ring.by_member.values()) / max(mean, hottest)
    early = [(at - began, index) for at, index in ring.moves if at - began <= SECONDS_TO_BALANCE]
    moved, late = len({index for _, index in early}), len(ring.moves) - len(early)
    last = f"{early[-1][0]:.0f} s" if early else "none"
    print(
        f"| {ring.members} | {ring.balance_by} | {hottest / mean:.2f} | {ratio:.3f} | {last} "
        f"| {moved} of {SLICES} | {late} |"
    )
    return ring.balance_by == "Count" or (ratio <= TOLERANCE and moved < MOST_MOVED * SLICES and not late)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, nargs="+", default=[5, 10])
    parser.add_argument("--objects", type=int, default=500)
    parser.add_argument("--exponent", type=float, default=1.0, help="the exponent of the Zipf distribution")
    parser.add_argument("--quiet-seconds", type=float, default=300)
    options = parser.parse_args()
    rings = [
        MeasuredRing(balance_by, members) for members in options.members for balance_by in ("Count", "Load")
    ]
    with (
        tempfile.TemporaryDirectory() as directory,
        Sandbox.up(directory, replicas=2) as sandbox,
        Cluster(sandbox.kubeconfig) as cluster,
    ):
        cluster.create(
            {
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": {"name": f"rank-{rank}", "namespace": NAMESPACE},
                "data": {"seconds": str(PERIOD_SECONDS * HOTTEST_OBJECT / rank**options.exponent)},
            }
            for rank in range(1, options.objects + 1)
        )
        for ring in rings:
            cluster.apply(manifest(ring, "Count"))
        return int(not asyncio.run(run(sandbox.kubeconfig, cluster, rings, options.quiet_seconds)))


if __name__ == "__main__":
    sys.exit(main())
