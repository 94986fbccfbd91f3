"""Gives the events of one object to kopf, each under a hold."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

from vnodeslice import ConfigurationError, Held, Informer, Member, NotOwned, QueueReport
from vnodeslice_kopf._backlog import Backlog, EventType, Object, RawEvent
from vnodeslice_kopf._daemons import Daemons, Reason, pauses
from vnodeslice_kopf._failures import Failures, Outcome, result_of
from vnodeslice_kopf._work import Interrupted, Work, current_work, describe, wait_uninterrupted

log = logging.getLogger("vnodeslice.kopf")

_MIN_DELAY_SECONDS = 0.05
_KOPF = "kopf"  # A failure outside any handler, such as a refused patch, is reported under this name.


class Processor(Protocol):
    """kopf's processing of one object's events. It has the object's memo, and knows its daemons."""

    def __call__(self, event: RawEvent, *, stale: bool, more: bool) -> Awaitable[object]: ...


@dataclass(frozen=True)
class Shared:
    """What the workers of one watch have in common."""

    member: Member
    informer: Informer
    report: QueueReport
    new_processor: Callable[[], Processor]
    turn: Callable[[RawEvent], AbstractAsyncContextManager[None]]  # An event waits here, holding nothing.
    error_delays: Sequence[float]
    context: contextvars.Context
    on_ended: Callable[["Worker"], None]


