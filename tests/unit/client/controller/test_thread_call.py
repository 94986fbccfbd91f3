"""A call on a thread can be cancelled only before it begins."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from vnodeslice._controller.thread_call import ThreadCall


@pytest.mark.parametrize("outcome", [int, lambda: 1 / 0])
async def test_a_cancellation_waits_for_a_running_call_and_prevents_a_queued_one(outcome):
    began, may_end, unfinished, ran = threading.Event(), threading.Event(), set(), []

    def block():
        began.set()
        may_end.wait()
        return outcome()

    async def call(function):
        await ThreadCall(function, executor, unfinished)

    with ThreadPoolExecutor(1) as executor:
        running, queued = (asyncio.create_task(call(each)) for each in (block, lambda: ran.append(1)))
        await asyncio.to_thread(began.wait)
        running.cancel()
        queued.cancel()
        await asyncio.wait([queued])
        state = running.done(), len(unfinished)
        may_end.set()
        await asyncio.wait([running])
    assert state == (False, 1)
    assert (running.cancelled(), queued.cancelled(), unfinished, ran) == (True, True, set(), [])
