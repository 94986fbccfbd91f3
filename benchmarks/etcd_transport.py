"""What the server's etcd client costs, on a real three-member etcd over TLS.

To compare versions, name the `apiserver` folder of each: `etcd_transport.py apiserver ../other/apiserver`.
Each round measures each version in a new process, and the table gives the medians of the rounds.
"""

import argparse
import asyncio
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import uvloop

from vnodeslice_server.storage import records
from vnodeslice_server.storage.errors import Unavailable
from vnodeslice_server.storage.etcd import Etcd, EtcdOptions
from vnodeslice_tools.sandbox import Sandbox

MEMBERS = ("etcd-0", "etcd-1", "etcd-2")
VALUE = b"x" * 700
"""This is about the size of a slice."""
BUSY_TURN_SECONDS = 0.02
GuardedWrite = getattr(records, "GuardedWrite", None) or records.Write  # Older checkouts use the second name.


def connect(endpoints, pem_files):
    pem = (Path(file).read_bytes() for file in pem_files)
    return Etcd(EtcdOptions(endpoints, f"/benchmark-{uuid.uuid4()}", *pem))


def create(etcd):
    return etcd.commit(GuardedWrite(uuid.uuid4().hex, VALUE, 0))


async def cpu_microseconds(send, count, at_once):
    """Return this process's CPU time for each request, including that of any threads."""
    began = time.process_time()
    for _ in range(count // at_once):
        await asyncio.gather(*(send() for _ in range(at_once)))
    return (time.process_time() - began) / count * 1e6


async def per_second_on_a_busy_loop(send, at_once):
    """Every turn of the event loop is blocked for BUSY_TURN_SECONDS, as on a loaded replica."""
    done, began = 0, time.monotonic()

    async def worker():
        nonlocal done
        while time.monotonic() - began < 1:
            await send()
            done += 1

    workers = asyncio.gather(*(worker() for _ in range(at_once)))
    while not workers.done():
        time.sleep(BUSY_TURN_SECONDS)
        await asyncio.sleep(0)
    workers.result()
    return done / (time.monotonic() - began)


async def watch_cpu_microseconds(etcd, after, count):
    began, seen = time.process_time(), 0
    async with contextlib.aclosing(etcd.watch(after)) as batches:
        async for batch in batches:
            if (seen := seen + batch.revision - after) >= count:
                break
            after = batch.revision
    return (time.process_time() - began) / seen * 1e6


async def measure_costs(target):
    etcd = connect(*target)
    lease, first = await etcd.grant(600), await create(etcd)
    await etcd.renew(lease.id)
    figures = {
        "CPU of a transaction, alone (us)": await cpu_microseconds(lambda: create(etcd), 300, 1),
        "CPU of a transaction, 32 at once (us)": await cpu_microseconds(lambda: create(etcd), 1_280, 32),
        "CPU of a renewal, alone (us)": await cpu_microseconds(lambda: etcd.renew(lease.id), 1_000, 1),
        "CPU of a renewal, 24 at once (us)": await cpu_microseconds(lambda: etcd.renew(lease.id), 4_800, 24),
        "CPU of a watch event, catching up (us)": await watch_cpu_microseconds(etcd, first, 1_500),
        "renewals a second, busy loop, 500 at once": await per_second_on_a_busy_loop(
            lambda: etcd.renew(lease.id), 500
        ),
        "transactions a second, busy loop, 32 at once": await per_second_on_a_busy_loop(
            lambda: create(etcd), 32
        ),
    }
    after = await etcd.revision()
    with subprocess.Popen([sys.executable, __file__, "--child", "write", json.dumps(target)]) as writer:
        figures["CPU of a watch event, alone (us)"] = await watch_cpu_microseconds(etcd, after, 300)
    assert writer.returncode == 0
    await etcd.close()
    return figures


async def write(target):
    etcd = connect(*target)
    for _ in range(300):
        await create(etcd)
    await etcd.close()


async def measure_failover(target, pid, fault):
    """Send a signal to the follower that is in use, while reads, renewals and eight writers keep going."""
    etcd = connect(*target)
    lease, longest, failed = await etcd.grant(600), {}, 0

    async def repeat(name, send):
        nonlocal failed
        succeeded_at = time.monotonic()
        while succeeded_at < signalled_at + 0.5:
            try:
                await send()
            except Unavailable:
                failed += 1
                continue
            longest[name] = max(longest.get(name, 0), time.monotonic() - succeeded_at)
            succeeded_at = time.monotonic()

    signalled_at = float("inf")
    jobs = [("read", etcd.revision), ("renewal", lambda: etcd.renew(lease.id))]
    running = asyncio.gather(*(repeat(*job) for job in [*jobs, *[("write", lambda: create(etcd))] * 8]))
    await asyncio.sleep(0.3)
    os.kill(pid, signal.Signals[fault])
    signalled_at = time.monotonic()
    await running
    await etcd.close()
    figures = {f"{fault}: longest wait for a {name} (ms)": longest[name] * 1e3 for name in sorted(longest)}
    return {**figures, f"{fault}: failed requests": failed}


def in_child(folder, job, *arguments):
    command = [sys.executable, __file__, "--child", job, *map(json.dumps, arguments)]
    environment = {**os.environ, "PYTHONPATH": str(folder)}
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def measure(sandbox, folder, faults):
    def is_leader(name):
        status = json.loads(sandbox.etcdctl(name, "endpoint", "status", "-wjson").stdout)[0]["Status"]
        return status["leader"] == status["header"]["member_id"]

    def target(names):
        files = (
            sandbox.pki.etcd_ca.certificate,
            sandbox.pki.etcd_client.certificate,
            sandbox.pki.etcd_client.key,
        )
        return [sandbox.url(name).removeprefix("https://") for name in names], list(map(str, files))

    followers_first = sorted(MEMBERS, key=is_leader)
    if not faults:
        return in_child(folder, "measure_costs", target(reversed(followers_first)))
    figures, victim = {}, followers_first[0]
    for fault in ("SIGTERM", "SIGKILL", "SIGSTOP"):
        figures |= in_child(
            folder, "measure_failover", target(followers_first), sandbox.process(victim).pid, fault
        )
        sandbox.stop(victim, grace_seconds=0)
        sandbox.restart(victim)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, default=[Path(__file__).parents[1] / "apiserver"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--failover", action="store_true", help="measure failover instead of costs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        sandbox = Sandbox.up(Path(directory), replicas=0, etcd_members=3, end_with_caller=True)
        try:
            rounds = [
                [measure(sandbox, folder.resolve(), options.failover) for folder in options.folders]
                for _ in range(options.rounds)
            ]
        finally:
            sandbox.down()
    print(f"| median (range) of {options.rounds} |", *(f"{folder} |" for folder in options.folders))
    print("|---" * (len(options.folders) + 1) + "|")
    for name in rounds[0][0]:
        columns = [[figures[name] for figures in column] for column in zip(*rounds, strict=True)]
        cells = (
            f"{statistics.median(each):,.0f} ({min(each):,.0f} to {max(each):,.0f}) |" for each in columns
        )
        print(f"| {name} |", *cells)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        if result := uvloop.run(globals()[sys.argv[2]](*map(json.loads, sys.argv[3:]))):
            print(json.dumps(result))
    else:
        main()
