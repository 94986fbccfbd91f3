"""Compares the server with kube-apiserver's own storage: heartbeats, fan-out, and reads of a full ring."""

import argparse
import asyncio
import contextlib
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable

import msgspec
import uvloop

from vnodeslice._api.kinds import (
    API_VERSION,
    MAX_SLICES,
    Heartbeat,
    HeartbeatSpec,
    MemberReference,
    resource_path,
)
from vnodeslice._kube.credentials import Credentials
from vnodeslice._kube.errors import ApiError
from vnodeslice_server.storage.etcd import Etcd
from vnodeslice_server.storage.options import EtcdOptions
from vnodeslice_server.storage.records import GuardedWrite
from vnodeslice_tools.load.http_client import HttpClient, allow_many_files
from vnodeslice_tools.load.targets import direct_login
from vnodeslice_tools.load.usage import process_usage
from vnodeslice_tools.sandbox import Sandbox

RINGS, MEMBERS, SLICES, HEARTBEATS = (
    resource_path(plural, "default") for plural in ("rings", "members", "virtualnodeslices", "heartbeats")
)
API_SERVICE = "/apis/apiregistration.k8s.io/v1/apiservices/v1.loadbalance.k8s.io"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/default/leases"
CONFIG_MAPS = "/api/v1/namespaces/default/configmaps"
CRD_GROUP = "twin.example.com"
CRD_SLICES = f"/apis/{CRD_GROUP}/v1/namespaces/default/virtualnodeslices"
WATCH_LIST = "watch=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true"
BURST = 50
CONCURRENT_LISTS = 16


