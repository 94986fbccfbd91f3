"""Hedged requests and watches, on a transport whose attempts the test answers by hand."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from tests.support import API, wait_for_async
from vnodeslice import ApiError
from vnodeslice._membership.hedged_transport import HedgedTransport
from vnodeslice._membership.hedging import MAX_HEDGES, HedgeBudget, HedgedCall


class ManualTransport:
    def __init__(self):
        self.attempts, self.open_streams = [], set()
        self.hedged = HedgedTransport(self, lambda now: HedgedCall(HedgeBudget(), 0.001, now))

    async def request(self, method, path, **_):
        self.attempts.append(asyncio.get_running_loop().create_future())
        return await self.attempts[-1]

    @asynccontextmanager
    async def stream(self, path, **_):
        self.open_streams.add(name := await self.request("GET", path))
        try:
            yield name
        finally:
            self.open_streams.remove(name)

    async def start(self, job):
        task = asyncio.create_task(job)
        await wait_for_async(lambda: len(self.attempts) == 1 + MAX_HEDGES, "all of the hedges")
        return task


@pytest.mark.parametrize("answered", [0, 3])
async def test_every_attempt_is_kept_until_one_is_answered(answered):
    transport = ManualTransport()
    task = await transport.start(transport.hedged.request("GET", f"{API}/rings", timeout=1))
    transport.attempts[answered].set_result(b"answer")
    assert await task == b"answer"
    assert sum(each.cancelled() for each in transport.attempts) == MAX_HEDGES


async def test_an_error_is_an_answer():
    transport = ManualTransport()
    task = await transport.start(transport.hedged.request("GET", f"{API}/rings", timeout=1))
    transport.attempts[2].set_exception(ApiError(429))
    with pytest.raises(ApiError):
        await task


async def test_of_watches_that_open_together_one_stays_open():
    transport = ManualTransport()

    async def watch():
        async with transport.hedged.stream(f"{API}/members", read_timeout=1) as name:
            return transport.open_streams == {name}

    task = await transport.start(watch())
    for number in (1, 2):
        transport.attempts[number].set_result(number)
    assert await task
    assert not transport.open_streams


async def test_cancelling_ends_every_attempt():
    transport = ManualTransport()
    task = await transport.start(transport.hedged.request("GET", f"{API}/rings", timeout=1))
    task.cancel()
    await asyncio.wait([task])
    assert all(each.cancelled() for each in transport.attempts)
