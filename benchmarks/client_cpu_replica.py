"""The controller that client_cpu.py runs. Its handlers do what those of kopf_operator.py do."""

import os
import sys
import time
from typing import TYPE_CHECKING

from vnodeslice import Controller, Request

if TYPE_CHECKING:  # Version 0.1.0 runs this too.
    from vnodeslice import BlockingRequest

namespace, workload = sys.argv[1:]
records = os.open("ours.jsonl", os.O_WRONLY | os.O_APPEND)


def work(request: Request) -> dict[str, object] | None:
    """Return the patch that the object needs. It has been worked on once it needs none."""
    data = request.object["data"]
    if workload.endswith("-patch") and data.get("seen") != data.get("change"):
        return {"data": {"seen": data["change"]}}
    os.write(records, f"worked {request.name} {time.monotonic()}\n".encode())
    return None


async def on_the_loop(request: Request) -> None:
    if patch := work(request):
        await request.patch(patch)


def on_a_thread(request: "BlockingRequest") -> None:
    if patch := work(request):
        request.patch(patch)


Controller(
    ring="web",
    namespace=namespace,
    watch_namespace=namespace,
    resource="v1/configmaps",
    reconcile=on_the_loop if workload.startswith("async") else on_a_thread,
).run()
