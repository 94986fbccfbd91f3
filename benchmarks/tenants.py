"""Measures what a tenant at all its default budgets costs another, on a replica with the shipped memory.

The greedy tenant has `edit` in one namespace, and calls the replica directly. The other goes through
kube-apiserver. It has members with 10 s leases, and twice a second times a join: from creating a Member until
its watch has shown it the ring's slices. The replica's data segment is capped at the shipped limit, and the
run also fails if its resident memory ever exceeded that.
"""

import argparse
import asyncio
import contextlib
import itertools
import multiprocessing
import re
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import uvloop

from tests.support.memory_costs import shipped_limit
from vnodeslice._api.kinds import MAX_SLICES, resource_path
from vnodeslice._kube.credentials import Credentials
from vnodeslice._kube.errors import ApiError, Unreachable
from vnodeslice_server.storage.tasks import for_each
from vnodeslice_tools.load.http_client import HttpClient, allow_many_files, keep_buffers_off_the_heap
from vnodeslice_tools.load.targets import direct_login
from vnodeslice_tools.load.usage import process_usage
from vnodeslice_tools.sandbox import Sandbox

LEASE_SECONDS, MEMBERS, JOIN_SLICES, JOIN_PERIOD_SECONDS = 10, 10, 8, 0.5
MAX_DELAY_SECONDS = 1.0
CONCURRENCY = 8
GREEDY_HEARTBEATS_PER_SECOND = 100
PHASES = ("making its Rings and slices", "filling its other budgets", "at all budgets, and asking for more")


class Tenant:
    def __init__(self, kubeconfig: str, namespace: str) -> None:
        self.client, self.namespace = HttpClient(Credentials.load(Path(kubeconfig))), namespace
        self.watches = contextlib.AsyncExitStack()

    async def call(self, method: str, plural: str, name: str = "", body: Any = None) -> Any:
        path, sent = resource_path(plural, self.namespace, name), body and msgspec.json.encode(body)
        return msgspec.json.decode(await self.client.request(method, path, body=sent, timeout=90))

    def watch(self, plural: str, **params: str) -> Any:
        path = resource_path(plural, self.namespace)
        return self.client.stream(path, params={"watch": "true", **params}, read_timeout=90)

    async def ring(self, name: str, slices: int, lease: int = 3_600) -> None:
        spec = {"slices": slices, "leaseDurationSeconds": lease, "settleSeconds": 0}
        await self.call("POST", "rings", body={"metadata": {"name": name}, "spec": spec})

    async def member(self, ring: str, name: str, weight: int) -> dict[str, str]:
        body = {"metadata": {"name": name}, "spec": {"ring": ring, "identity": name, "weight": weight}}
        async with asyncio.timeout(600):
            while True:
                try:
                    created = await self.call("POST", "members", body=body)
                    return {"name": name, "uid": created["metadata"]["uid"]}
                except ApiError as error:  # A server that is short of CPU tells new members to wait.
                    if error.code != 429 or "exceeded quota" in error.message:
                        raise
                    await asyncio.sleep(error.retry_after or 1)

    async def heartbeat(self, member: dict[str, str], **spec: Any) -> None:
        await self.call("POST", "heartbeats", body={"spec": {"member": member, **spec}})


async def until_refused(budget: str, job: Callable[[int], Awaitable[Any]]) -> None:
    numbers = itertools.count()

    async def ask(_: int) -> None:
        try:
            while True:
                await job(next(numbers))
        except ApiError as error:
            if f"--max-namespace-{budget} " not in error.message:
                raise

    await for_each(range(CONCURRENCY), ask, concurrency=CONCURRENCY)


