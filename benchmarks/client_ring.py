"""Handoff pause, resident memory and throughput of real replicas on a sandbox, over ConfigMaps of 2 KB."""

import argparse
import asyncio
import itertools
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import msgspec
from member_metrics import read_state

from vnodeslice._api.kinds import API_VERSION, resource_path
from vnodeslice._kube.connection import Connection
from vnodeslice._kube.credentials import Credentials
from vnodeslice_tools.fleet.replicas import Fleet, Replica
from vnodeslice_tools.load.usage import process_usage
from vnodeslice_tools.sandbox import Sandbox

CONFIG_MAPS = "/api/v1/namespaces/bench/configmaps"
SLICES = 256
HOT_KEYS = 32
CHANGES_PER_SECOND = 100
MOVES = 8
PARTS = ["pauses", "throughput", "memory"]
MEMORY_SECONDS = 30
STOCK_CLIENT = """
import sys, time
from kubernetes import client, config
if client.CoreV1Api and not sys.argv[1:]:
    sys.exit()
api = client.CoreV1Api(config.new_client_from_config(sys.argv[1]))
began, token, cache = time.monotonic(), None, []
while not cache or token:
    page = api.list_namespaced_config_map("bench", limit=500, _continue=token)
    token = page.metadata._continue
    cache += page.items
print([len(cache), began, time.monotonic()])
"""


async def ask(replica: Replica, command: str = "state") -> dict[str, Any]:
    """Send a command to client_replica.py, and return its answer together with its metrics."""
    replica.send(command)
    answer = json.loads(await asyncio.to_thread(replica.receive))
    return answer | await asyncio.to_thread(read_state, answer["port"])


def megabytes(replica: Replica) -> float:
    return process_usage(replica.process.pid)[1] / 1e6


