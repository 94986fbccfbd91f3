"""Sends kopf's patches through the gate."""

import asyncio
from contextlib import suppress
from typing import Any

from aiohttp import ClientResponse, ClientSession

from vnodeslice import Held

MAX_WRITES = 32
"""A gated write has only seconds, so a burst must queue before its time starts, and not at the server."""


class _OutcomeUnknown(Exception):
    pass


class GatedSession:
    """Stands in for kopf's HTTP session. kopf retries above it, so each attempt passes the gate anew."""

    def __init__(self, session: ClientSession, held: Held, turns: asyncio.Semaphore) -> None:
        self._session = session
        self._held = held
        self._turns = turns

    @property
    def closed(self) -> bool:
        return self._session.closed

    async def request(self, **request: Any) -> ClientResponse:
        async with self._turns:
            with suppress(_OutcomeUnknown), self._held.outside_write() as seconds:
                async with asyncio.timeout(seconds):
                    response = await self._session.request(params={"timeout": f"{seconds:.3f}s"}, **request)
                    await response.read()
                if response.status >= 500 or response.status == 408:
                    raise _OutcomeUnknown
        return response
