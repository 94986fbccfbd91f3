"""The server's transport: the CPU time of a heartbeat, and each hand-written part beside the stock one.

Every variant is a real replica in one sandbox, called directly with a client certificate. Linux only.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import resource
import signal
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from pathlib import Path

import msgspec
import uvloop

from vnodeslice._api.kinds import API_VERSION, Heartbeat, HeartbeatSpec, MemberReference, resource_path
from vnodeslice_certs import PairFiles, issue
from vnodeslice_tools.sandbox import Sandbox

RINGS, MEMBERS, SLICES, HEARTBEATS = (
    resource_path(plural, "default") for plural in ("rings", "members", "virtualnodeslices", "heartbeats")
)
RELEASE = "3728027"
REPLICAS = 3
SOURCE_FOLDERS = ("client", "apiserver", "certs", "tools")
MEMBER_COUNT = 1_200
"""With this many connections, a replica batches heartbeats."""
HEARTBEATS_PER_SECOND = 300
ONE_AT_A_TIME = 300
CONCURRENT_CONNECTS = 32


def request(method: str, path: str, body: bytes = b"") -> bytes:
    head = f"{method} {path} HTTP/1.1\r\nHost: replica\r\nUser-Agent: bench\r\nAccept: application/json\r\n"
    if body:
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
    return f"{head}\r\n".encode() + body


class RequestFailed(Exception):
    """The replica responded with an error."""


class ClientConnection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    async def call(self, sent: bytes) -> bytes:
        self.writer.write(sent)
        return await self.response()

    async def response(self) -> bytes:
        """Read a response and return its body. For a watch, read only the headers."""
        head = await self.reader.readuntil(b"\r\n\r\n")
        length = head.lower().partition(b"content-length: ")[2].partition(b"\r")[0]
        body = await self.reader.readexactly(int(length or 0))
        if not head.startswith(b"HTTP/1.1 2"):
            raise RequestFailed(head + body)
        return body


class Replica:
    def __init__(self, sandbox: Sandbox, name: str, tls: ssl.SSLContext) -> None:
        self._process, self._log, self.tls = sandbox.process(name), sandbox.log(name), tls
        self.address = ("127.0.0.1", self._process.port)

    def cpu_seconds(self) -> float:
        """Add up all threads. schedstat counts nanoseconds, while /proc/PID/stat counts only ticks."""
        threads = Path(f"/proc/{self._process.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self._process.pid}/statm").read_text().split()[1]) * resource.getpagesize()

    async def longest_pause(self) -> float:
        """Return the longest pause of the replica's event loop since the previous call."""

        def reports() -> list[str]:
            return [line for line in self._log.read_text().splitlines() if line.startswith("longest-pause")]

        known = len(reports())
        os.kill(self._process.pid, signal.SIGUSR1)
        async with asyncio.timeout(60):
            while len(found := reports()) == known:
                await asyncio.sleep(0.05)
        return float(found[-1].split()[1])

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Whatever is sent inside the block reaches the replica at the same moment."""
        os.kill(self._process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self._process.pid, signal.SIGCONT)

    async def connect(self, count: int, first_request: bytes = b"") -> list[ClientConnection]:
        connections, left = [], iter(range(count))

        async def connect_some() -> None:
            for _ in left:
                connection = ClientConnection(*await asyncio.open_connection(*self.address, ssl=self.tls))
                connections.append(connection)
                if first_request:
                    await connection.call(first_request)

        await asyncio.gather(*(connect_some() for _ in range(CONCURRENT_CONNECTS)))
        return connections


def disconnect(connections: Iterable[ClientConnection]) -> None:
    for connection in connections:
        connection.writer.transport.abort()


async def register(replica: Replica, count: int) -> list[bytes]:
    """Create members, and return each one's heartbeat request."""
    connections, heartbeats = await replica.connect(2), []
    for number in range(count):
        name = f"web-7d4b9c6f5-{number:05}"
        member = {"metadata": {"name": name}, "spec": {"ring": "web", "identity": name}}
        created = await connections[number % 2].call(request("POST", MEMBERS, json.dumps(member).encode()))
        spec = HeartbeatSpec(member=MemberReference(name=name, uid=json.loads(created)["metadata"]["uid"]))
        body = msgspec.json.encode(Heartbeat(api_version=API_VERSION, kind="Heartbeat", spec=spec))
        heartbeats.append(request("POST", HEARTBEATS, body))
    disconnect(connections)
    return heartbeats


