"""Asks for regular bookmarks on a watch, and tells when that watch opens, delivers something and closes."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from vnodeslice._api.kinds import BOOKMARK_PERIOD_PARAMETER
from vnodeslice._kube.connection import LineStream, Params, Transport


class MonitoredTransport:
    def __init__(
        self,
        transport: Transport,
        bookmark_seconds: float,
        on_progress: Callable[[], None],
        on_close: Callable[[], None],
    ) -> None:
        self._transport = transport
        self._params = {BOOKMARK_PERIOD_PARAMETER: round(1000 * bookmark_seconds)}
        self._on_progress = on_progress
        self._on_close = on_close

    async def request(self, method: str, path: str, **options: Any) -> bytes:
        return await self._transport.request(method, path, **options)

    @asynccontextmanager
    async def stream(
        self, path: str, *, params: Params | None = None, **options: Any
    ) -> AsyncIterator[LineStream]:
        async with self._transport.stream(
            path, params={**(params or {}), **self._params}, **options
        ) as lines:
            try:
                yield _MonitoredLines(lines, self._on_progress)
            finally:
                self._on_close()


class _MonitoredLines:
    def __init__(self, lines: LineStream, on_progress: Callable[[], None]) -> None:
        self._lines = lines
        self._on_progress = on_progress

    async def batch(self) -> list[bytes]:
        self._on_progress()  # A reader that asks for more has applied all that came before.
        return await self._lines.batch()
