"""Remembers the cluster's answers for a short while, and asks each question only once at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from cachetools import TTLCache

from vnodeslice_server.machinery import errors

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

VERDICT_SECONDS = 10.0
_MAX_VERDICTS = 32_768
"""Each pod's token makes a user of its own, so there is at least one for each member."""


class Verdicts(Generic[K, V]):
    def __init__(self, max_open_questions: int) -> None:
        self._room = max_open_questions
        self._known: TTLCache[K, asyncio.Future[V]] = TTLCache(_MAX_VERDICTS, VERDICT_SECONDS)

    async def get(self, key: K, ask: Callable[[], Awaitable[V]]) -> V:
        if (verdict := self._known.get(key)) is None:
            if not self._room:
                raise errors.too_many_requests("too many reviews are waiting for the cluster", 1)
            self._room -= 1
            verdict = self._known[key] = asyncio.ensure_future(ask())
            verdict.add_done_callback(lambda done: self._answered(key, done))
        return verdict.result() if verdict.done() else await asyncio.shield(verdict)

    def _answered(self, key: K, verdict: asyncio.Future[V]) -> None:
        self._room += 1
        if (verdict.cancelled() or verdict.exception()) and self._known.get(key) is verdict:
            self._known.pop(key, None)
