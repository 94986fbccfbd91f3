"""One replica for takeover.py. It prints an event and its time: `ready`, `renewed` or `handled-all`."""

import asyncio
import json
import logging
import os
import sys
import time

from member_metrics import HOST, free_port, read_state

SLICES = 256  # This is the default for a Ring.

library, lease, name, role, objects = sys.argv[1:]
handled: set[str] = set()


def report(event: str) -> None:
    os.write(1, f"{event} {time.monotonic()}\n".encode())


def handle(key: str) -> None:
    if key not in handled:
        handled.add(key)
        if len(handled) == int(objects):
            report("handled-all")


async def with_vnodeslice() -> None:
    from vnodeslice import Controller, Request

    async def reconcile(request: Request) -> None:
        handle(request.name)

    port = free_port()
    controller = Controller(
        ring=name,
        namespace="default",
        watch_namespace="bench",
        resource="v1/configmaps",
        reconcile=reconcile,
        health_host=HOST,
        health_port=port,
    )

    async def report_renewals() -> None:
        """The time left to the deadline only goes up when a heartbeat succeeds."""
        seconds_left = 0.0
        while not controller.member.leaving:
            if seconds_left < (seconds_left := (await asyncio.to_thread(read_state, port))["deadline"]):
                report("renewed")
            await asyncio.sleep(0.02)

    async def report_ready() -> None:
        while (state := await asyncio.to_thread(read_state, port))["open"] != SLICES // 2 or state["queued"]:
            await asyncio.sleep(0.1)
        report("ready")

    async with controller.member:
        reporting = asyncio.create_task(report_renewals() if role == "victim" else report_ready())
        await controller.serve()
        reporting.cancel()


def with_kopf() -> None:
    import kopf

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.getMessage().startswith("Keep-alive"):
                report("renewed")
                report("ready")  # kopf starts paused, and stays paused while it sees the victim.

    peering = logging.getLogger("kopf._core.engines.peering")
    peering.setLevel(logging.DEBUG)
    peering.addHandler(Listener())

    # This is kopf's cheapest kind of handler, because it stores no progress.
    @kopf.on.event("v1", "configmaps")
    async def on_event(name: str, **_: object) -> None:
        handle(name)

    settings = kopf.OperatorSettings()
    settings.peering.lifetime = int(lease)
    settings.posting.enabled = False
    kopf.run(
        settings=settings, namespaces=["bench"], peering_name=name, priority=200 if role == "victim" else 100
    )


def with_leaderelection() -> None:
    from kubernetes import client, config
    from kubernetes.leaderelection import electionconfig, leaderelection
    from kubernetes.leaderelection.resourcelock.leaselock import LeaseLock

    config.load_kube_config()
    logging.disable(logging.INFO)
    api = client.CoreV1Api()

    def lead() -> None:
        """List as plain JSON, which is much faster than building the client's models."""
        token = None
        while token != "":
            page = json.load(
                api.list_namespaced_config_map("bench", limit=500, _continue=token, _preload_content=False)
            )
            for item in page["items"]:
                handle(item["metadata"]["name"])
            token = page["metadata"].get("continue", "")

    class Election(leaderelection.LeaderElection):
        def try_acquire_or_renew(self) -> bool:
            leading = super().try_acquire_or_renew()
            report("renewed" if leading else "ready")
            return leading

    # This library cannot release a lease, so SIGTERM simply kills the process.
    Election(
        electionconfig.Config(
            LeaseLock(name, "default", role), int(lease), int(lease) * 2 // 3, 2, lead, sys.exit
        )
    ).run()


if __name__ == "__main__":
    {
        "vnodeslice": lambda: asyncio.run(with_vnodeslice()),
        "kopf": with_kopf,
        "leaderelection": with_leaderelection,
    }[library]()
