"""One replica for takeover.py. It prints a word and the time: `ready`, `renewed`, or `all` (handled)."""

import asyncio
import json
import logging
import os
import signal
import sys
import time

kubeconfig, library, lease, name, role, objects = sys.argv[1:]
os.environ["KUBECONFIG"] = kubeconfig
handled: set[str] = set()


def say(word: str) -> None:
    os.write(1, f"{word} {time.monotonic()}\n".encode())


def handle(key: str) -> None:
    if key not in handled:
        handled.add(key)
        if len(handled) == int(objects):
            say("all")


async def with_vnodeslice() -> None:
    from vnodeslice import Controller, Request

    async def reconcile(request: Request) -> None:
        handle(request.name)

    controller = Controller(
        ring=name,
        namespace="default",
        watch_namespace="bench",
        resource="v1/configmaps",
        reconcile=reconcile,
        create_ring=True,
    )
    runtime, sent_at, ready = controller.member._runtime, 0.0, False
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, runtime.leave)
    serving = asyncio.create_task(controller.serve())
    while not serving.done():
        await asyncio.sleep(0.02)
        if sent_at != (sent_at := runtime.gate.lease.sent_at):
            say("renewed")
        opened = sum(tenure.stage.value == "open" for tenure in runtime.membership.tenures.values())
        if (
            not ready
            and opened == runtime.membership.spec.slices // 2
            and not controller._dispatcher.queue.depth
        ):
            assert runtime.membership.spec.lease_duration_seconds == int(lease)
            ready = True
            say("ready")
    await serving


def with_kopf() -> None:
    import kopf

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.getMessage().startswith("Keep-alive"):
                say("renewed")
                say("ready")  # it starts paused, and stays so while it sees the victim

    peering = logging.getLogger("kopf._core.engines.peering")
    peering.setLevel(logging.DEBUG)
    peering.addHandler(Listener())

    @kopf.on.event("v1", "configmaps")  # its cheapest kind of handler, which stores no progress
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

    config.load_kube_config(kubeconfig)
    logging.disable(logging.INFO)
    api = client.CoreV1Api()

    def lead() -> None:
        """Plain JSON, which is far quicker than the client's models."""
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
            say("renewed" if leading else "ready")
            return leading

    # It has no way to give a lease up, so SIGTERM simply ends it.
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
