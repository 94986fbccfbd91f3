"""Memory of four real members that read Secrets of 2 KB with `watch=True`, or from an unsharded informer."""

import argparse
import asyncio
import base64
import os
import statistics
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

from client_ring import CONFIG_MAPS, SLICES, Bench, ask, until

from vnodeslice._api.kinds import API_VERSION, resource_path
from vnodeslice._kube.connection import Connection
from vnodeslice._kube.credentials import Credentials
from vnodeslice_tools.fleet.replicas import Fleet, Replica
from vnodeslice_tools.sandbox import Sandbox

SECRETS = "/api/v1/namespaces/bench/secrets"
MEMBERS = 4
CHANGES = 200
PROGRAM = Path(__file__).with_name("watched_reads_replica.py")


async def for_each(names: Iterable[str], call: Callable[[str], Awaitable[None]]) -> None:
    pending = iter(names)

    async def work() -> None:
        for name in pending:
            await call(name)

    await asyncio.gather(*(work() for _ in range(32)))


class ReadsBench(Bench):
    def __init__(self, sandbox: Sandbox, connection: Connection, secrets: int, keys: int) -> None:
        super().__init__(sandbox, connection)
        self.read = [f"read-{index}" for index in range(keys)]
        self.unread = [f"unread-{index}" for index in range(secrets - keys)]

    async def fill(self) -> None:
        def create_secret(name: str) -> Awaitable[None]:
            pad = base64.b64encode(os.urandom(1230)).decode()
            return self.create(SECRETS, {"metadata": {"name": name}, "data": {"pad": pad}})

        await self.create("/api/v1/namespaces", {"metadata": {"name": "bench"}})
        await for_each(self.read, lambda name: self.create(CONFIG_MAPS, {"metadata": {"name": name}}))
        await for_each([*self.read, *self.unread], create_secret)
        size = len(await self.connection.request("GET", f"{SECRETS}/{self.read[0]}", timeout=60))
        print(f"{len(self.read) + len(self.unread)} Secrets of {size} bytes, {len(self.read)} of them read")

    async def memory_of_members(self, mode: str) -> list[int]:
        """Replicas start with weight 0, so that none ever holds more than its share."""
        ring = f"ring-{next(self.rings)}"
        spec = {"slices": SLICES, "leaseDurationSeconds": 60}
        body = {"apiVersion": API_VERSION, "kind": "Ring", "metadata": {"name": ring}, "spec": spec}
        await self.create(resource_path("rings", "default"), body)
        with Fleet(self.sandbox.directory / ring, self.sandbox.kubeconfig) as fleet:
            replicas = []
            for number in range(MEMBERS):
                replicas.append(fleet.launch(f"replica-{number}", PROGRAM, ring, mode))
                await ask(replicas[-1])  # On two cores, informers that list together take too long.
            await asyncio.gather(*(self.set_weight(replica, 100) for replica in replicas))
            await until(
                replicas,
                lambda states: (
                    all(state["open"] == SLICES / MEMBERS and not state["queued"] for state in states)
                    and sum(state["done"] for state in states) >= len(self.read)
                ),
            )
            if mode != "nothing":
                await self.check_waking(ring, replicas)
            states = [await ask(replica, "memory") for replica in replicas]
        cached = len(self.read) + (MEMBERS * (len(self.read) + len(self.unread)) if mode == "informer" else 0)
        assert sum(state["objects"] for state in states) == cached, states
        return [state["bytes"] for state in states]

    async def check_waking(self, ring: str, replicas: list[Replica]) -> None:
        """A change to a Secret must wake the key that has read it, and no other."""
        patch = {"metadata": {"annotations": {"changed": ring}}}
        await asyncio.sleep(1)  # This lets the last handlers of the initial pass finish.
        before = sum(state["done"] for state in await until(replicas, bool))
        for names in (self.unread[:CHANGES], self.read[:CHANGES]):
            await for_each(names, lambda name: self.merge(f"{SECRETS}/{name}", patch))
        states = await until(replicas, lambda states: sum(state["changed"] for state in states) >= CHANGES)
        woken = sum(state["done"] for state in states) - before
        assert woken == CHANGES, f"{CHANGES} read Secrets changed, and {woken} reconciles followed"

    async def compare(self) -> None:
        base = statistics.median(await self.memory_of_members("nothing"))
        reads = [size - base for size in await self.memory_of_members("reads")]
        informer = [size - base for size in await self.memory_of_members("informer")]
        print(f"Resident memory above the {base / 1e6:.1f} MB of a member that reads nothing")
        for title, sizes in (("an unsharded informer", informer), ("get with watch=True", reads)):
            print(f"  {title:22}{', '.join(f'{size / 1e6:.2f}' for size in sorted(sizes))} MB")
        print(f"  the largest with get is {max(reads) / min(informer):.3f} of the smallest with the informer")


async def run(sandbox: Sandbox, secrets: int, keys: int) -> None:
    async with Connection(Credentials.load(sandbox.kubeconfig)) as connection:
        bench = ReadsBench(sandbox, connection, secrets, keys)
        await bench.fill()
        await bench.compare()
        print(f"Each time, {CHANGES} changes to read Secrets woke as many keys, and changes to others none")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--secrets", type=int, default=50_000, help="all Secrets")
    parser.add_argument("--keys", type=int, default=2000, help="keys, each of which reads one Secret")
    arguments = parser.parse_args()
    if min(arguments.keys, arguments.secrets - arguments.keys) < CHANGES:
        parser.error(f"at least {CHANGES} Secrets must be read, and as many must not be")
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder, Sandbox.up(folder, end_with_caller=True) as sandbox:
        asyncio.run(run(sandbox, arguments.secrets, arguments.keys))


if __name__ == "__main__":
    main()
