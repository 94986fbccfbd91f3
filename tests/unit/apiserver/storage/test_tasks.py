import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from vnodeslice_server.storage.errors import Unavailable
from vnodeslice_server.storage.store import Store
from vnodeslice_server.storage.tasks import first_of, for_each


@pytest.mark.parametrize("loop_iterations", range(8))
async def test_a_loop_that_retries_failed_commits_can_be_cancelled_at_any_moment(loop_iterations):
    """If the cancellation were lost, a deposed planner whose writes were failing would never step down."""
    attempts, give_up_at = 0, 100

    async def commit(write):
        raise Unavailable("no leader")

    async def retry():
        nonlocal attempts
        while (attempts := attempts + 1) < give_up_at:
            with contextlib.suppress(Unavailable):
                await Store(SimpleNamespace(commit=commit), []).commit_all([1, 2])

    task = asyncio.create_task(retry())
    for _ in range(loop_iterations):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_no_job_outlives_the_call():
    ended = []

    async def job(name, seconds, error=None):
        try:
            await asyncio.sleep(seconds)
            if error:
                raise error
        finally:
            await asyncio.sleep(0)
            ended.append(name)

    async def all_of(jobs):
        await for_each(jobs, lambda each: each, concurrency=2)

    await all_of([])
    await all_of([job("a", 0), job("b", 0.01)])
    await first_of(job("d", 600), job("c", 0))
    with pytest.raises(Unavailable):
        await all_of([job("f", 600), job("e", 0, Unavailable("no leader"))])
    assert ended == list("abcdef")
