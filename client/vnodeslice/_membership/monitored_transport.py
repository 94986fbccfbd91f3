"""Asks for regular bookmarks on a member's watch on its slices, and tells a WatchMonitor what happens."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from vnodeslice import _clock
from vnodeslice._api.kinds import BOOKMARK_PERIOD_PARAMETER, MEMBER_CHANGED_ANNOTATION
from vnodeslice._kube.connection import LineStream, Params, Transport
from vnodeslice._membership.watch_monitor import WatchMonitor

_MEMBER_CHANGED = MEMBER_CHANGED_ANNOTATION.encode()


class MonitoredTransport:
    """A watch that is silent for `silence_seconds` fails, however long it was meant to last."""

    def __init__(
        self,
        transport: Transport,
        monitor: WatchMonitor,
        silence_seconds: float,
        position: Callable[[], object],
        wake: Callable[[], None],
    ) -> None:
        self._transport = transport
        self._monitor = monitor
        self._silence_seconds = silence_seconds
        self._position = position
        self._wake = wake

    async def request(self, method: str, path: str, **options: Any) -> bytes:
        return await self._transport.request(method, path, **options)

    @asynccontextmanager
    async def stream(
        self, path: str, *, params: Params | None = None, read_timeout: float, **options: Any
    ) -> AsyncIterator[LineStream]:
        params = {**(params or {}), BOOKMARK_PERIOD_PARAMETER: round(1000 * self._monitor.opening())}
        timeout = min(read_timeout, self._silence_seconds)
        async with self._transport.stream(path, params=params, read_timeout=timeout, **options) as lines:
            try:
                yield _MonitoredLines(lines, self._monitor, self._position, self._wake)
            finally:
                self._monitor.closed()


class _MonitoredLines:
    def __init__(
        self,
        lines: LineStream,
        monitor: WatchMonitor,
        position: Callable[[], object],
        wake: Callable[[], None],
    ) -> None:
        self._lines, self._monitor, self._position, self._wake = lines, monitor, position, wake

    async def batch(self) -> list[bytes]:
        # A reader that asks for more has applied all that came before.
        if isinstance(position := self._position(), int):
            self._monitor.progressed(position, _clock.now())
        batch = await self._lines.batch()
        # A slice that has the same text in it only causes one more heartbeat.
        if any(_MEMBER_CHANGED in line for line in batch):
            self._monitor.want_heartbeat(_clock.now())
            self._wake()
        return batch
