"""Moves that are only for balance or a pin, which wait for running work."""

import asyncio
import contextlib
import threading
from collections import Counter

import pytest

from tests.support import wait_for_async
from vnodeslice import NotOwned, Requeue


async def idle(request):
    return None


def pin(env, identity):
    env.api.merge(f"{env.base}/virtualnodeslices/web-00000", {"spec": {"pinnedTo": identity}})


async def test_a_long_handler_is_not_cancelled_and_the_other_keys_are_served_meanwhile(env):
    may_end, runs, ended = threading.Event(), Counter(), []

    def first(request):
        runs[request.name] += 1
        if request.name == "quick":
            return Requeue(after=0.1)
        may_end.wait(60)
        request.check()
        ended.append(request.draining)
        return None

    env.create_ring(slices=1, drainTimeoutSeconds=1, leaseDurationSeconds=3)
    env.create("slow", "quick")
    owner = (await env.start(first)).member
    await wait_for_async(lambda: runs["slow"], "the slow handler")
    successor = (await env.start(lambda request: ended.append(request.name), identity="second")).member
    name = owner.name
    try:
        pin(env, "second")
        await wait_for_async(lambda: env.slices()[0]["phase"] == "Draining", "the move")
        # So many runs take longer than the drain timeout plus a lease, after which an owner is evicted.
        wanted = runs["quick"] + 45
        await wait_for_async(lambda: runs["quick"] >= wanted, "the other key to be served")
    finally:
        may_end.set()
    await env.settled(successor)
    await wait_for_async(lambda: len(ended) == 3, "the successor's work")
    assert (ended[0], owner.name, runs["slow"]) == (True, name, 1)


async def test_a_singleton_that_cannot_be_stopped_stays_and_other_slices_move(env):
    may_end, began = threading.Event(), []

    def loop_for_ever():
        began.append(True)
        may_end.wait(60)

    env.create_ring(slices=2, balanceTimeoutSeconds=1, drainTimeoutSeconds=1)
    first = env.controller(idle)
    first.singleton("report", loop_for_ever)
    await env.join(first.member)
    try:
        await wait_for_async(lambda: began, "the singleton")
        (ownership,) = (each for each in first.member._machine.gate.owned.values() if each.holds)
        second = (await env.start(idle)).member
        await env.settled(first.member, second)
        assert (list(first.member._machine.gate.owned.values()), began) == ([ownership], [True])
    finally:
        may_end.set()


@pytest.mark.parametrize("called_off", [False, True])
async def test_work_that_stops_early_runs_again_on_whichever_member_then_has_the_key(env, called_off):
    runs = []

    async def first(request):
        runs.append("first")
        assert not request.draining
        if len(runs) == 1:
            await request.wait_draining()
            runs.append("stopped")

    env.create_ring(slices=1)
    (key,) = env.create("a")
    owner = (await env.start(first)).member
    successor = (await env.start(lambda request: runs.append("second"), identity="second", weight=1)).member
    async with owner.hold(key, wait=True) as held:
        await wait_for_async(lambda: runs and not held.draining, "the handler")
        pin(env, "second")
        await wait_for_async(lambda: "stopped" in runs, "the handler to stop")
        if called_off:
            successor.leave()
            await wait_for_async(lambda: not held.draining, "the move to be called off")
    await wait_for_async(lambda: len(runs) == 3, "the key to run again")
    assert runs == ["first", "stopped", "first" if called_off else "second"]


async def test_a_hold_can_wait_for_its_key_until_the_member_leaves(env):
    env.create_ring(slices=1)
    first = await env.join(env.member())
    async with first.hold("any/key", wait=True) as held:
        token = held.token
    second, third = [await env.join(env.member(weight=weight)) for weight in (1, 0)]

    async def hold(member):
        async with member.hold("any/key", wait=True) as held:
            return held.token

    with pytest.raises(NotOwned) as refusal:
        async with second.hold("any/key"):
            pass
    assert not refusal.value.paused
    succeeding, hopeless = asyncio.create_task(hold(second)), asyncio.create_task(hold(third))
    first.leave()
    assert await asyncio.wait_for(succeeding, 30) > token
    third.leave()
    with pytest.raises(NotOwned, match="not this member's"):
        await asyncio.wait_for(hopeless, 30)


async def test_holds_that_wait_and_heed_draining_let_their_slice_move(env):
    entries = Counter()

    async def serve(member, key, seconds):
        with contextlib.suppress(NotOwned):
            while True:
                async with member.hold(key, wait=True) as held:
                    entries[member.identity, key] += 1
                    while not held.draining:
                        await held.sleep(seconds)

    env.create_ring(slices=1)
    first = await env.join(env.member(identity="first"))
    await wait_for_async(lambda: first.owns("a"), "the slice")
    second = await env.join(env.member(identity="second", weight=1))
    work = [(member, *each) for member in (first, second) for each in (("a", 0.01), ("b", 1))]
    tasks = [asyncio.create_task(serve(*each)) for each in work]
    await wait_for_async(lambda: len(entries) == 2, "the first member's work")
    pin(env, "second")
    await wait_for_async(lambda: len(entries) == 4, "the second member's work")
    assert set(entries.values()) == {1}
    for member in (first, second):
        member.leave()
    await asyncio.wait_for(asyncio.gather(*tasks), 30)
