"""Work that outlives the handler that began it: threads, and writes whose connection broke."""

import asyncio
import threading
import time

import pytest

from tests.support import wait_for_async
from tests.support.proxy import answer
from vnodeslice import NotOwned, Unreachable


@pytest.mark.parametrize("ending", ["fails", "is cancelled"])
@pytest.mark.parametrize("kind", ["handler", "singleton", "hold"])
async def test_a_slice_waits_for_every_thread_that_its_work_began(env, kind, ending):
    began, told_to_stop, may_end = (threading.Event() for _ in range(3))

    def quick(held):
        began.wait(30)
        held.sleep(0 if ending == "fails" else 30)
        raise RuntimeError("one of two")

    def slow(held):
        began.set()
        with pytest.raises(NotOwned):
            held.sleep(30)
        told_to_stop.set()
        may_end.wait(30)

    async def work(held):
        if not began.is_set():  # `gather` returns as soon as either thread raises.
            await asyncio.gather(held.to_thread(quick, held), held.to_thread(slow, held))

    async def holding():
        await wait_for_async(lambda: member.owns("any/key"), "the slice")
        async with member.hold("any/key") as held:
            await work(held)

    env.create_ring(slices=1)
    controller = env.controller(work)
    member = await env.join(controller.member)
    if kind == "handler":
        env.create("a")
    elif kind == "singleton":
        controller.singleton("one", work)
    else:
        block = asyncio.create_task(holding())
    try:
        await wait_for_async((told_to_stop if ending == "fails" else began).is_set, "the threads")
        member._manager.driver.leave(at_once=True)
        await wait_for_async(told_to_stop.is_set, "the slow thread to get NotOwned")
        await asyncio.sleep(0.3)  # This gives a premature release time to reach the server.
        assert env.slices()[0]["phase"] != "Pending"
    finally:
        may_end.set()
    await member.wait()
    assert env.slices()[0]["phase"] == "Pending"
    if kind == "hold":
        with pytest.raises(NotOwned):
            await block


async def test_a_delete_whose_connection_breaks_is_not_retried_and_delays_the_release(env, proxy):
    async def cut(request):
        request.transport.abort()
        raise asyncio.CancelledError

    env.create_ring(slices=1, leaseDurationSeconds=5)
    (key,) = env.create("a")
    member = await env.join(env.member(kubeconfig=proxy.kubeconfig))
    await wait_for_async(lambda: member.owns(key), "the slice")
    proxy.inject("configmaps", cut, times=1)
    # A retry would get this 429, which does not tell whether the first attempt took effect.
    proxy.inject("configmaps", answer(429, "TooManyRequests"))
    began = time.monotonic()
    async with member.hold(key) as held:
        with pytest.raises(Unreachable):
            await held.delete(env.read("a"))
    member.leave()
    await member.wait()
    (sent,) = proxy.seen("configmaps")
    assert time.monotonic() - began >= int(sent.query["timeout"].removesuffix("ms")) / 1000
