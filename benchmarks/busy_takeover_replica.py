"""One replica for busy_takeover.py. It prints `opened-half` and `opened-all`, each with its time."""

import asyncio
import logging
import os
import sys
import time

from vnodeslice import Controller, Member, Request, Requeue

SLICES = 256  # This is the default for a Ring.

ring, role, workers = sys.argv[1:]


class OpenedSlices(logging.Handler):
    """Reads the debug log, since polling the health port would take turns of a busy event loop."""

    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        if record.msg.startswith("Opened slice"):
            self.count += 1
            if event := {SLICES // 2: "opened-half", SLICES: "opened-all"}.get(self.count):
                os.write(1, f"{event} {time.monotonic()}\n".encode())


def compute(request: Request, seconds: float = 0.05) -> Requeue:
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(1000))
    return Requeue()


async def compute_on_the_loop(request: Request) -> Requeue:
    return compute(request)


async def compute_briefly(request: Request) -> Requeue:
    return compute(request, 0.0003)


async def idle(request: Request) -> None:
    return None


async def victim() -> None:
    async with Member(ring, namespace="default") as member:
        await member.wait()


logger = logging.getLogger("vnodeslice")
logger.setLevel(logging.DEBUG)
logger.addHandler(OpenedSlices())
if role == "victim":
    asyncio.run(victim())
else:
    reconcile = {"idle": idle, "async": compute_on_the_loop, "plain": compute, "cheap": compute_briefly}[role]
    Controller(
        ring=ring,
        namespace="default",
        watch_namespace="bench",
        resource="v1/configmaps",
        reconcile=reconcile,
        workers=int(workers),
    ).run()
