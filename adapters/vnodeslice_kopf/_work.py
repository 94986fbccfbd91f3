"""The hold under which the current task or thread runs, and what its handlers and patches report to."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from vnodeslice import Held, NotOwned
from vnodeslice_kopf._backlog import Object
from vnodeslice_kopf._failures import Outcome

if TYPE_CHECKING:
    from vnodeslice_kopf._daemons import Daemon

T = TypeVar("T")


class Interrupted(BaseException):
    """The hold was lost. kopf would record any Exception as a failure of the handler, and retry it late."""


@dataclass(slots=True)
class Work:
    """The processing of one event, or the run of one daemon or timer."""

    held: Held
    name: str  # The outcome of kopf's own part, such as its patch, is reported under this name.
    on_outcome: Callable[[Outcome], None]
    on_patched: Callable[[Object], None] | None = None
    run_daemon: "Callable[[Daemon], Awaitable[None]] | None" = None
    resumed: set[str] = field(default_factory=set)  # These handlers have resumed the object here.
    delay: float | None = None  # kopf wants to process the object again after so many seconds.
    raised: Exception | None = None  # The latest handler raised this. kopf may go on to ignore it.


current_work = contextvars.ContextVar[Work | None]("vnodeslice_kopf_work", default=None)


def is_lost(held: Held) -> bool:
    try:
        held.check()
    except NotOwned:
        return True
    return False


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


async def wait_uninterrupted(futures: Collection[asyncio.Future[Any]]) -> None:
    """Wait until all are done. A cancellation in the meantime is raised only after that."""
    try:
        if futures:
            await asyncio.wait(futures)
    except asyncio.CancelledError:
        await wait_uninterrupted(futures)
        raise


async def first_of(tasks: Collection[asyncio.Task[None]]) -> None:
    """Once one task ends, cancel the others. Unlike a TaskGroup, this raises its error as it is."""
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await wait_uninterrupted(tasks)


async def run_on_thread(held: Held, executor: Executor, call: Callable[[], T]) -> T:
    """Unlike kopf, do not start a queued call once it is cancelled or its hold is lost."""

    def checked() -> T:
        held.check()
        try:
            return call()
        except StopIteration as error:  # A future cannot hold a StopIteration, and would never complete.
            raise RuntimeError("the handler raised StopIteration") from error

    submitted = executor.submit(contextvars.copy_context().run, checked)
    future = asyncio.wrap_future(submitted)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        if not submitted.cancel():
            await wait_uninterrupted([future])
            future.exception()  # This marks it as retrieved, since the cancellation is raised instead.
        raise
