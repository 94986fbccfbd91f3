"""Runs jobs concurrently, for callers that continue after a job has failed.

Such callers cannot use asyncio.TaskGroup. If its task is cancelled just as a job fails, it raises the job's
error, and before Python 3.13 the cancellation is then lost, so a retry loop could never be stopped.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Job = Coroutine[Any, Any, object]


async def for_each(items: Sequence[T], job: Callable[[T], Job], *, concurrency: int) -> None:
    """Run the job for every item. The first error cancels the other jobs and is raised."""
    remaining = iter(items)

    async def worker() -> None:
        for item in remaining:
            await job(item)

    await _run((worker() for _ in range(min(concurrency, len(items)))), asyncio.FIRST_EXCEPTION)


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