async def heartbeat_cpu(replicas: dict[str, Replica], heartbeats: list[bytes], rounds: int) -> None:
    """The replicas are sent their heartbeats alternately, so that other processes disturb them equally."""

    async def connect(count: int) -> list[list[ClientConnection]]:
        return [await replica.connect(count, heartbeats[0]) for replica in replicas.values()]

    async def one_at_a_time() -> int:
        pools = await connect(1)
        for heartbeat, (connection,) in itertools.product(heartbeats[:ONE_AT_A_TIME], pools):
            await connection.call(heartbeat)
        disconnect(itertools.chain(*pools))
        return ONE_AT_A_TIME

    async def from_all_members() -> int:
        began = time.monotonic()
        for number, heartbeat in enumerate(heartbeats):
            await asyncio.sleep(began + number / HEARTBEATS_PER_SECOND - time.monotonic())
            for pool in member_pools:
                pool[number].writer.write(heartbeat)
        for connection in itertools.chain(*member_pools):
            await connection.response()
        return len(heartbeats)

    async def row(title: str, send: Callable[[], Awaitable[int]]) -> None:
        samples = []
        for _ in range(rounds):
            before = {name: replica.cpu_seconds() for name, replica in replicas.items()}
            count = await send()
            samples.append([(each.cpu_seconds() - before[name]) / count for name, each in replicas.items()])
        cells = []
        for column in range(len(replicas)):
            seconds = statistics.median(sample[column] for sample in samples)
            ratio = statistics.median(sample[column] / sample[0] for sample in samples)
            cells.append(f"{seconds * 1e6:.0f} µs" + (f" ({ratio - 1:+.0%})" if column else ""))
        line(title, *cells)

    table(f"Server CPU for a heartbeat, median of {rounds} rounds", *replicas)
    await row("one at a time", one_at_a_time)
    member_pools = await connect(len(heartbeats))
    await row(f"{len(heartbeats):,} connections, {HEARTBEATS_PER_SECOND} a second", from_all_members)
    disconnect(itertools.chain(*member_pools))


async def open_watches(replica: Replica, count: int) -> list[str]:
    await replica.longest_pause()
    resident, cpu = replica.resident_bytes(), replica.cpu_seconds()
    connections = await replica.connect(count, request("GET", f"{SLICES}?watch=true"))
    cells = [
        f"{(replica.resident_bytes() - resident) / count / 1e3:.0f} kB",
        f"{(replica.cpu_seconds() - cpu) / count * 1e3:.1f} ms",
        f"{await replica.longest_pause() * 1e3:,.0f} ms",
    ]
    disconnect(connections)
    return cells


async def bursts(replica: Replica, heartbeats: list[bytes]) -> list[str]:
    """Return the longest pause when every member starts a handshake, or sends a heartbeat, at once."""
    connections = await replica.connect(len(heartbeats), heartbeats[0])
    await replica.longest_pause()
    with replica.frozen():
        for connection, heartbeat in zip(connections, heartbeats, strict=True):
            connection.writer.write(heartbeat)
    for connection in connections:
        with contextlib.suppress(RequestFailed):  # Flow control may reject part of a burst.
            await connection.response()
    heartbeat_pause = await replica.longest_pause()
    with contextlib.ExitStack() as stack:
        with replica.frozen():
            sockets = [stack.enter_context(socket.create_connection(replica.address, 60)) for _ in heartbeats]
            for each in sockets:
                each.sendall(client_hello(replica.tls))
        for each in sockets:
            with contextlib.suppress(ConnectionError):  # A handshake that waits too long is dropped.
                each.recv(1)
        handshake_pause = await replica.longest_pause()
    disconnect(connections)
    return [f"{seconds * 1e3:,.0f} ms" for seconds in (heartbeat_pause, handshake_pause)]


def client_hello(tls: ssl.SSLContext) -> bytes:
    outgoing = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        tls.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="127.0.0.1").do_handshake()
    return outgoing.read()