class Bench:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.admin = HttpClient(Credentials.load(sandbox.kubeconfig))
        self.user = HttpClient(Credentials.load(sandbox.service_account_kubeconfig("default", "member")))
        sandbox.kubectl(
            "create",
            "rolebinding",
            "leases",
            "--clusterrole=cluster-admin",
            "--serviceaccount=default:member",
        )
        sandbox.grant_member("default", "member")
        self.direct = HttpClient(Credentials.load(direct_login(sandbox, "member").kubeconfig))

    async def bypass_balancer(self) -> None:
        """Skip the sandbox's TCP balancer, a process whose cost a real Service would not have."""
        patch = {"spec": {"service": {"port": self.sandbox.process("server-0").port}}}
        await call(self.admin, "PATCH", API_SERVICE, patch)
        self.sandbox.stop("balancer")

        async def served() -> bool:
            with contextlib.suppress(ApiError):
                return bool(await call(self.admin, "GET", RINGS))
            return False

        await until(served)

    def cpu(self, *names: str) -> list[float]:
        return [process_usage(self.sandbox.process(name).pid)[0] for name in names]

    def etcd(self, name: str, prefix: str) -> contextlib.aclosing[Etcd]:
        pki = self.sandbox.pki
        pem = (
            path.read_bytes()
            for path in (pki.etcd_ca.certificate, pki.etcd_client.certificate, pki.etcd_client.key)
        )
        etcd = Etcd(EtcdOptions([self.sandbox.url(name).removeprefix("https://")], prefix, *pem))
        etcd.aclose = etcd.close
        return contextlib.aclosing(etcd)

    async def member(self, ring: str, slices: int, *, weight: int) -> bytes:
        """Create a ring and its one member, and return the body of a heartbeat."""
        spec = {"slices": slices, "leaseDurationSeconds": 3600}
        await call(self.admin, "POST", RINGS, {"metadata": {"name": ring}, "spec": spec})
        body = {
            "metadata": {"name": f"{ring}-7d4b9c6f5-x2k8p-bcdfgh"},
            "spec": {"ring": ring, "identity": f"{ring}-7d4b9c6f5-x2k8p", "weight": weight},
        }
        made = (await call(self.user, "POST", MEMBERS, body))["metadata"]
        spec = HeartbeatSpec(member=MemberReference(name=made["name"], uid=made["uid"]))
        return msgspec.json.encode(Heartbeat(api_version=API_VERSION, kind="Heartbeat", spec=spec))

    async def heartbeats(self, count: int) -> None:
        heartbeat = await self.member("beats", 1, weight=1)
        await until(lambda: self._is_ready("beats"))
        lease = await call(
            self.user, "POST", LEASES, {"metadata": {"name": "peer"}, "spec": {"holderIdentity": "a"}}
        )
        stamps, pods = (f"2030-01-01T00:00:00.{n:06}Z" for n in itertools.count()), itertools.count()

        async def renew() -> None:
            nonlocal lease
            lease["spec"]["renewTime"] = next(stamps)
            lease = await call(self.user, "PUT", f"{LEASES}/peer", lease)

        class NewPod(HttpClient):
            """Impersonates a new pod each time, so that no cached access review (kept 5 minutes) applies."""

            def _encode(self, *request: object) -> bytes:
                extra = "Impersonate-User: system:serviceaccount:default:member\r\n"
                extra += f"Impersonate-Extra-Pod: {next(pods)}"
                return super()._encode(*request).replace(b"\r\n", f"\r\n{extra}\r\n".encode(), 1)

        new_pod = NewPod(Credentials.load(self.sandbox.kubeconfig))
        rows = {
            "updating a Lease": renew,
            "heartbeat": lambda: self.user.request("POST", HEARTBEATS, body=heartbeat, timeout=10),
            "heartbeat with an access review": lambda: new_pod.request(
                "POST", HEARTBEATS, body=heartbeat, timeout=10
            ),
            "heartbeat, direct": lambda: self.direct.request("POST", HEARTBEATS, body=heartbeat, timeout=10),
        }
        names = ("kube-apiserver", "core-etcd", "server-0", "etcd-0")
        samples = {row: [] for row in rows}
        used, writes = {row: [0.0] * len(names) for row in rows}, {row: [0, 0] for row in rows}
        async with self.etcd("etcd-0", "/") as ours, self.etcd("core-etcd", "/") as core:
            # The rows take turns, so that noise affects them all alike.
            for _, (row, send) in itertools.product(range(5), rows.items()):
                before, revisions = self.cpu(*names), [await each.revision() for each in (core, ours)]
                samples[row] += [await timed(send) for _ in range(count // 5)]
                used[row] = [
                    sum_ + b - a for sum_, a, b in zip(used[row], before, self.cpu(*names), strict=True)
                ]
                for index, each in enumerate((core, ours)):
                    writes[row][index] += await each.revision() - revisions[index]
        table(
            f"{count:,} calls, one at a time",
            "median",
            "p99",
            "writes to core-etcd",
            "writes to etcd-0",
            *(f"CPU of {name}" for name in names),
        )
        for row, seconds in samples.items():
            times = (statistics.median(seconds), statistics.quantiles(seconds, n=100)[-1])
            line(
                row,
                *(f"{t * 1e3:.2f} ms" for t in times),
                *writes[row],
                *(f"{t / count * 1e6:.0f} µs" for t in used[row]),
            )

    async def fan_out(self, watchers: int) -> None:
        table(f"CPU for one event to one of {watchers:,} watchers", "alone", f"in bursts of {BURST}")
        for row, server, path, spec in (
            ("server-0", self.direct, RINGS, {"spec": {"slices": 1}}),
            ("kube-apiserver", self.user, CONFIG_MAPS, {}),
        ):
            for number in range(BURST):
                await call(
                    server,
                    "POST",
                    path,
                    {"metadata": {"name": f"fan-{number}", "labels": {"fan": "out"}}, **spec},
                )
            line(
                row,
                *(f"{seconds * 1e6:.1f} µs" for seconds in await self._fan_out(row, server, path, watchers)),
            )

    async def _fan_out(self, process: str, server: HttpClient, path: str, watchers: int) -> list[float]:
        await asyncio.sleep(1)  # This lets the planner write the first status of each ring.
        version, marks = (
            (await call(server, "GET", f"{path}?limit=1"))["metadata"]["resourceVersion"],
            itertools.count(),
        )
        outstanding, arrived = 0, asyncio.Event()

        async def watch(established: asyncio.Event) -> None:
            """kube-apiserver ends a watch that falls ten events behind, so this resumes as clients do."""
            nonlocal outstanding
            since, last = version, b""
            while True:
                params = {"watch": "true", "labelSelector": "fan=out", "resourceVersion": since}
                try:
                    async with server.stream(path, params=params, read_timeout=600) as lines:
                        established.set()
                        while batch := await lines.batch():
                            outstanding, last = outstanding - len(batch), batch[-1]
                            if not outstanding:
                                arrived.set()
                except ApiError as error:
                    if error.code != 429:
                        raise
                    await asyncio.sleep(error.retry_after or 1)
                since = json.loads(last)["object"]["metadata"]["resourceVersion"] if last else since

        async def change(number: int) -> None:
            patch = {"metadata": {"annotations": {"mark": str(next(marks))}}}
            await call(writer, "PATCH", f"{path}/fan-{number}", patch)

        # The administrator is exempt from flow control, which would spread a burst out.
        writer = self.admin
        tasks, costs = [], []
        for _ in range(watchers):
            tasks.append(asyncio.create_task(watch(established := asyncio.Event())))
            while not established.is_set():
                assert not tasks[-1].done(), tasks[-1].result()
                await asyncio.sleep(0.001)
        for burst, rounds in ((1, 60), (BURST, 8)):
            (before,) = self.cpu(process)
            for _ in range(rounds):
                outstanding = burst * watchers
                arrived.clear()
                await asyncio.gather(*map(change, range(burst)), asyncio.wait_for(arrived.wait(), 60))
            costs.append((self.cpu(process)[0] - before) / (rounds * burst * watchers))
        for task in tasks:
            task.cancel()
        return costs

    async def reads(self, slices: int) -> None:
        await self.member("web", slices, weight=1)
        await until(lambda: self._is_ready("web"))
        await self._copy_to_crd(
            json.loads(
                await self.admin.request("GET", f"{SLICES}?fieldSelector=spec.ring%3Dweb", timeout=60)
            )["items"]
        )
        select = "labelSelector=loadbalance.k8s.io/ring%3Dweb"
        rows = {
            "get": (400, lambda path: self.user.request("GET", f"{path}/web-{slices // 2:05}", timeout=60)),
            "consistent list": (
                3,
                lambda path: self.user.request("GET", f"{path}?{select}", timeout=60),
            ),
            "WatchList": (3, lambda path: self._watch_list(f"{path}?{select}&{WATCH_LIST}")),
        }
        table(f"{slices:,} slices, through kube-apiserver", "ours", "as a CRD", "ours / the CRD")
        for row, (count, send) in rows.items():
            try:
                pairs = [
                    [await timed(lambda p=path, send=send: send(p)) for path in (SLICES, CRD_SLICES)]
                    for _ in range(count)
                ]
            except ApiError as error:
                line(
                    row,
                    f"not measured; WatchList needs etcd 3.5.13 or later in VNODESLICE_BINARIES: {error}",
                    "",
                    "",
                )
                continue
            ours, theirs = map(statistics.median, zip(*pairs, strict=True))
            line(row, f"{ours * 1e3:,.2f} ms", f"{theirs * 1e3:,.2f} ms", f"{ours / theirs:.2f}")
        for row, query in (("list", select), ("WatchList", f"{select}&{WATCH_LIST}")):
            line(f"memory for each {row}", f"{await self._memory(f'{SLICES}?{query}') / 1e6:.2f} MB", "", "")

    async def _memory(self, path: str) -> float:
        """Return how much the replica's memory grows for each of many concurrent, direct requests."""
        pid = self.sandbox.process("server-0").pid
        before = peak = process_usage(pid)[1]
        send = (
            self._watch_list
            if "watch" in path
            else lambda path, server: server.request("GET", path, timeout=120)
        )
        lists = asyncio.gather(*(send(path, self.direct) for _ in range(CONCURRENT_LISTS)))
        while not lists.done():
            peak = max(peak, process_usage(pid)[1])
            await asyncio.sleep(0.01)
        await lists
        return (peak - before) / CONCURRENT_LISTS

    async def _watch_list(self, path: str, server: HttpClient | None = None) -> None:
        last = b""
        async with (server or self.user).stream(path, read_timeout=120) as lines:
            while batch := await lines.batch():
                if b"initial-events-end" in (last := batch[-1]):
                    return
        raise ApiError(500, message=last.decode())

    async def _copy_to_crd(self, items: list[dict]) -> None:
        """Store the slices as custom resources. Writing to etcd before the CRD exists saves minutes."""
        left, count = iter(items), len(items)

        async def copy(etcd: Etcd) -> None:
            for item in left:
                del item["metadata"]["resourceVersion"]
                value = json.dumps({**item, "apiVersion": f"{CRD_GROUP}/v1"}, separators=(",", ":")).encode()
                await etcd.commit(GuardedWrite(item["metadata"]["name"], value, 0))

        async with self.etcd("core-etcd", f"/registry/{CRD_GROUP}/virtualnodeslices/default") as etcd:
            await asyncio.gather(*(copy(etcd) for _ in range(64)))
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {
            "group": CRD_GROUP,
            "scope": "Namespaced",
            "names": {"plural": "virtualnodeslices", "kind": "VirtualNodeSlice"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        }
        definition = {"metadata": {"name": f"virtualnodeslices.{CRD_GROUP}"}, "spec": spec}
        await call(self.admin, "POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)

        async def cached() -> bool:
            with contextlib.suppress(ApiError):
                return (
                    len((await call(self.admin, "GET", f"{CRD_SLICES}?resourceVersion=0"))["items"]) == count
                )
            return False

        await until(cached)

    async def _is_ready(self, ring: str) -> bool:
        conditions = (await call(self.admin, "GET", f"{RINGS}/{ring}"))["status"].get("conditions", [])
        return {"Ready", "Balanced"} <= {each["type"] for each in conditions if each["status"] == "True"}


async def call(server: HttpClient, method: str, path: str, body: object = None) -> dict:
    return json.loads(
        await server.request(method, path, body=json.dumps(body).encode() if body else None, timeout=120)
    )


async def timed(send: Callable[[], Awaitable[object]]) -> float:
    began = time.perf_counter()
    await send()
    return time.perf_counter() - began


async def until(condition: Callable[[], Awaitable[bool]]) -> None:
    async with asyncio.timeout(400):
        while not await condition():
            await asyncio.sleep(0.5)


def line(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def table(*head: str) -> None:
    print()
    line(*head)
    print("|---" * len(head) + "|")


async def run(sandbox: Sandbox, options: argparse.Namespace) -> None:
    bench = Bench(sandbox)
    await bench.bypass_balancer()
    for part, size in (
        (bench.heartbeats, options.calls),
        (bench.fan_out, options.watchers),
        (bench.reads, options.slices),
    ):
        if size:
            await part(size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000, help="calls of each kind; 0 skips this part")
    parser.add_argument("--watchers", type=int, default=1_000)
    parser.add_argument("--slices", type=int, default=MAX_SLICES)
    options = parser.parse_args()
    allow_many_files()
    with (
        tempfile.TemporaryDirectory() as folder,
        Sandbox.up(folder, server_args=["--no-budgets"], end_with_caller=True) as sandbox,
    ):
        uvloop.run(run(sandbox, options))


if __name__ == "__main__":
    main()
