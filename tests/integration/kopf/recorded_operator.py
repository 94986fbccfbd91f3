"""A kopf operator with each kind of handler, plain and async, which records every call for the checker."""

import asyncio
import contextlib
import json
import os
import time
from pathlib import Path

import kopf

import vnodeslice_kopf
from vnodeslice_tools.fleet.records import Recorder, now

THINGS = os.environ["GROUP"], "v1", "things"
DAEMON_STOP_SECONDS = float(os.environ.get("DAEMON_STOP_SECONDS", "0.05"))
recorder = Recorder(Path(f"{os.environ['POD_NAME']}.jsonl"))
calls = Path(f"{os.environ['POD_NAME']}.calls").open("wb", buffering=0)  # noqa: SIM115


def note(handler, name="", detail=None):
    calls.write(json.dumps([handler, name, detail, now()]).encode() + b"\n")


@contextlib.contextmanager
def recorded(handler, name, meta, type=None, **_):
    """Only a change handler counts as having reconciled the object's generation.

    kopf shows a change that comes between an object's handlers only to those that have yet to run.
    """
    read = meta["generation"] if handler.split("_")[0] in ("create", "update", "field") else 0
    number, finished = recorder.began(name, vnodeslice_kopf.held().token, read), False
    try:
        yield
        finished = True
        note(handler, name, type if handler.startswith("event") else meta["generation"])
    finally:
        recorder.ended(number, finished)


def register(kind, decorator, seconds, **options):
    @decorator(*THINGS, id=f"{kind}_plain", **options)
    def plain(**kwargs):
        with recorded(f"{kind}_plain", **kwargs):
            time.sleep(seconds)

    @decorator(*THINGS, id=f"{kind}_async", **options)
    async def asynchronous(**kwargs):
        with recorded(f"{kind}_async", **kwargs):
            await asyncio.sleep(seconds)
        return "done" if kind == "create" else None


for cause in ("create", "update", "resume", "delete"):
    register(cause, getattr(kopf.on, cause), 0.02)
register("field", kopf.on.update, 0.02, field="spec.size")
register("event", kopf.on.event, 0)
register("timer", kopf.timer, 0.05, interval=3)


@kopf.daemon(*THINGS)
def daemon_plain(stopped, **kwargs):
    with recorded("daemon_plain", **kwargs):
        stopped.wait()
        time.sleep(DAEMON_STOP_SECONDS)


@kopf.daemon(*THINGS)
async def daemon_async(stopped, **kwargs):
    with recorded("daemon_async", **kwargs):
        await stopped.wait()
        await asyncio.sleep(DAEMON_STOP_SECONDS)


@kopf.index(*THINGS)
def index_plain(name, **_):
    return {name: None}


@kopf.index(*THINGS)
async def index_async(name, **_):
    return {name: None}


@kopf.on.startup()
def startup(settings, **_):
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.execution.max_workers = 256
    settings.background.instant_exit_timeout = 10  # kopf repeats a delete handler while a daemon is stopping.
    settings.peering.standalone, settings.peering.mandatory = False, True  # This would pause every replica.
    note("startup")


@kopf.on.probe()
async def indexed(index_plain, index_async, **_):
    return [len(index_plain), len(index_async)]


@kopf.on.cleanup()
async def cleanup(**_):
    note("cleanup")
