"""Remembers the cluster's answers for a short while, and asks each question only once at a time."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from cachetools import TLRUCache

from vnodeslice_server.machinery import errors

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

VERDICT_SECONDS = 10.0
_ASK_AGAIN_SECONDS = 3.0
"""Before a verdict ends. If it ran out, all who share it would wait for the next, each holding a seat."""
MAX_VERDICTS = 32_768
"""Each pod's token makes a user of its own, so there is at least one for each member."""


class Verdicts(Generic[K, V]):
    def __init__(self, max_open_questions: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._most_open, self._clock = max_open_questions, clock
        self._open: dict[K, asyncio.Future[V]] = {}
        self._known: TLRUCache[K, tuple[V, float]] = TLRUCache(
            MAX_VERDICTS, lambda key, known, now: known[1], clock
        )
        """Each with its end, which counts from the asking."""

    async def get(self, key: K, ask: Callable[[], Awaitable[V]]) -> V:
        known, now = self._known.get(key), self._clock()
        wanted = known is None or now >= known[1] - _ASK_AGAIN_SECONDS
        if wanted and key not in self._open and len(self._open) < self._most_open:
            question = self._open[key] = asyncio.ensure_future(ask())
            question.add_done_callback(lambda _: self._answered(key, now))
        if known is not None:
            return known[0]
        if key not in self._open:
            raise errors.too_many_requests("too many reviews are waiting for the cluster", 1)
        return await asyncio.shield(self._open[key])

    def _answered(self, key: K, asked_at: float) -> None:
        question = self._open.pop(key)
        if not question.cancelled() and not question.exception():
            self._known[key] = question.result(), asked_at + VERDICT_SECONDS
