"""Tests the planner while etcd is full. It uses a model, since a real etcd cannot reproduce the timing."""

import asyncio
import math
from types import SimpleNamespace

from tests.support import wait_for_async
from tests.support.model_ring import LEASE, balanced
from vnodeslice_server.balancer import planner_loop
from vnodeslice_server.storage.errors import OutOfSpace
from vnodeslice_server.storage.records import Unchanged


async def test_an_owner_is_not_evicted_for_a_release_that_etcd_rejected(monkeypatch, caplog):
    model = balanced("a", slices=2, drain_timeout_seconds=30)
    model.join("b")
    model.step(1)
    (index,) = model.view.moving
    model.report("b", ready=[model.vslice(index)])
    full, refused = True, []

    async def commit_all(writes):
        if full and writes:
            refused.extend(writes)
            raise OutOfSpace
        model.commit(*writes)

    async def refusals():
        refused.clear()
        await wait_for_async(lambda: len(refused) >= 3, "the planner to try again")

    monkeypatch.setattr(planner_loop, "time", SimpleNamespace(monotonic=lambda: model.now))
    monkeypatch.setattr(planner_loop, "_RETRY_SECONDS", 0.01)
    store = SimpleNamespace(
        cache=model.cache,
        commit_all=commit_all,
        sync=lambda: asyncio.sleep(0),
        doubt_until=math.inf,
        add_observer=model.cache.observers.append,
        remove_observer=model.cache.observers.remove,
    )
    planning = asyncio.create_task(planner_loop.PlannerLoop(store, Unchanged("planner", 0)).run())
    try:
        await refusals()
        model.now += 30 + LEASE
        await refusals()
        full = False
        await wait_for_async(lambda: model.ring.obj.status.moving_slices == 1, "the Ring's status")
    finally:
        planning.cancel()
    assert model.member("a").obj.status.phase == "Active"
    assert caplog.text.count("NOSPACE") == 1
