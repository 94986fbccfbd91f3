"""Keeps the event loop's turns short, however much arrives at once.

A loop starts on all that is ready. Under overload its turns then take seconds, and whatever needs a few of
them times out: calls to etcd, the planner's lease, a request that holds a seat. The failures bring retries,
and the overload outlasts its cause. Here the excess waits instead, before it has cost anything.
"""

import asyncio
from collections import deque


class Turnstile:
    """A connection waits here once at a time, so the limit on connections bounds the queue."""

    def __init__(self, per_turn: int) -> None:
        self._per_turn = self._room = per_turn
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def enter(self) -> None:
        """At once if this turn has room, and otherwise in the order of arrival."""
        loop = asyncio.get_running_loop()
        if self._room == self._per_turn:
            loop.call_soon(self._next_turn)
        if self._room:
            self._room -= 1
        else:
            self._waiting.append(loop.create_future())
            await self._waiting[-1]

    def _next_turn(self) -> None:
        self._room = self._per_turn
        while self._room and self._waiting:
            if not (waiter := self._waiting.popleft()).done():
                waiter.set_result(None)
                self._room -= 1
        if self._room < self._per_turn:
            asyncio.get_running_loop().call_soon(self._next_turn)


class Gathering:
    """Lets all who come within a while go on together."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._over: asyncio.Event | None = None

    async def join(self) -> None:
        if self._over is None or self._over.is_set():
            self._over = asyncio.Event()
            asyncio.get_running_loop().call_later(self._seconds, self._over.set)
        await self._over.wait()
