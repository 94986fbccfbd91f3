"""One replica for watched_reads.py. For each line of its input, it answers with its progress in JSON."""

import asyncio
import gc
import json
import os
import sys
from pathlib import Path

from member_metrics import HOST, free_port

from vnodeslice import Controller, Event, Request

SECRETS = "v1/secrets"


async def main(ring: str, mode: str) -> None:
    progress = {"done": 0, "changed": 0}

    async def reconcile(request: Request) -> None:
        """Each ConfigMap reads the Secret of the same name."""
        if mode != "nothing":
            watched = mode == "reads"
            secret = (
                await request.get(SECRETS, request.name, watch=True)
                if watched
                else request.cached(SECRETS, request.name)
            )
            assert secret is not None and secret["data"]["pad"]
            progress["changed"] += secret["metadata"].get("annotations", {}).get("changed") == ring
        progress["done"] += 1

    def secret_changed(event: Event) -> None:
        if event.type == "modified" and event.object["metadata"]["name"].startswith("read-"):
            controller.enqueue(event.key)

    port = free_port()
    controller = Controller(
        ring=ring,
        namespace="default",
        watch_namespace="bench",
        resource="v1/configmaps",
        reconcile=reconcile,
        weight=0,
        health_host=HOST,
        health_port=port,
    )
    if mode == "informer":
        controller.member.informer(SECRETS, sharded=False).on_event(secret_changed)
    async with controller.member as member:
        while command := (await asyncio.to_thread(sys.stdin.readline)).strip():
            answer: dict[str, object] = {"name": member.name, "port": port, **progress}
            if command == "memory":
                gc.collect()
                resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
                answer["bytes"] = resident
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
