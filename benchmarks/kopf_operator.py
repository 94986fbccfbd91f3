"""The kopf operator that kopf_adapter.py and client_cpu.py run. WORKLOAD chooses its handlers."""

import os
import sys
import time

import kopf

CONFIG_MAPS = "", "v1", "configmaps"
WORKLOAD = os.environ["WORKLOAD"]
records = os.open(f"{os.environ['POD_NAME']}.jsonl", os.O_WRONLY | os.O_APPEND)


def record(what: str, name: str) -> None:
    os.write(records, f"{what} {name} {time.monotonic()}\n".encode())


@kopf.on.startup()
def startup(settings: kopf.OperatorSettings, **_: object) -> None:
    settings.posting.enabled = False
    if WORKLOAD == "waiting":
        settings.execution.max_workers = 8


if WORKLOAD == "waiting":

    @kopf.timer(*CONFIG_MAPS, interval=0.001)
    def wait(name: str, **_: object) -> None:
        time.sleep(0.1)
        record("worked", name)

elif WORKLOAD == "events":

    @kopf.on.event(*CONFIG_MAPS)
    async def event(name: str, **_: object) -> None:
        record("worked", name)

elif WORKLOAD in ("async", "async-patch", "plain", "plain-patch"):

    def on_a_thread(name: str, body: kopf.Body, patch: kopf.Patch, **_: object) -> None:
        data = body["data"]
        if WORKLOAD.endswith("-patch") and data.get("seen") != data.get("change"):
            patch["data"] = {"seen": data["change"]}
        else:
            record("worked", name)

    async def on_the_loop(name: str, body: kopf.Body, patch: kopf.Patch, **_: object) -> None:
        on_a_thread(name, body, patch)

    kopf.on.event(*CONFIG_MAPS)(on_the_loop if WORKLOAD.startswith("async") else on_a_thread)

elif WORKLOAD in ("updates", "daemons"):

    @kopf.on.create(*CONFIG_MAPS)
    @kopf.on.resume(*CONFIG_MAPS)
    @kopf.on.update(*CONFIG_MAPS)
    async def update(name: str, **_: object) -> None:
        record("worked", name)

elif WORKLOAD == "plain-updates":

    @kopf.on.create(*CONFIG_MAPS)
    @kopf.on.update(*CONFIG_MAPS)
    def plain_update(name: str, **_: object) -> None:
        record("worked", name)

else:
    sys.exit(f"unknown workload {WORKLOAD}")

if WORKLOAD == "daemons":

    @kopf.daemon(*CONFIG_MAPS)
    async def daemon(name: str, stopped: kopf.DaemonStopped, **_: object) -> None:
        record("began", name)
        await stopped.wait()
        record("ended", name)
