"""Measures heartbeats and another user's requests while one user floods a replica with big lists.

The flood goes straight to the replica, so that only our own flow control limits it. Heartbeats and the
other user (the bystander) go through kube-apiserver on a fixed schedule, so that a stall counts as latency.
"""

import argparse
import asyncio
import contextlib
import ctypes
import math
import multiprocessing
import ssl
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import aiohttp
import yaml

from vnodeslice._api.kinds import resource_path
from vnodeslice_tools.sandbox import Sandbox

NAMESPACE = "default"
LEASE_SECONDS = 10
HEARTBEAT_SECONDS = 1.0
BYSTANDER_SECONDS = 0.2
# The start of the flood is reported separately: its TLS handshakes come before flow control can queue them.
ONSET_SECONDS = 5.0
RINGS, MEMBERS, SLICES, HEARTBEATS = (
    resource_path(plural, NAMESPACE) for plural in ("rings", "members", "virtualnodeslices", "heartbeats")
)


@dataclass(frozen=True)
class Caller:
    url: str
    ca: Path
    kubeconfig: Path

    def session(self) -> aiohttp.ClientSession:
        token = yaml.safe_load(self.kubeconfig.read_text())["users"][0]["user"]["token"]
        return aiohttp.ClientSession(
            self.url,
            connector=aiohttp.TCPConnector(limit=0, ssl=ssl.create_default_context(cafile=self.ca)),
            headers={"Authorization": f"Bearer {token}", "Accept-Encoding": "identity"},
            timeout=aiohttp.ClientTimeout(total=90),
        )


@dataclass
class Samples:
    seconds: list[float] = field(default_factory=list)
    worst_at_onset: float = 0.0
    failures: int = 0

    def milliseconds(self, quantile: float) -> float:
        return 1_000 * sorted(self.seconds)[math.ceil(quantile * len(self.seconds)) - 1]

    async def collect(self, send: Callable[[int], Awaitable[Any]], period: float, seconds: float) -> None:
        async def one(number: int, due: float) -> None:
            try:
                await send(number)
            except (aiohttp.ClientError, TimeoutError):
                self.failures += 1
            if due - began < ONSET_SECONDS:
                self.worst_at_onset = max(self.worst_at_onset, time.monotonic() - due)
            else:
                self.seconds.append(time.monotonic() - due)

        began = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            for number in range(round(seconds / period)):
                await asyncio.sleep(began + number * period - time.monotonic())
                tasks.create_task(one(number, began + number * period))


async def call(session: aiohttp.ClientSession, path: str, body: Any = None) -> Any:
    async with session.request("POST" if body else "GET", path, json=body, raise_for_status=True) as reply:
        return await reply.json()


def flood(caller: Caller, lists: int, received: ctypes.c_longlong, barrier: Barrier) -> None:
    """Keep this many lists in flight until the process is killed, ignoring Retry-After."""

    async def list_forever(session: aiohttp.ClientSession) -> None:
        while True:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with session.get(SLICES) as reply:
                    async for chunk in reply.content.iter_any():
                        received.value += len(chunk)
            await asyncio.sleep(0.05)

    async def run() -> None:
        async with caller.session() as session:
            await asyncio.gather(*(list_forever(session) for _ in range(lists)))

    barrier.wait()  # The parent waits here until this process has started.
    barrier.wait()  # This process waits here until the members have registered.
    asyncio.run(run())


async def create_rings(admin: Caller, slices: int) -> None:
    async with admin.session() as session:
        for name, size in (("small", 1), ("big", slices)):
            spec = {"slices": size, "leaseDurationSeconds": LEASE_SECONDS}
            await call(session, RINGS, {"metadata": {"name": name}, "spec": spec})
        async with asyncio.timeout(600):
            while (await call(session, f"{SLICES}?limit=1"))["metadata"].get("remainingItemCount") != slices:
                await asyncio.sleep(0.5)


