"""Runs jobs concurrently, for callers that continue after a job has failed.

Such callers cannot use asyncio.TaskGroup. If its task is cancelled just as a job fails, it raises the job's
error, and before Python 3.13 the cancellation is then lost, so a retry loop could never be stopped.
"""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any

Job = Coroutine[Any, Any, object]


async def all_of(jobs: Iterable[Job]) -> None:
    """Wait until all jobs have ended. The first error cancels the other jobs and is raised."""
    await _run(jobs, asyncio.FIRST_EXCEPTION)


async def first_of(*jobs: Job) -> None:
    """Wait until one job has ended, cancel the others, and raise its error if it failed."""
    await _run(jobs, asyncio.FIRST_COMPLETED)


async def _run(jobs: Iterable[Job], return_when: str) -> None:
    if not (tasks := [asyncio.create_task(job) for job in jobs]):
        return
    try:
        await asyncio.wait(tasks, return_when=return_when)
    finally:
        for task in tasks:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
