"""Remembers the cluster's answers for a short while, and asks each question only once at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from cachetools import TTLCache

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

VERDICT_SECONDS = 10.0
_MAX_VERDICTS = 8_192


class Verdicts(Generic[K, V]):
    def __init__(self) -> None:
        self._known: TTLCache[K, asyncio.Future[V]] = TTLCache(_MAX_VERDICTS, VERDICT_SECONDS)

    async def get(self, key: K, ask: Callable[[], Awaitable[V]]) -> V:
        if (verdict := self._known.get(key)) is None:
            verdict = self._known[key] = asyncio.ensure_future(ask())
            verdict.add_done_callback(lambda done: self._forget_failure(key, done))
        return verdict.result() if verdict.done() else await asyncio.shield(verdict)

    def _forget_failure(self, key: K, verdict: asyncio.Future[V]) -> None:
        if (verdict.cancelled() or verdict.exception()) and self._known.get(key) is verdict:
            self._known.pop(key, None)