class Bench:
    def __init__(self, sandbox: Sandbox, connection: Connection) -> None:
        self.sandbox = sandbox
        self.connection = connection
        self.objects = 0
        self.rings = itertools.count()

    async def create(self, path: str, body: object) -> None:
        await self.connection.request("POST", path, body=json.dumps(body).encode(), timeout=60)

    async def merge(self, path: str, patch: object) -> None:
        body, merge = json.dumps(patch).encode(), "application/merge-patch+json"
        await self.connection.request("PATCH", path, body=body, content_type=merge, timeout=60)

    async def grow_to(self, count: int) -> None:
        indexes = iter(range(self.objects, count))

        async def fill() -> None:
            for index in indexes:
                name = f"hot-{index}" if index < HOT_KEYS else f"item-{index}"
                await self.create(CONFIG_MAPS, {"metadata": {"name": name}, "data": {"pad": "x" * 1650}})

        await asyncio.gather(*(fill() for _ in range(32)))
        self.objects = count

    @asynccontextmanager
    async def ring(self, mode: str, size: int, working: int = 0) -> AsyncIterator[list[Replica]]:
        """Start replicas with weight 0, and then raise the weights of all or of the first `working`."""
        working = working or size
        ring, program = f"ring-{next(self.rings)}", Path(__file__).with_name("client_replica.py")
        spec = {"slices": SLICES, "leaseDurationSeconds": 30}
        body = {"apiVersion": API_VERSION, "kind": "Ring", "metadata": {"name": ring}, "spec": spec}
        await self.create(resource_path("rings", "default"), body)
        with Fleet(self.sandbox.directory / ring, self.sandbox.kubeconfig) as fleet:
            replicas = [fleet.launch(f"replica-{number}", program, ring, mode) for number in range(size)]
            await asyncio.gather(*map(ask, replicas))
            await asyncio.gather(*(self.set_weight(replica, 100) for replica in replicas[:working]))
            await until(replicas[:working], lambda states: settled(states, [SLICES / working] * working))
            yield replicas

    async def set_weight(self, replica: Replica, weight: int) -> None:
        name = (await ask(replica))["name"]
        await self.merge(resource_path("members", "default", name), {"spec": {"weight": weight}})

    async def churn(self, path: Callable[[int], str], per_second: float) -> None:
        began = time.monotonic()

        async def writer(first: int) -> None:
            for count in itertools.count(first, 4):
                await asyncio.sleep(began + count / per_second - time.monotonic())
                await self.merge(path(count), {"metadata": {"annotations": {"changed": f"{began}-{count}"}}})

        await asyncio.gather(*map(writer, range(4)))

    async def cold_start(self) -> tuple[float, float]:
        """Time a new process of the stock client until it holds every object as a model, and its list."""
        command = (sys.executable, "-c", STOCK_CLIENT)
        # The first run only compiles the client's modules, which a real cold start would not have to do.
        await (await asyncio.create_subprocess_exec(*command)).wait()
        began = time.monotonic()
        process = await asyncio.create_subprocess_exec(
            *command, self.sandbox.kubeconfig, stdout=asyncio.subprocess.PIPE
        )
        count, listing_at, done_at = json.loads((await process.communicate())[0])
        assert count == self.objects
        return done_at - began, done_at - listing_at

    async def pause(self, *, quiet: bool) -> None:
        """Hot keys are reconciled every 20 ms, so a gap in their work is the pause of a handoff."""
        # If only other resources change, the ConfigMap watch never reaches the cluster's resourceVersion.
        changes = (
            self.churn(lambda _: "/api/v1/namespaces/bench", 20)
            if quiet
            else self.churn(lambda count: f"{CONFIG_MAPS}/hot-{count % HOT_KEYS}", CHANGES_PER_SECOND)
        )
        cold = None if quiet else await self.cold_start()
        async with self.ring("hot", 2) as replicas:
            churning, began = asyncio.create_task(changes), time.monotonic()
            lists = sum(state["lists"] for state in await until(replicas, bool))
            for move in range(MOVES):
                await self.set_weight(replicas[1], 100 * (move % 2))
                shares = [SLICES / 2] * 2 if move % 2 else [SLICES, 0]
                await until(replicas, lambda states, shares=shares: settled(states, shares))
            states = [await ask(replica, "spans") for replica in replicas]
            assert not churning.done(), churning.result()
            churning.cancel()
        by_key = defaultdict(list)
        for key, token, first, last in itertools.chain.from_iterable(state["spans"] for state in states):
            by_key[key].append((token, first, last))
        pairs = [pair for spans in by_key.values() for pair in itertools.pairwise(sorted(spans))]
        pauses = sorted(new[1] - old[2] for old, new in pairs if new[1] > began)
        assert pauses[0] > 0, "two members worked on one key"
        median, p99 = pauses[len(pauses) // 2], pauses[math.ceil(0.99 * len(pauses)) - 1]
        lists = sum(state["lists"] for state in states) - lists
        print(f"Pause of a moved key, {self.objects} objects, {'quiet' if quiet else 'under steady change'}")
        print(f"  {len(pauses)} moved keys in {MOVES} plans; {lists:.0f} lists, metadata-only ones included")
        print(f"  load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
        print(f"  median {median * 1000:.0f} ms, p99 {p99 * 1000:.0f} ms")
        if cold is not None:
            whole, listing = cold
            print(f"  stock cold start {whole:.2f} s: {whole / p99:.1f} times the p99")
            print(f"  its list alone   {listing:.2f} s: {listing / p99:.1f} times the p99")

    async def memory(self) -> None:
        """One member has every object, and then three others join. Each of those is its peer."""
        async with self.ring("memory", 4, working=1) as replicas:
            first, *joiners = replicas
            assert (await ask(first))["objects"] == self.objects
            alone, empty = megabytes(first), megabytes(joiners[0])
            await asyncio.gather(*(self.set_weight(replica, 100) for replica in joiners))
            await ask(first, "stall")
            await until([first], lambda states: states[0]["open"] == SLICES / 4)
            began, samples = time.monotonic(), []
            while (elapsed := time.monotonic() - began) < MEMORY_SECONDS:
                samples.append((elapsed, megabytes(first)))
                await asyncio.sleep(0.1)
            stall = (await ask(first, "stall"))["stall"]
            await until(replicas, lambda states: settled(states, [SLICES / 4] * 4))
            joiner = statistics.median(map(megabytes, joiners))
        after, most = samples[-1][1], max(size for _, size in samples)
        done_at = next(at for at, size in samples if size < 1.02 * after)
        print(f"Resident memory, {self.objects} objects, {await self.json_bytes() / 1e6:.0f} MB of JSON")
        print(f"  without slices {empty:.0f} MB, alone {alone:.0f} MB, a joiner among 4 {joiner:.0f} MB")
        print(f"  the first among 4: {after:.0f} MB, {after / joiner:.2f} times a joiner's")
        print(f"  it got there {done_at:.1f} s after the last move, by way of at most {most:.0f} MB")
        print(f"  the longest turn of its event loop meanwhile took {stall * 1000:.0f} ms of CPU")

    async def json_bytes(self) -> int:
        """Return the total size of the objects, as a list from the API server encodes them."""
        listing = await self.connection.request("GET", CONFIG_MAPS, timeout=120)
        return len(msgspec.json.decode(listing, type=dict[str, msgspec.Raw])["items"])

    async def throughput(self) -> None:
        """Time one reconcile of every object, with 8 workers and a handler that waits 20 ms."""
        rates = []
        for size in (1, 5):
            async with self.ring("io", size) as replicas:
                await asyncio.sleep(0.5)  # This lets the last handlers of the initial pass finish.
                began = time.monotonic()
                before = sum(
                    state["done"]
                    for state in await asyncio.gather(*(ask(r, "enqueue-all") for r in replicas))
                )
                goal = before + self.objects
                states = await until(
                    replicas, lambda states, goal=goal: sum(s["done"] for s in states) >= goal
                )
                rates.append(self.objects / (max(state["at"] for state in states) - began))
        one, five = rates
        print(f"Throughput, {self.objects} objects, handlers waiting on I/O")
        print(f"  1 member {one:.0f}/s, 5 members {five:.0f}/s: {five / one:.2f} times")


def settled(states: list[dict[str, Any]], shares: list[float]) -> bool:
    even = all(abs(state["open"] - share) < 1 for state, share in zip(states, shares, strict=True))
    queues_drained = all(state["queued"] <= (HOT_KEYS if state["done"] else 0) for state in states)
    return even and queues_drained and sum(state["open"] for state in states) == SLICES


async def until(replicas: list[Replica], condition: Callable[[Any], bool]) -> list[dict[str, Any]]:
    async with asyncio.timeout(600):
        while not condition(states := await asyncio.gather(*map(ask, replicas))):
            await asyncio.sleep(0.25)
    return states


async def run(sandbox: Sandbox, small: int, large: int, parts: list[str]) -> None:
    async with Connection(Credentials.load(sandbox.kubeconfig)) as connection:
        bench = Bench(sandbox, connection)
        await bench.create("/api/v1/namespaces", {"metadata": {"name": "bench"}})
        await bench.grow_to(small)
        if "pauses" in parts:
            await bench.pause(quiet=False)
            await bench.pause(quiet=True)
        if "throughput" in parts:
            await bench.throughput()
        if large:
            await bench.grow_to(large)
            if "pauses" in parts:
                await bench.pause(quiet=False)
            if "memory" in parts:
                await bench.memory()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=int, default=5000, help="objects in the first part")
    parser.add_argument("--large", type=int, default=50_000, help="objects in the second part; 0 skips it")
    parser.add_argument("--only", choices=PARTS, action="append")
    arguments = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # It would slow the stock client's cold start.
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder, Sandbox.up(folder, end_with_caller=True) as sandbox:
        asyncio.run(run(sandbox, arguments.small, arguments.large, arguments.only or PARTS))


if __name__ == "__main__":
    main()
