"""The limit on how much work starts in one iteration of the event loop."""

import asyncio

from tests.unit.apiserver.transport.iterations import admitted_by_iteration
from vnodeslice_server.transport.loop_rate_limiter import LoopRateLimiter


async def test_callers_are_admitted_in_order_and_a_cancelled_one_takes_no_place():
    limiter, admitted = LoopRateLimiter(2), []

    async def enter(number):
        await limiter.acquire()
        admitted.append(number)

    tasks = [asyncio.create_task(enter(number)) for number in range(8)]
    assert await admitted_by_iteration(admitted, 1) == [[0, 1]]
    tasks[3].cancel()
    tasks.append(asyncio.create_task(enter("late")))
    assert await admitted_by_iteration(admitted, 10) == [[2, 4], [5, 6], [7, "late"]]
    tasks += [asyncio.create_task(enter(number)) for number in range(3)]
    assert await admitted_by_iteration(admitted, 10) == [[0, 1], [2]]


async def test_a_yielding_limiter_slows_down_but_never_stops_while_the_other_has_a_queue():
    first, admitted = LoopRateLimiter(1), []
    second = LoopRateLimiter(8, yields_to=first)

    async def enter(limiter, name):
        await limiter.acquire()
        admitted.append(name)

    callers = [(first, "a")] * 4 + [(second, "b")] * 12
    tasks = [asyncio.create_task(enter(*each)) for each in callers]
    assert ["".join(iteration) for iteration in await admitted_by_iteration(admitted, 10)] == [
        "ab",
        "ab",
        "ab",
        "a" + "b" * 8,
        "b",
    ]
    assert all(task.done() for task in tasks)