class Worker:
    """Lasts while this member has the object under one token, and has a task only while events wait."""

    def __init__(self, shared: Shared, key: str, uid: str, hold_key: str, before: "Worker | None") -> None:
        self.key, self.uid, self.hold_key = key, uid, hold_key
        self.final = False  # It accepts no more events.
        self.ended: asyncio.Future[None] = asyncio.Future()
        self._shared = shared
        self._before = [before.ended] if before is not None else []
        self._backlog = Backlog()
        self._failures = Failures()
        self._resumed: set[str] = set()
        self._process = shared.new_processor()
        self._daemons: Daemons | None = None
        self._task: asyncio.Task[None] | None = None
        self._ending: asyncio.Task[None] | None = None
        self._due: asyncio.TimerHandle | None = None
        self._holding = False

    @property
    def came_and_went(self) -> bool:
        """Whether the object's creation and its deletion both wait, so that kopf has never seen it."""
        backlog = self._backlog
        return self._daemons is None and backlog.ends_in_deletion and backlog.first.type == "ADDED"

    def add(self, type: EventType, body: Object) -> None:
        self.final = type == "DELETED"
        self._backlog.add(type, body)
        self._start()

    def retire(self, reason: Reason = "OPERATOR_PAUSING") -> None:
        """Drop the waiting events. `ended` is done once the running handlers and the daemons have ended."""
        if self._ending is None:
            self.final = True
            self._backlog.clear()
            self._replay_after(None)
            if not self._holding:
                self.cancel()
            self._ending = asyncio.create_task(self._end(reason))

    def cancel(self) -> None:
        if self._task is not None and self._task is not asyncio.current_task():
            self._task.cancel()

    def cached(self) -> Object | None:
        """Return the object if its slice is this member's, and has passed the freshness barrier."""
        try:
            body = self._shared.informer.get(self.key)
        except (NotOwned, ConfigurationError):  # The cache delivers the object again once it has filled.
            return None
        return body if body is not None and body["metadata"].get("uid", "") == self.uid else None

    def _start(self) -> None:
        if self._backlog and self._task is None:
            self._task = asyncio.create_task(self._run(), context=self._shared.context.copy())
            self._report()

    async def _run(self) -> None:
        try:
            await wait_uninterrupted(self._before)
            self._before, waits = [], pauses()
            while self._backlog:
                admitted = await self._attempt()
                if self._backlog:
                    self._report()
                if not admitted:
                    await asyncio.sleep(next(waits))
        finally:
            self._task = None
            if self.final:
                self.retire("RESOURCE_DELETED")
            self._report()

    async def _attempt(self) -> bool:
        """Return False if no work is admitted for now."""
        began = False
        try:
            async with (
                self._shared.turn(self._backlog.first),
                self._shared.member.hold(self.hold_key) as held,
            ):
                began = True
                await self._work(held)
        except (NotOwned, Interrupted) as error:
            if began or (isinstance(error, NotOwned) and error.paused) or self.cached():
                return False
            self.retire()
        return True

    async def _work(self, held: Held) -> None:
        if self._daemons is None and (self._backlog.ends_in_deletion or self.cached() is not None):
            self._daemons = Daemons(
                self._shared.member, self.hold_key, self.key, held.token, self._note, self._restart_daemon
            )
        if self._daemons is None or self._daemons.token != held.token:
            self.retire()  # The events are from before another replica had the object.
            return
        self._holding = True
        try:
            await self._process_next(held, self._daemons)
            while self._backlog.ends_in_deletion:  # The next owner might never hear of it.
                await self._process_next(held, self._daemons)
        finally:
            self._holding = False

    async def _process_next(self, held: Held, daemons: Daemons) -> None:
        event, stale = self._backlog.take()
        outcomes: list[Outcome] = []
        work = Work(held, _KOPF, outcomes.append, self._backlog.patched, daemons.run, self._resumed)
        current_work.set(work)
        self._replay_after(None)
        self._report()
        began = time.monotonic()
        try:
            await self._process(event, stale=stale, more=bool(self._backlog))
        except (Exception, Interrupted, asyncio.CancelledError) as error:
            if _is_interruption(error):
                if self._ending is None:
                    self._backlog.put_back(event)
                self._shared.report.record("interrupted", time.monotonic() - began)
                raise
            work.delay = self._error_delay(self._failures.count(_KOPF) + 1)
            log.exception("Processing %r failed, and is retried in %g s", self.key, work.delay)
            outcomes.append(Outcome(_KOPF, describe(error)))
        for outcome in outcomes:
            self._failures.note(outcome)
        if not stale and work.delay is None:
            self._failures.settle(outcomes)
        self._replay_after(work.delay)
        result = result_of(outcomes, delayed=work.delay is not None)
        self._shared.report.record(result, time.monotonic() - began)

    def _note(self, outcome: Outcome) -> None:
        self._failures.note(outcome)
        if outcome.seconds is not None:
            self._shared.report.record(outcome.result, outcome.seconds)
        self._report()

    def _restart_daemon(self, name: str) -> None:
        failures = self._failures.count(name)
        delay = self._error_delay(failures) if failures else _MIN_DELAY_SECONDS
        asyncio.get_running_loop().call_later(delay, self._replay)

    def _error_delay(self, failures: int) -> float:
        delays = self._shared.error_delays
        return delays[min(failures, len(delays)) - 1]

    def _replay_after(self, delay: float | None) -> None:
        if self._due is not None:
            self._due.cancel()
        self._due = None
        if delay is not None and not self.final:
            self._due = asyncio.get_running_loop().call_later(max(delay, _MIN_DELAY_SECONDS), self._replay)

    def _replay(self) -> None:
        if self.final:
            return
        if (body := self.cached()) is None:
            self.retire()
            return
        self._backlog.replay(body)
        self._start()

    def _report(self) -> None:
        if self._ending is not None:
            return
        state: Literal["running", "queued", "idle"]
        state = "running" if self._holding else "queued" if self._backlog else "idle"
        after = max(0.0, self._due.when() - asyncio.get_running_loop().time()) if self._due else None
        failures, error = self._failures.worst()
        self._shared.report.update(self.key, state, after=after, failures=failures, error=error)

    async def _end(self, reason: Reason) -> None:
        try:
            self._shared.report.update(self.key, "idle")
            await wait_uninterrupted([*self._before, *filter(None, [self._task])])
            if self._daemons is not None:
                await self._daemons.end(reason)
        finally:
            self.ended.set_result(None)
            self._shared.on_ended(self)


def _is_interruption(error: BaseException) -> bool:
    """A handler may also let the cancellation of some other task through, which is its own failure."""
    task = asyncio.current_task()
    return isinstance(error, NotOwned | Interrupted) or (task is not None and task.cancelling() > 0)