async def measure(title: str, callers: dict[str, Caller], lists: int, options: argparse.Namespace) -> bool:
    """Print one row, and return True if no lease was lost and the bystander was always served."""
    processes = multiprocessing.get_context("spawn")
    received, barrier = processes.RawValue("q", 0), processes.Barrier(2, timeout=120)
    flooder = processes.Process(
        target=flood, args=(callers["flooder"], lists, received, barrier), daemon=True
    )
    flooder.start()
    barrier.wait()
    heartbeats, others = Samples(), Samples()
    async with callers["member"].session() as member, callers["bystander"].session() as bystander:
        body = {"metadata": {"generateName": "m-"}, "spec": {"ring": "small", "identity": "m", "weight": 0}}
        made = await asyncio.gather(*(call(member, MEMBERS, body) for _ in range(options.members)))
        references = [{key: each["metadata"][key] for key in ("name", "uid")} for each in made]

        def send_heartbeat(number: int) -> Awaitable[Any]:
            return call(member, HEARTBEATS, {"spec": {"member": references[number % len(references)]}})

        async def flood_then_count_losses() -> tuple[float, int]:
            barrier.wait()
            try:
                await asyncio.sleep(options.seconds)
            finally:
                flooder.kill()
                flooder.join()
            # Ask the replica directly, because kube-apiserver may have marked the APIService unavailable.
            async with callers["admin"].session() as direct:
                left = {each["metadata"]["uid"] for each in (await call(direct, MEMBERS))["items"]}
            return received.value / options.seconds / 1e6, sum(each["uid"] not in left for each in references)

        (rate, lost), _, _ = await asyncio.gather(
            flood_then_count_losses(),
            heartbeats.collect(send_heartbeat, HEARTBEAT_SECONDS / len(references), options.seconds),
            others.collect(lambda _: call(bystander, f"{RINGS}/small"), BYSTANDER_SECONDS, options.seconds),
        )
    print(
        f"| {title} | {heartbeats.milliseconds(0.5):,.0f} ms | {heartbeats.milliseconds(0.99):,.0f} ms "
        f"| {1_000 * heartbeats.worst_at_onset:,.0f} ms "
        f"| {lost} of {len(references)} | {others.milliseconds(0.99):,.0f} ms "
        f"| {others.failures} | {rate:.1f} MB/s |",
        flush=True,
    )
    return not (lost or others.failures)


def run(flag: str, phases: dict[str, int], options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as directory, Sandbox.up(directory, server_args=[flag]) as sandbox:
        through_apiserver = (sandbox.url(), sandbox.pki.cluster_ca.certificate)
        direct = (sandbox.url("server-0"), sandbox.pki.serving_ca.certificate)
        callers = {"admin": Caller(*direct, sandbox.kubeconfig)}
        for name, route in (
            ("member", through_apiserver),
            ("bystander", through_apiserver),
            ("flooder", direct),
        ):
            callers[name] = Caller(*route, sandbox.service_account_kubeconfig(NAMESPACE, name))
            sandbox.grant_member(NAMESPACE, name)
        asyncio.run(create_rings(callers["admin"], options.slices))
        passed = [asyncio.run(measure(title, callers, lists, options)) for title, lists in phases.items()]
        return all(passed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slices", type=int, default=8_192, help="how many slices each list returns")
    parser.add_argument("--lists", type=int, default=500, help="how many lists the flood keeps in flight")
    parser.add_argument("--members", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=35, help="how long to measure each row")
    options = parser.parse_args()
    if options.seconds <= 2 * ONSET_SECONDS:
        parser.error(f"--seconds must be above {2 * ONSET_SECONDS:g}")
    print("| | heartbeat median | p99 | worst at onset | leases lost | bystander p99 | failures | flood |")
    print("|---|---|---|---|---|---|---|---|")
    passed = run("--flow-control", {"no flood": 0, "flood, flow control on": options.lists}, options)
    run("--no-flow-control", {"flood, flow control off": options.lists}, options)
    if not passed:
        sys.exit("with flow control on, a lease was lost or the bystander was refused")


if __name__ == "__main__":
    main()