class Greedy(Tenant):
    async def make_slices(self, slices: int) -> None:
        """Its watches are open meanwhile. Each has its own selector, which every event must be tried on."""
        await until_refused(
            "watches",
            lambda n: self.watches.enter_async_context(
                self.watch("virtualnodeslices", labelSelector=f"a{n}")
            ),
        )
        await self.ring("big", slices)
        await self.member("big", "owner-7d4b9c6f5-x2k8p-bcdfgh", 1)
        await until_refused("rings", lambda n: self.ring(f"small-{n}", 22))
        async with asyncio.timeout(1_800):
            while (await self.call("GET", "rings", "big"))["status"]["activeSlices"] < slices:
                await asyncio.sleep(1)

    async def fill(self) -> None:
        self.members: list[dict[str, str]] = []

        async def join(number: int) -> None:
            self.members.append(await self.member("big", name := f"member-{number}", 0))
            for plural, field in (("virtualnodeslices", "member"), ("members", "metadata.name")):
                await self.watches.enter_async_context(self.watch(plural, fieldSelector=f"{field}={name}"))

        await until_refused("members", join)
        padded = {"metadata": {"annotations": {"a": "x" * 250_000}}}
        await self.relabel(0)
        await until_refused("object-bytes", lambda n: self.call("PATCH", "rings", f"small-{n + 1}", padded))

    async def relabel(self, number: int) -> None:
        labels = {f"k{each}": str(number % 10) for each in range(4_000)}
        await self.call("PATCH", "rings", "small-0", {"metadata": {"labels": labels}})

    async def flood(self) -> None:
        """Repeat large writes and each kind of refused request, and ignore Retry-After."""

        async def repeat(job: Callable[[int], Awaitable[Any]], pause: float = 0.05) -> None:
            for number in itertools.count():
                with contextlib.suppress(ApiError):
                    await job(number)
                await asyncio.sleep(pause)

        jobs: list[Callable[[int], Awaitable[Any]]] = [
            *[self.relabel] * CONCURRENCY,
            lambda n: self.ring("more", MAX_SLICES),
            lambda n: self.member("big", "more", 0),
            lambda n: self.watches.enter_async_context(self.watch("rings", labelSelector="more")),
        ]
        beats = [
            repeat(
                lambda n, own=self.members[at::10]: self.heartbeat(own[n % len(own)]),
                10 / GREEDY_HEARTBEATS_PER_SECOND,
            )
            for at in range(10)
        ]
        await asyncio.gather(*map(repeat, jobs), *beats)


def be_greedy(kubeconfig: str, options: argparse.Namespace, pipe: Connection) -> None:
    """Run each of PHASES when told to, and report its end."""

    async def run() -> None:
        tenant = Greedy(kubeconfig, "default")

        async def flood() -> None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(tenant.flood(), options.seconds)

        for phase in (lambda: tenant.make_slices(options.slices), tenant.fill, flood):
            await asyncio.to_thread(pipe.recv)
            await phase()
            pipe.send(None)
        await asyncio.to_thread(pipe.recv)

    allow_many_files()
    keep_buffers_off_the_heap()
    uvloop.run(run())


class Join(NamedTuple):
    seconds: float
    replica_cpu_seconds: float
    """All the work of the replica meanwhile. Unlike the time, it leaves out waits for a core."""


class Bystander(Tenant):
    lost = 0

    async def keep_lease(self, member: dict[str, str]) -> None:
        """A lease counts as lost once a real member would have had to stop its work."""
        renewed_at = time.monotonic()
        while True:
            await asyncio.sleep(LEASE_SECONDS / 4)
            sent_at = time.monotonic()
            with contextlib.suppress(ApiError, Unreachable, TimeoutError):
                await asyncio.wait_for(self.heartbeat(member), renewed_at + 0.9 * LEASE_SECONDS - sent_at)
                renewed_at = sent_at
            if time.monotonic() >= renewed_at + 0.9 * LEASE_SECONDS:
                self.lost += 1
                return

    async def join(self, name: str, pid: int) -> Join:
        began, cpu, owned = time.monotonic(), process_usage(pid)[0], set()
        member = await self.member("joins", name, 1)
        async with self.watch("virtualnodeslices", fieldSelector=f"member={name}") as lines:
            while batch := await lines.batch():
                owned |= {msgspec.json.decode(line)["object"]["metadata"]["name"] for line in batch}
                if len(owned) == JOIN_SLICES:
                    break
            else:
                raise Unreachable("the watch ended before the join was complete")
        join = Join(time.monotonic() - began, process_usage(pid)[0] - cpu)
        await self.heartbeat(member, stopped=True)
        return join

    async def joins_during(self, phase: Awaitable[Any], names: Iterator[str], pid: int) -> list[Join]:
        running, joins = asyncio.ensure_future(phase), []
        while not running.done():
            joins.append(await self.join(next(names), pid))
            await asyncio.wait([running], timeout=JOIN_PERIOD_SECONDS)
        await running
        return joins


