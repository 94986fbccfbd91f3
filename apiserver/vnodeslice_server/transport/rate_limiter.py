"""Keeps the event loop's turns short, however much arrives at once.

A loop starts on all that is ready. Under overload its turns then take seconds, and whatever needs a few of
them times out: calls to etcd, the planner's lease, a request that holds a seat. The failures bring retries,
and the overload outlasts its cause. Here the excess waits instead, before it has cost anything.
"""

import asyncio
from collections import deque

_SHARE_WHILE_YIELDING = 8


class LoopRateLimiter:
    """A connection waits here once at a time, so the limit on connections bounds the queue.

    While any wait at the one that it `yields_to`, it admits an eighth as many.
    """

    def __init__(self, per_turn: int, *, yields_to: "LoopRateLimiter | None" = None) -> None:
        self._per_turn, self._yields_to = per_turn, yields_to
        self._admitted = 0
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def acquire(self) -> None:
        """At once if this turn has room, and otherwise in the order of arrival."""
        loop = asyncio.get_running_loop()
        if not self._admitted:
            loop.call_soon(self._next_turn)
        if not self._waiting and self._has_room():
            self._admitted += 1
        else:
            self._waiting.append(loop.create_future())
            await self._waiting[-1]

    def _has_room(self) -> bool:
        if self._yields_to and self._yields_to._waiting:
            return self._admitted * _SHARE_WHILE_YIELDING < self._per_turn
        return self._admitted < self._per_turn

    def _next_turn(self) -> None:
        self._admitted = 0
        while self._waiting and self._has_room():
            if not (waiter := self._waiting.popleft()).done():
                waiter.set_result(None)
                self._admitted += 1
        if self._admitted:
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
