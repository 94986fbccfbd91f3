"""Tests the planner while etcd is full or slow. It uses a model, since a real etcd lacks that timing."""

import asyncio
import math
from types import SimpleNamespace

from tests.support import wait_for_async
from tests.support.model_ring import LEASE, ModelRing, balanced
from vnodeslice._api.kinds import Ring, RingSpec
from vnodeslice._api.meta import ObjectMeta
from vnodeslice_server.balancer import planner_loop
from vnodeslice_server.storage.errors import OutOfSpace
from vnodeslice_server.storage.records import GuardedWrite, Unchanged


async def test_an_owner_is_not_evicted_for_a_release_that_etcd_rejected(monkeypatch, caplog):
    model = balanced("a", slices=2, drain_timeout_seconds=30)
    model.join("b")
    model.step(1)
    (index,) = model.view.moving
    model.report("b", ready=[model.vslice(index)])
    full, refused = True, []

    async def commit(write):
        if full:
            refused.append(write)
            raise OutOfSpace
        model.commit(write)

    async def refusals():
        refused.clear()
        await wait_for_async(lambda: len(refused) >= 3, "the planner to try again")

    monkeypatch.setattr(planner_loop, "time", SimpleNamespace(monotonic=lambda: model.now))
    monkeypatch.setattr(planner_loop, "_RETRY_SECONDS", 0.01)
    store = SimpleNamespace(
        cache=model.cache,
        commit=commit,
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


async def test_many_rings_in_one_namespace_do_not_delay_another_namespace():
    model, stuck = ModelRing(slices=1, settle_seconds=0), []
    for number in range(5):
        ring = Ring(metadata=ObjectMeta(name=f"r{number}", namespace="greedy"), spec=RingSpec(slices=100))
        model.commit(GuardedWrite(f"rings/greedy/r{number}", ring, 0))

    async def commit(write):
        if "/greedy/" in write.key:
            stuck.append(write)
            await asyncio.Event().wait()
        model.commit(write)

    store = SimpleNamespace(
        cache=model.cache,
        commit=commit,
        sync=lambda: asyncio.sleep(0),
        doubt_until=0,
        add_observer=model.cache.observers.append,
        remove_observer=model.cache.observers.remove,
    )
    loop = planner_loop.PlannerLoop(store, Unchanged("planner", 0))
    planning = asyncio.create_task(loop.run())
    try:
        await wait_for_async(lambda: stuck and not loop._shares["greedy"].planning.locked(), "every plan")
        model.join("a")
        await wait_for_async(lambda: model.owners() == ["a"], "the other namespace's grant")
    finally:
        planning.cancel()
    assert len(stuck) == planner_loop._CONCURRENT_COMMITS
