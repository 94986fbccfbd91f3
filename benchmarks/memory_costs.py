"""Measures what each thing that a budget counts adds to a replica's resident memory.

It fails if a cost is above the one in tests/support/memory_costs.py, from which the defaults are derived.
Stored objects are measured after a restart, so that the event history is not counted with them.
"""

import asyncio
import contextlib
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import msgspec
import uvloop

from tests.support.memory_costs import BYTES
from tests.support.scrape import Scrape
from vnodeslice._api.kinds import API_VERSION, resource_path
from vnodeslice._kube.credentials import Credentials
from vnodeslice_server.storage.tasks import for_each
from vnodeslice_tools.load.http_client import HttpClient, allow_many_files, keep_buffers_off_the_heap
from vnodeslice_tools.load.targets import direct_login
from vnodeslice_tools.load.usage import process_usage
from vnodeslice_tools.sandbox import Sandbox

RINGS, MEMBERS, SLICES = (
    resource_path(each, "default") for each in ("rings", "members", "virtualnodeslices")
)
REPLICA = "server-0"
SLICE_COUNT, CONNECTIONS = 12_000, 2_000
MANAGER = {"manager": "m", "operation": "Apply", "apiVersion": API_VERSION, "fieldsType": "FieldsV1"}
LARGE_METADATA: dict[str, dict[str, Any]] = {
    "an annotation": {"annotations": {"a": "x" * 250_000}},
    "one with a wide character": {"annotations": {"a": "x" * 250_000 + "\N{ROCKET}"}},
    "labels": {"labels": {f"k{n}": f"v{n}" for n in range(4_000)}},
    "managedFields": {
        "managedFields": [{**MANAGER, "fieldsV1": {f"f:{n}": {"f:a": {}} for n in range(2_000)}}]
    },
}
Row = tuple[str, str, float]


class Bench:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        sandbox.kubectl(
            "create", "clusterrolebinding", "b", "--clusterrole=cluster-admin", "--serviceaccount=default:b"
        )
        self.client = HttpClient(Credentials.load(direct_login(sandbox, "b").kubeconfig))

    async def call(self, method: str, path: str, body: Any = None) -> Any:
        sent = None if body is None else msgspec.json.encode(body)
        return msgspec.json.decode(await self.client.request(method, path, body=sent, timeout=60))

    def resident(self) -> int:
        return process_usage(self.sandbox.process(REPLICA).pid)[1]

    async def restarted(self) -> int:
        self.client.close_idle_connections()
        self.sandbox.restart(REPLICA)
        async with asyncio.timeout(60):
            while b"\nvnodeslice_planner 1" not in await self.client.request("GET", "/metrics", timeout=60):
                await asyncio.sleep(0.5)
        await asyncio.sleep(1)
        return self.resident()

    async def each(self, count: int, job: Callable[[int], Awaitable[Any]]) -> None:
        await for_each(range(count), job, concurrency=8)

    async def ring(self, name: str, slices: int = 1, **metadata: Any) -> None:
        spec = {"slices": slices, "leaseDurationSeconds": 3600, "settleSeconds": 0}
        await self.call("POST", RINGS, {"metadata": {"name": name, **metadata}, "spec": spec})

    async def member(self, ring: str, name: str, weight: int = 0) -> None:
        watches = {"fingerprint": "f" * 64, "items": ["apps/v1/deployments in all namespaces"] * 3}
        spec = {"ring": ring, "identity": name, "weight": weight, "watches": watches}
        await self.call("POST", MEMBERS, {"metadata": {"name": name}, "spec": spec})

    async def owned_slices(self, count: int) -> None:
        name = "a-controller-with-a-long-name"
        await self.ring(name, count)
        await self.member(name, f"{name}-7d4b9c6f5-x2k8p-bcdfgh", 1)
        async with asyncio.timeout(600):
            while (await self.call("GET", f"{RINGS}/{name}"))["status"]["activeSlices"] < count:
                await asyncio.sleep(0.5)

    async def object_bytes(self) -> float:
        text = (await self.client.request("GET", "/metrics", timeout=60)).decode()
        return Scrape(text).sum("vnodeslice_budget_used", budget="object-bytes", scope="server")

    async def stored(self) -> AsyncIterator[Row]:
        before = await self.restarted()
        yield "an idle replica", "", before
        for name, count, add in (
            ("a slice", SLICE_COUNT, lambda: self.owned_slices(SLICE_COUNT)),
            ("a Ring", 500, lambda: self.each(500, lambda n: self.ring(f"r{n}"))),
            ("a Member", 2_000, lambda: self.each(2_000, lambda n: self.member("r0", f"web-7d4b9c6f5-{n}"))),
        ):
            await add()
            yield name, "", ((after := await self.restarted()) - before) / count
            before = after
        for at, (name, metadata) in enumerate(LARGE_METADATA.items()):
            charged = await self.object_bytes()
            for number in range(20):
                await self.ring(f"large-{at}-{number}", **metadata)
            after = await self.restarted()
            yield (
                "a byte of --max-object-bytes",
                name,
                (after - before) / (await self.object_bytes() - charged),
            )
            before = after

    async def connections(self) -> AsyncIterator[Row]:
        def call(_: int) -> Awaitable[Any]:
            callers.append(self.client.with_own_connections())
            return callers[-1].request("GET", RINGS, timeout=60)

        def watch(number: int) -> Awaitable[Any]:
            params = {"watch": "true", "fieldSelector": f"member=m{number}", "allowWatchBookmarks": "true"}
            return stack.enter_async_context(self.client.stream(SLICES, params=params, read_timeout=60))

        callers: list[HttpClient] = []
        async with contextlib.AsyncExitStack() as stack:
            for name, connect in (("a connection with a watch", watch), ("another connection", call)):
                before = self.resident()
                await self.each(CONNECTIONS, connect)
                yield name, "", (self.resident() - before) / CONNECTIONS
        for caller in callers:
            caller.close_idle_connections()


async def measure(sandbox: Sandbox) -> list[str]:
    """Print each cost, and return those that are higher than assumed."""
    bench, higher = Bench(sandbox), []
    print("| What | Measured bytes | Assumed |\n|---|---|---|")
    for rows in (bench.connections(), bench.stored()):
        async for name, case, size in rows:
            print(f"| {name}{case and ', in '}{case} | {size:,.1f} | {BYTES[name]:,} |", flush=True)
            higher += [name] * (size > BYTES[name])
    return higher


def main() -> None:
    allow_many_files()
    keep_buffers_off_the_heap()
    with (
        tempfile.TemporaryDirectory() as directory,
        Sandbox.up(directory, server_args=["--no-budgets"], end_with_caller=True) as sandbox,
    ):
        if higher := uvloop.run(measure(sandbox)):
            sys.exit(f"these cost more than the defaults assume: {', '.join(higher)}")


if __name__ == "__main__":
    main()
