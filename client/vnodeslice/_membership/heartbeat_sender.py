"""Sends the heartbeats that a HeartbeatScheduler asks for, on the event loop that calls it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import msgspec

from vnodeslice import _clock
from vnodeslice._api.kinds import API_VERSION, Heartbeat, HeartbeatStatus, resource_path
from vnodeslice._kube.connection import Transport
from vnodeslice._kube.errors import ApiError, Unreachable
from vnodeslice._logging import RateLimitedWarning
from vnodeslice._membership.actions import HeartbeatAction, SetReports, StartHeartbeats
from vnodeslice._membership.heartbeats import Attempt, Gone, HeartbeatScheduler, Renewed

_InFlight = dict[Attempt, asyncio.Task[None]]


class _Answer(msgspec.Struct):
    status: HeartbeatStatus = HeartbeatStatus()


class HeartbeatSender:
    """Hedges have a transport of their own, so that the connections which they open can expire again."""

    def __init__(
        self,
        transport: Transport,
        hedge_transport: Transport,
        namespace: str,
        why_suspend: Callable[[float], str],
        on_answer: Callable[[Renewed | Gone], None],
        max_sleep: float = _clock.TICK_SECONDS,
    ) -> None:
        self.scheduler: HeartbeatScheduler | None = None
        self._transport = transport
        self._hedge_transport = hedge_transport
        self._path = resource_path("heartbeats", namespace)
        self._why_suspend = why_suspend
        self._on_answer = on_answer
        self._max_sleep = max_sleep
        self._warning = RateLimitedWarning()
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def perform(self, action: HeartbeatAction) -> None:
        if isinstance(action, SetReports):
            if self.scheduler is not None:
                self.scheduler.set_reports(action.reports)
                self._changed.set()
            return
        if self._task is not None:
            self._task.cancel()
        self._task = self.scheduler = None
        self._warning.clear()
        if isinstance(action, StartHeartbeats):
            self.scheduler = action.scheduler
            self._task = asyncio.create_task(self._run(action.scheduler))

    async def _run(self, scheduler: HeartbeatScheduler) -> None:
        in_flight: _InFlight = {}
        async with asyncio.TaskGroup() as attempts:
            while not scheduler.gone:
                now = _clock.now()
                if why := self._why_suspend(now):
                    self._warning.warn(f"Giving up the lease: {why}")
                step = scheduler.poll(now, suspended=bool(why))
                if isinstance(step, Attempt):
                    in_flight[step] = attempts.create_task(self._attempt(scheduler, step, in_flight))
                    continue
                self._changed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(max(0.001, min(self._max_sleep, step - now))):
                        await self._changed.wait()

    async def _attempt(self, scheduler: HeartbeatScheduler, attempt: Attempt, in_flight: _InFlight) -> None:
        outcome, failures = await self._send(attempt), scheduler.failures
        self._changed.set()
        del in_flight[attempt]
        answer = scheduler.finish(attempt, outcome, _clock.now())
        for needless in scheduler.take_needless():
            in_flight.pop(needless).cancel()
        if answer:
            self._on_answer(answer)  # This comes first, since a log handler may block.
            self._warning.clear("Heartbeats get through again" if isinstance(answer, Renewed) else "")
        elif scheduler.failures > failures and (failures or not isinstance(outcome, ApiError | Unreachable)):
            self._warning.warn(f"Cannot renew the lease, retrying: {outcome}")

    async def _send(self, attempt: Attempt) -> HeartbeatStatus | Exception:
        heartbeat = Heartbeat(api_version=API_VERSION, kind="Heartbeat", spec=attempt.spec)
        try:
            body = msgspec.json.encode(heartbeat)
            transport = self._hedge_transport if attempt.is_hedge else self._transport
            answer = await transport.request("POST", self._path, body=body, timeout=attempt.timeout)
            return msgspec.json.decode(answer, type=_Answer).status
        except Exception as error:
            return error
