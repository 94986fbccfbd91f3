"""One replica for client_ring.py. It reads a command from each line of its input, and answers in JSON."""

import asyncio
import json
import sys
import time

from member_metrics import HOST, free_port

from vnodeslice import Controller, Request, Requeue

HOT_SECONDS = 0.02
IO_SECONDS = 0.02


async def main(ring: str, mode: str) -> None:
    # Each (hot key, token) maps to the times of its first and last reconcile.
    spans: dict[tuple[str, int], list[float]] = {}
    progress = {"done": 0, "at": 0.0, "stall": 0.0}

    async def reconcile(request: Request) -> Requeue | None:
        if mode == "io":
            await asyncio.sleep(IO_SECONDS)
        now = time.monotonic()
        if mode == "hot" and request.name.startswith("hot-"):
            spans.setdefault((request.key, request.token), [now, now])[1] = now
            return Requeue(after=HOT_SECONDS)
        progress.update(done=progress["done"] + 1, at=now)
        return None

    def time_turn(began: float) -> None:
        """A stall is measured in CPU time, which a busy machine does not add to."""
        progress["stall"] = max(progress["stall"], time.thread_time() - began)
        asyncio.get_running_loop().call_later(0.001, time_turn, time.thread_time())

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
    async with controller.member as member:
        if mode == "memory":
            time_turn(time.thread_time())
        while command := (await asyncio.to_thread(sys.stdin.readline)).strip():
            answer: dict[str, object] = {"name": member.name, "port": port, **progress}
            if command == "enqueue-all":
                controller.enqueue_all()
            elif command == "spans":
                answer["spans"] = [[*key, *times] for key, times in spans.items()]
            elif command == "stall":
                progress["stall"] = 0.0
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
