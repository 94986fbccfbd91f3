"""Keeps each iteration of the event loop short, however much work arrives at once.

An event loop starts everything that is ready. Under overload an iteration then takes seconds, and whatever
needs several iterations times out: calls to etcd, the planner's lease, and requests that hold seats. Those
failures cause retries, so the overload outlasts its cause. A rate limiter makes the excess work wait before
it has cost anything.
"""

import asyncio
from collections import deque

_SLOWDOWN_WHILE_YIELDING = 8


class LoopRateLimiter:
    """Admits at most `per_iteration` callers in each iteration of the event loop.

    While callers are queued at the limiter `yields_to`, this one admits an eighth as many. Each connection
    has at most one caller waiting, so the limit on connections bounds the queue.
    """

    def __init__(self, per_iteration: int, *, yields_to: "LoopRateLimiter | None" = None) -> None:
        self._per_iteration, self._yields_to = per_iteration, yields_to
        self._admitted = 0
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def acquire(self) -> None:
        """Return at once if this iteration has room. Otherwise wait, in the order of arrival."""
        loop = asyncio.get_running_loop()
        if not self._admitted:
            loop.call_soon(self._next_iteration)
        if not self._waiting and self._has_room():
            self._admitted += 1
        else:
            self._waiting.append(loop.create_future())
            await self._waiting[-1]

    def _has_room(self) -> bool:
        if self._yields_to and self._yields_to._waiting:
            return self._admitted * _SLOWDOWN_WHILE_YIELDING < self._per_iteration
        return self._admitted < self._per_iteration

    def _next_iteration(self) -> None:
        self._admitted = 0
        while self._waiting and self._has_room():
            if not (waiter := self._waiting.popleft()).done():
                waiter.set_result(None)
                self._admitted += 1
        if self._admitted:
            asyncio.get_running_loop().call_soon(self._next_iteration)
