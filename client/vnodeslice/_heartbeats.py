"""The thread that renews the lease, and the one that guards the deadline.

The first has an event loop and a connection of its own, so that no handler and no list can hold it up.
The second does nothing else, not even log: whatever cuts heartbeats off may hang a log's handler too.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from random import Random
from typing import NoReturn, Protocol

import msgspec

from vnodeslice import _clock
from vnodeslice._api.kinds import (
    API_VERSION,
    Heartbeat,
    HeartbeatSpec,
    HeartbeatStatus,
    MemberReference,
    resource_path,
)
from vnodeslice._core.lease import Beat, Lease, Pacer, Reports
from vnodeslice._core.membership import Membership
from vnodeslice._kube.connection import Connection
from vnodeslice._kube.credentials import Credentials
from vnodeslice._kube.errors import ApiError, Unreachable
from vnodeslice._narration import Complaint

log = logging.getLogger("vnodeslice")

EXIT_OVERDUE = 70
_RETRIES_SECONDS = 10.0  # so that even a short warm timeout leaves a watch several attempts


class Owner(Protocol):
    """The member. Its methods are called on its own event loop."""

    advanced_at: float

    def blind_since(self) -> float:
        """Since when it has failed to watch its slices, or infinity. Any thread may ask."""

    def renewed(self, uid: str, status: HeartbeatStatus, after_outage: bool) -> None: ...

    def gone(self, uid: str) -> None: ...


class _Answer(msgspec.Struct):
    status: HeartbeatStatus = HeartbeatStatus()


def end_process() -> NoReturn:
    """Rule 4: work that could not be stopped in time must not go on, as another member may begin it."""
    message = (
        "Ending the process: a handler is still running, and its slice may soon be another member's. "
        "Handlers must let cancellation through, and plain functions must call check() every so often"
    )
    # The stuck handler may hold the log's lock.
    speaker = threading.Thread(target=log.critical, args=(message,), daemon=True)
    try:
        speaker.start()
        speaker.join(0.1)
    finally:
        os._exit(EXIT_OVERDUE)


class Heartbeats:
    def __init__(
        self, credentials: Credentials, namespace: str, membership: Membership, owner: Owner
    ) -> None:
        self.trouble = Complaint()
        self._connection = Connection(credentials)
        self._path = resource_path("heartbeats", namespace)
        self._membership = membership
        self._owner = owner
        self._owner_loop = asyncio.get_running_loop()
        self._loop = asyncio.new_event_loop()
        self._news = asyncio.Event()
        self._closing = asyncio.Event()
        self._pacer: Pacer | None = None
        self._task: asyncio.Task[None] | None = None
        self._thread = threading.Thread(target=self._run, name="vnodeslice-heartbeats", daemon=True)
        self._all_clear = threading.Event()
        threading.Thread(target=self._guard, name="vnodeslice-deadline", daemon=True).start()
        self._thread.start()

    # From the member's thread.

    def begin(self, member: MemberReference, lease: Lease) -> None:
        self._loop.call_soon_threadsafe(self._begin, member, lease)

    def report(self, reports: Reports) -> None:
        self._loop.call_soon_threadsafe(self._report, reports)

    def end(self) -> None:
        self._loop.call_soon_threadsafe(self._end)

    async def close(self) -> None:
        self._all_clear.set()
        self._loop.call_soon_threadsafe(self._closing.set)
        while self._thread.is_alive():
            await asyncio.sleep(0.005)

    # On the guard's thread.

    def _guard(self) -> None:
        membership = self._membership
        while not self._all_clear.is_set():
            now = _clock.now()
            if membership.must_exit(now):
                end_process()
            ahead = [at - now for at in (membership.gate.lease.deadline, membership.give_up_at) if at > now]
            self._all_clear.wait(min([_clock.TICK_SECONDS, *ahead]))

    # On the heartbeats' thread.

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        async with self._connection:
            await self._closing.wait()
            self._end()

    def _begin(self, member: MemberReference, lease: Lease) -> None:
        self._end()
        self._pacer = Pacer(lease, Random())
        self._task = self._loop.create_task(self._beat(member, self._pacer))

    def _report(self, reports: Reports) -> None:
        if self._pacer is not None:
            self._pacer.set_reports(reports)
            self._news.set()

    def _end(self) -> None:
        if self._task is not None:
            self._task.cancel()
        self._task = self._pacer = None
        self.trouble.clear()

    async def _beat(self, member: MemberReference, pacer: Pacer) -> None:
        while True:
            now = _clock.now()
            if now < pacer.due_at():
                self._news.clear()
                await _wait(self._news, min(_clock.TICK_SECONDS, pacer.due_at() - now))
            elif why := self._why_unfit(now):
                self.trouble.say(f"Heartbeats have stopped: {why} for the warm timeout")
                await asyncio.sleep(_clock.TICK_SECONDS / 5)
            elif not await self._send(member, pacer, pacer.begin(now)):
                self._tell(lambda: self._owner.gone(member.uid))
                return

    def _why_unfit(self, now: float) -> str:
        """A member that would not notice a grant must not keep slices from those that would."""
        if not self._membership.may_heartbeat(self._owner.advanced_at, now):
            return "the event loop has stalled"
        if not self._membership.may_heartbeat(self._owner.blind_since() + _RETRIES_SECONDS, now):
            return "the watch on this member's slices has failed"
        return ""

    async def _send(self, member: MemberReference, pacer: Pacer, beat: Beat) -> bool:
        """Whether the registration may still be there."""
        reports = beat.reports
        spec = HeartbeatSpec(
            member=member,
            ready=list(reports.ready),
            released=list(reports.released),
            load=reports.load,
            stopped=reports.stopped,
        )
        body = msgspec.json.encode(Heartbeat(api_version=API_VERSION, kind="Heartbeat", spec=spec))
        try:
            answer = await self._connection.request("POST", self._path, body=body, timeout=beat.timeout)
            status = msgspec.json.decode(answer, type=_Answer).status
        except Exception as error:
            if isinstance(error, ApiError) and error.code == 410:
                return False
            pacer.failed(beat, _clock.now(), getattr(error, "retry_after", None))
            if pacer.failures > 1 or not isinstance(error, ApiError | Unreachable):
                self.trouble.say(f"Cannot renew the lease, retrying: {error}")
            return True
        if reports.stopped:
            return False
        after_outage = _clock.now() - pacer.lease.sent_at > pacer.lease.duration / 2 and pacer.failures > 0
        pacer.succeeded(beat, status.lease_duration_seconds or pacer.lease.duration)
        self.trouble.clear("Heartbeats get through again")
        self._tell(lambda: self._owner.renewed(member.uid, status, after_outage))
        return True

    def _tell(self, call: Callable[[], None]) -> None:
        try:
            self._owner_loop.call_soon_threadsafe(call)
        except RuntimeError:  # the member's loop was closed under it
            self._end()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