def peak_bytes(pid: int) -> int:
    return 1_024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


async def measure(kubeconfig: str, pid: int, pipe: Connection, options: argparse.Namespace) -> list[str]:
    """Print a row for each phase, and return what was missed."""
    tenant, names = Bystander(kubeconfig, "other"), (f"joiner-{number}" for number in itertools.count())
    await tenant.ring("steady", 256, LEASE_SECONDS)
    await tenant.ring("joins", JOIN_SLICES, LEASE_SECONDS)
    leases = [
        asyncio.create_task(tenant.keep_lease(await tenant.member("steady", f"steady-{number}", 0)))
        for number in range(MEMBERS)
    ]
    await tenant.join(next(names), pid)

    async def next_phase() -> None:
        pipe.send(None)
        await asyncio.to_thread(pipe.recv)

    print("| The greedy tenant is | Time | Joins | Median | Worst | Most CPU | Leases lost | Peak memory |")
    print("|---" * 8 + "|")
    missed, baseline = [], 0.0
    for title in ("absent", *PHASES):
        began = time.monotonic()
        joins = await tenant.joins_during(
            next_phase() if baseline else asyncio.sleep(options.seconds), names, pid
        )
        seconds, cpu = zip(*joins, strict=True)
        baseline = baseline or statistics.median(seconds)
        print(
            f"| {title} | {time.monotonic() - began:.0f} s | {len(seconds)} "
            f"| {1e3 * statistics.median(seconds):,.0f} ms | {1e3 * max(seconds):,.0f} ms "
            f"| {1e3 * max(cpu):,.0f} ms | {tenant.lost} of {len(leases)} "
            f"| {peak_bytes(pid) / 1e6:,.0f} MB |",
            flush=True,
        )
        if max(seconds) - baseline >= MAX_DELAY_SECONDS:
            missed.append(
                f"a join was delayed by {max(seconds) - baseline:.1f} s while the tenant was {title}"
            )
    if tenant.lost:
        missed.append("a lease was lost")
    if peak_bytes(pid) > shipped_limit():
        missed.append("the replica exceeded the shipped memory limit")
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slices", type=int, default=MAX_SLICES, help="the size of the greedy tenant's Ring")
    parser.add_argument("--seconds", type=float, default=30, help="the length of the first and last phases")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, Sandbox.up(directory, end_with_caller=True) as sandbox:
        pid = sandbox.process("server-0").pid
        resource.prlimit(pid, resource.RLIMIT_DATA, (shipped_limit(), shipped_limit()))
        sandbox.kubectl("create", "namespace", "other")
        for namespace in ("default", "other"):
            binding = ["--clusterrole=vnodeslice-edit", f"--serviceaccount={namespace}:tenant"]
            sandbox.kubectl("create", "rolebinding", "edit", f"--namespace={namespace}", *binding)
            sandbox.grant_member(namespace, "tenant")
        processes = multiprocessing.get_context("spawn")
        pipe, its_end = processes.Pipe()
        arguments = (direct_login(sandbox, "tenant").kubeconfig, options, its_end)
        greedy = processes.Process(target=be_greedy, args=arguments, daemon=True)
        greedy.start()
        its_end.close()
        try:
            kubeconfig = str(sandbox.service_account_kubeconfig("other", "tenant"))
            missed = uvloop.run(measure(kubeconfig, pid, pipe, options))
        finally:
            greedy.kill()
    if missed:
        sys.exit("; ".join(missed))


if __name__ == "__main__":
    main()
