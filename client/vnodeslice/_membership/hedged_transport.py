"""Hedges a member's requests to the vnodeslice API, and the opening of its watches."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar

from vnodeslice import _clock
from vnodeslice._api.kinds import API_VERSION
from vnodeslice._kube.connection import LineStream, Transport
from vnodeslice._membership.hedging import HedgedCall

T = TypeVar("T")


class HedgedTransport:
    """Every request that is sent through this must be safe to repeat. The first answer or error counts."""

    def __init__(self, transport: Transport, new_call: Callable[[float], HedgedCall]) -> None:
        self._transport = transport
        self._new_call = new_call

    async def request(self, method: str, path: str, **options: Any) -> bytes:
        if not path.startswith(f"/apis/{API_VERSION}"):  # kube-apiserver answers this one itself.
            return await self._transport.request(method, path, **options)

        @asynccontextmanager
        async def attempt() -> AsyncIterator[bytes]:
            yield await self._transport.request(method, path, **options)

        async with self._first_of(attempt) as body:
            return body

    def stream(self, path: str, **options: Any) -> AbstractAsyncContextManager[LineStream]:
        return self._first_of(lambda: self._transport.stream(path, **options))

    @asynccontextmanager
    async def _first_of(self, attempt: Callable[[], AbstractAsyncContextManager[T]]) -> AsyncIterator[T]:
        """Enter the context of whichever attempt is first. The others are left running until then."""
        call = self._new_call(_clock.now())
        attempts: dict[asyncio.Task[T], tuple[float, AsyncExitStack]] = {}
        done: set[asyncio.Task[T]] = set()
        async with AsyncExitStack() as of_winner:
            try:
                while not done:
                    now = _clock.now()
                    if not attempts or now >= call.hedge_at():
                        call.sent(now, hedge=bool(attempts))
                        stack = AsyncExitStack()
                        attempts[asyncio.create_task(stack.enter_async_context(attempt()))] = now, stack
                    wait = None if call.hedge_at() == math.inf else max(0.001, call.hedge_at() - now)
                    done, _ = await asyncio.wait(attempts, timeout=wait, return_when=asyncio.FIRST_COMPLETED)
                winner = min(done, key=lambda task: task.exception() is not None)
                sent_at, stack = attempts.pop(winner)
                of_winner.push_async_exit(stack)
                result = winner.result()
                call.answered(_clock.now() - sent_at)
            finally:
                await _abandon(attempts)
            yield result


async def _abandon(attempts: dict[asyncio.Task[T], tuple[float, AsyncExitStack]]) -> None:
    async with AsyncExitStack() as opened:
        for task, (_, stack) in attempts.items():
            task.cancel()
            opened.push_async_exit(stack)
        await asyncio.gather(*attempts, return_exceptions=True)
