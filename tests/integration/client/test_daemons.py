"""Daemons, and holds that last as long."""

import asyncio
import math
import time

import pytest

from tests.support import wait_for_async
from tests.support.operators import Things
from vnodeslice import BlockingRequest, NotOwned, PermanentError, generation_changed
from vnodeslice_tools import history


async def idle(request):
    return None


async def start(env, daemon, reconcile=idle, **options):
    controller = env.controller(reconcile, **options)
    assert controller.daemon(daemon) is daemon
    await env.join(controller.member)
    return controller


@pytest.mark.parametrize("plain", [False, True])
async def test_daemons_take_no_worker_and_are_stopped_and_awaited_before_their_slice_moves(env, plain):
    works, reconciled = [], set()

    def daemon_of(member):
        def begin(request):
            works.append([request.key, member, request.token, time.monotonic(), math.inf])
            return works[-1]

        async def on_loop(request):
            work = begin(request)
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.7)  # This outlasts the first pause of a move.
                work[4] = time.monotonic()

        def on_thread(request):
            assert isinstance(request, BlockingRequest)
            work = begin(request)
            try:
                request.sleep(3600)
            finally:
                time.sleep(0.7)
                work[4] = time.monotonic()

        return on_thread if plain else on_loop

    def running():
        return sorted((key, member) for key, member, _, _, end in works if end == math.inf)

    env.create_ring(slices=2)
    keys = env.create(*(f"item-{index:02}" for index in range(40)))
    first = (await start(env, daemon_of("first"), lambda r: reconciled.add(r.key), workers=1)).member
    await wait_for_async(lambda: len(running()) == len(reconciled) == 40, "all daemons and reconciles")
    second = (await start(env, daemon_of("second"))).member
    await env.settled(first, second)
    await wait_for_async(
        lambda: running() == [(key, "first" if first.owns(key) else "second") for key in keys], "the move"
    )
    first.leave()
    await wait_for_async(lambda: running() == [(key, "second") for key in keys], "the handover")
    verdict = history.check(history.Work(*work) for work in works)
    assert (verdict.findings, len(verdict.handoffs), len(works)) == ([], 40, 80)


async def test_a_daemon_follows_its_object_and_ends_before_the_cleanup(env):
    things, order = Things(env), []

    async def reconcile(request):
        if request.deleting:
            order.append("cleanup")
            await request.remove_finalizer("example.com/ours")

    async def daemon(request):
        order.append("start")
        try:
            while True:
                await request.patch_status({"size": request.object["spec"]["size"]})
                await request.sleep(0.02)
        finally:
            await asyncio.sleep(0.2)
            order.append("end")

    env.create_ring(slices=1)
    things.create("a", finalizers=["example.com/ours"])
    await start(env, daemon, reconcile, resource=things.resource, predicate=generation_changed)
    for size in (1, 2):
        things.merge("a", {"spec": {"size": size}})
        await wait_for_async(lambda size=size: things.read("a").get("status") == {"size": size}, "the status")
    env.api.delete(f"{things.path}/a")
    await wait_for_async(lambda: env.api.get(f"{things.path}/a").status_code == 404, "the deletion")
    assert order == ["start", "end", "cleanup"]
    things.create("a")
    await wait_for_async(lambda: order[3:] == ["start"], "the new object's daemon")


async def test_a_daemon_starts_again_only_after_a_failure(env, caplog):
    starts = []

    async def monitor(request):
        starts.append(request.name)
        if request.name == "flaky" and starts.count("flaky") < 3:
            raise RuntimeError("not yet")
        if request.name == "hopeless" and "data" not in request.object:
            raise PermanentError("it has no data")
        return "anything"

    env.create_ring(slices=1)
    env.create("done", "hopeless", "flaky")
    controller = await start(env, monitor)
    await wait_for_async(lambda: starts.count("flaky") == 3, "two restarts")
    (failing,) = controller._manager._monitor.failing_keys(now=0)
    assert (failing.controller, failing.key) == ("v1/configmaps:monitor", f"{env.namespace}/hopeless")
    for name in ("done", "hopeless"):
        env.api.merge(f"{env.config_maps}/{name}", {"data": {"n": "1"}})
    await wait_for_async(lambda: starts.count("hopeless") == 2, "the change to restart it")
    assert starts.count("done") == 1
    assert f"The daemon v1/configmaps:monitor of '{env.namespace}/flaky' failed, retrying" in caplog.text


async def test_a_daemon_hold_is_cancelled_for_a_move(env):
    env.create_ring(slices=1)
    member = await env.join(env.member())
    with pytest.raises(NotOwned, match="handed over"):
        async with member.hold("any", wait=True, daemon=True):
            await env.join(env.member())
            env.api.merge(f"{env.base}/members/{member.name}", {"spec": {"weight": 0}})
            await asyncio.Event().wait()
