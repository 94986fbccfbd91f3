"""The batching of heartbeats."""

import asyncio

from tests.unit.apiserver.transport.iterations import admitted_by_iteration
from vnodeslice_server.transport.request_admission import Batcher


async def test_a_batch_is_released_in_one_iteration_and_a_later_caller_starts_a_new_batch():
    batcher, admitted = Batcher(3600), []

    async def join(number):
        await batcher.wait()
        admitted.append(number)

    tasks = []
    for number in range(3):
        tasks.append(asyncio.create_task(join(number)))
        assert await admitted_by_iteration(admitted, 3) == []
    tasks[0].cancel()
    batcher._released.set()
    batcher._seconds = 0
    assert await admitted_by_iteration(admitted, 3) == [[1, 2]]
    await asyncio.wait_for(join("late"), 30)
