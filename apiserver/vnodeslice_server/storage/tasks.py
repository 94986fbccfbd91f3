"""Runs jobs side by side, for callers that go on after a job has failed.

asyncio.TaskGroup will not do for those. If its task is cancelled just as a job fails, it raises the failure
instead, and before Python 3.13 the cancellation is then lost: a loop that retries could never be stopped.
"""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any

Job = Coroutine[Any, Any, object]


async def all_of(jobs: Iterable[Job]) -> None:
    """Until all have ended. The first failure cancels the others, and is raised."""
    await _run(jobs, asyncio.FIRST_EXCEPTION)


async def first_of(*jobs: Job) -> None:
    """Until one has ended. The others are cancelled, and its failure, if any, is raised."""
    await _run(jobs, asyncio.FIRST_COMPLETED)


async def _run(jobs: Iterable[Job], until: str) -> None:
    if not (tasks := [asyncio.create_task(job) for job in jobs]):
        return
    try:
        await asyncio.wait(tasks, return_when=until)
    finally:
        for task in tasks:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