def line(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def table(*head: str) -> None:
    print()
    line(*head)
    print("|---" * len(head) + "|")


@contextlib.contextmanager
def running(
    sandbox: Sandbox, tls: ssl.SSLContext, *variants: str, baseline: Path | None = None
) -> Iterator[dict[str, Replica]]:
    """Start a replica for each variant of transport_replica.py. "baseline" runs the source in that folder."""
    path, script = sandbox.directory / "launches.json", Path(__file__).with_name("transport_replica.py")
    launches = json.loads(path.read_text())
    servers = dict(
        zip(variants, (each for each in launches if each["name"].startswith("server-")), strict=False)
    )
    for variant, launch in servers.items():
        flags = [word for word in launch["command"] if word.startswith("--") and word != "--no-budgets"]
        if variant != "baseline" or (baseline / "apiserver/vnodeslice_server/registry/budgets.py").exists():
            flags.append("--no-budgets")
        launch["command"] = [sys.executable, str(script), variant, *flags]
        if variant == "baseline":
            source = os.pathsep.join(f"{baseline}/{folder}" for folder in SOURCE_FOLDERS)
            launch["command"][:0] = ["env", f"PYTHONPATH={source}"]
    path.write_text(json.dumps(launches))
    for launch in servers.values():
        sandbox.restart(launch["name"])
    yield {variant: Replica(sandbox, launch["name"], tls) for variant, launch in servers.items()}
    for launch in servers.values():
        sandbox.stop(launch["name"], grace_seconds=0)


def prepare(sandbox: Sandbox) -> ssl.SSLContext:
    """Create the ring and a service account that may join it. Returns that account's TLS settings."""
    ring = {"metadata": {"name": "web"}, "spec": {"slices": 1, "leaseDurationSeconds": 3600}}
    sandbox.kubectl("create", "-f-", input=json.dumps({"apiVersion": API_VERSION, "kind": "Ring", **ring}))
    sandbox.service_account_kubeconfig("default", "member")
    sandbox.grant_member("default", "member")
    files = PairFiles.named(sandbox.pki.directory, "member")
    user, groups = "system:serviceaccount:default:member", ["system:serviceaccounts"]
    files.write(issue(sandbox.pki.cluster_ca.read(), user, client=True, organizations=groups))
    tls = ssl.create_default_context(cafile=sandbox.pki.serving_ca.certificate)
    tls.load_cert_chain(files.certificate, files.key)
    return tls


def run(sandbox: Sandbox, options: argparse.Namespace, baseline: Path) -> None:
    archive = subprocess.check_output(["git", "archive", options.baseline], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x"], input=archive, cwd=baseline, check=True)
    tls = prepare(sandbox)
    if options.rounds or options.bursts:
        heartbeats = uvloop.run(register(Replica(sandbox, "server-0", tls), MEMBER_COUNT))
    for number in range(REPLICAS):
        sandbox.stop(f"server-{number}")
    if options.rounds:
        with running(sandbox, tls, "baseline", "shipped", "no-batching", baseline=baseline) as replicas:
            uvloop.run(heartbeat_cpu(replicas, heartbeats, options.rounds))
    if options.watches:
        table(f"Opening {options.watches:,} watches", "memory for each", "CPU for each", "longest pause")
        for variant in ("baseline", "shipped", "uvloop-tls", "automatic-gc"):
            with running(sandbox, tls, variant, baseline=baseline) as replicas:
                line(variant, *uvloop.run(open_watches(replicas[variant], options.watches)))
    if options.bursts:
        table(f"Longest pause in a burst of {MEMBER_COUNT:,}", "heartbeats", "handshakes")
        for variant in ("shipped", "no-rate-limits"):
            with running(sandbox, tls, variant) as replicas:
                line(variant, *uvloop.run(bursts(replicas[variant], heartbeats)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", default=RELEASE, help="the commit to compare the working tree with")
    parser.add_argument("--rounds", type=int, default=7, help="rounds of heartbeats; 0 skips that table")
    parser.add_argument("--watches", type=int, default=5_000, help="watches to open; 0 skips that table")
    parser.add_argument("--bursts", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory() as baseline,
        Sandbox.up(folder, replicas=REPLICAS, end_with_caller=True) as sandbox,
    ):
        run(sandbox, options, Path(baseline))


if __name__ == "__main__":
    main()
