"""Runs each daemon and timer under a hold of its own, and stops it before that hold ends."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, cast

from vnodeslice import Held, Member, NotOwned
from vnodeslice_kopf._failures import Outcome
from vnodeslice_kopf._work import Interrupted, Work, current_work, describe, is_lost, wait_uninterrupted

log = logging.getLogger("vnodeslice.kopf")

_OVERDUE_SECONDS = 10.0  # A daemon that takes longer to stop is reported.
_OVERDUE_WHEN_LOST_SECONDS = 0.25  # The process is about to exit.

Reason = Literal["OPERATOR_PAUSING", "OPERATOR_EXITING", "RESOURCE_DELETED", "DAEMON_CANCELLED"]


def pauses() -> Iterator[float]:
    """Yield the waits between attempts to hold a key whose slice is this member's, but admits no work."""
    yield from (0.05, 0.1, 0.25, 0.5)
    while True:
        yield 1.0


@dataclass(frozen=True, slots=True)
class Daemon:
    """One of kopf's daemons or timers. kopf never restarts one that ends without a call of `stop`."""

    name: str
    run: Callable[[], Awaitable[None]]
    stop: Callable[[Reason], None]
    is_stopped: Callable[[], bool]
    grace: float | None  # It is cancelled so long after `stop`. None lets it finish.
    is_final: Callable[[], bool]  # It was stopped for a deletion or a filter, so no new owner starts it.
    kopf_cancels_in: Callable[[], float | None]  # kopf would cancel it in so many seconds, or never.

    @property
    def patch_name(self) -> str:
        return f"the patch of {self.name}"


class Daemons:
    """The daemons and timers of one object, for as long as this member has it under one token.

    kopf's task runs the daemon, and a second task keeps the hold. So a move, which cancels that second
    task, reaches the daemon as its `stopped` flag, and lets its last patch land.
    """

    __slots__ = ("_ended", "_keepers", "_key", "_member", "_name", "_on_interrupted", "_on_outcome", "token")

    def __init__(
        self,
        member: Member,
        key: str,
        name: str,
        token: int,
        on_outcome: Callable[[Outcome], None],
        on_interrupted: Callable[[str], None],
    ) -> None:
        self.token = token
        self._member = member
        self._key = key
        self._name = name  # This is the object's namespace and name. The key may be its uid.
        self._on_outcome = on_outcome
        self._on_interrupted = on_interrupted
        self._keepers: list[asyncio.Task[None]] = []
        self._ended: Reason | None = None

    async def run(self, daemon: Daemon) -> None:
        if self._ended:
            daemon.stop(self._ended)
            return
        runner = cast(asyncio.Task[Any], asyncio.current_task())
        granted: asyncio.Future[Held | None] = asyncio.Future()
        keeper = asyncio.create_task(self._keep(daemon, runner, granted), name=f"hold for {daemon.name}")
        self._keepers.append(keeper)
        keeper.add_done_callback(self._keepers.remove)
        keeper.add_done_callback(lambda _: None if granted.done() else granted.set_result(None))
        try:
            if (held := await granted) is not None:
                current_work.set(Work(held, daemon.patch_name, self._on_outcome))
                await daemon.run()
                if daemon.is_stopped():
                    self._on_outcome(Outcome(daemon.name, background=True))
                return
        except (NotOwned, Interrupted):
            pass
        except Exception as error:
            # kopf would give the daemon up, and then remove the finalizer that it needs.
            log.error(
                "Cannot store the result of %s for %r, so it restarts: %r", daemon.name, self._name, error
            )
            self._on_outcome(Outcome(daemon.patch_name, describe(error), background=True))
        self._interrupt(daemon, runner)

    async def end(self, reason: Reason) -> None:
        """Stop all of them for good, and wait until they have ended."""
        self._ended = reason
        for keeper in self._keepers:
            keeper.cancel()
        await wait_uninterrupted(list(self._keepers))

    async def _keep(
        self, daemon: Daemon, runner: asyncio.Task[Any], granted: asyncio.Future[Held | None]
    ) -> None:
        for pause in pauses():
            try:
                async with self._member.hold(self._key, daemon=True, graceful=True) as held:
                    if held.token != self.token or granted.done() or daemon.is_stopped():
                        return
                    if not held.draining:  # A daemon that started now would only delay the move.
                        granted.set_result(held)
                        await self._hold_until_done(daemon, runner, held)
                        return
            except NotOwned as error:
                if not error.paused or granted.done() or daemon.is_stopped():
                    return
            await asyncio.sleep(pause)

    async def _hold_until_done(self, daemon: Daemon, runner: asyncio.Task[Any], held: Held) -> None:
        try:
            await asyncio.wait([runner])
        except asyncio.CancelledError:
            await self._stop(daemon, runner, held)
            raise

    async def _stop(self, daemon: Daemon, runner: asyncio.Task[Any], held: Held) -> None:
        """Return once the daemon has ended. A further cancellation hurries it only if the hold is lost."""
        vanished = self._ended == "RESOURCE_DELETED" and not daemon.is_final()  # It had no finalizer.
        self._interrupt(daemon, runner)
        began = time.monotonic()
        overdue_at: float | None = began + _OVERDUE_SECONDS
        cancelled = False
        if not is_lost(held):
            await _wait(runner, began)  # Even with no grace, it sees `stopped` first.
        while not runner.done():
            now = time.monotonic()
            if is_lost(held):
                cancel_at: float | None = now
                overdue_at = overdue_at and min(overdue_at, now + _OVERDUE_WHEN_LOST_SECONDS)
            elif daemon.is_final() and not vanished:  # Nothing would repeat a cleanup that was cut short.
                cancel_at = None if (left := daemon.kopf_cancels_in()) is None else now + left
            else:
                cancel_at = None if daemon.grace is None else began + daemon.grace
            if not cancelled and cancel_at is not None and now >= cancel_at:
                cancelled = runner.cancel()
                daemon.stop("DAEMON_CANCELLED")
            if overdue_at is not None and now >= overdue_at:
                overdue_at = None
                self._report_overdue(daemon, runner)
            await _wait(runner, overdue_at, None if cancelled else cancel_at)

    def _report_overdue(self, daemon: Daemon, runner: asyncio.Task[Any]) -> None:
        log.warning(
            "The daemon or timer %r of %r was told to stop but still runs, so its slice cannot move, and the "
            "slice's other daemons and timers may stay stopped. A daemon must check `stopped` and return. "
            "cancellation_timeout does not end a plain function",
            *(daemon.name, self._name),
        )
        name = f"stopping {daemon.name}"
        error = "it still runs, so its slice cannot move; a daemon must check `stopped` and return"
        self._on_outcome(Outcome(name, error, permanent=True, background=True))
        runner.add_done_callback(lambda _: self._on_outcome(Outcome(name, background=True)))

    def _interrupt(self, daemon: Daemon, runner: asyncio.Task[Any]) -> None:
        """If the object stays here, it is processed again once kopf has forgotten this run of the daemon."""
        if not daemon.is_final():
            daemon.stop(self._ended or ("OPERATOR_EXITING" if self._member.leaving else "OPERATOR_PAUSING"))
        runner.add_done_callback(lambda _: self._ended or self._on_interrupted(daemon.patch_name))


async def _wait(runner: asyncio.Task[Any], *times: float | None) -> None:
    """Wait until the task ends, the first of the times comes, or the caller is cancelled once more."""
    timeout = min((each - time.monotonic() for each in times if each is not None), default=None)
    with suppress(asyncio.CancelledError):
        await asyncio.wait([runner], timeout=timeout)
