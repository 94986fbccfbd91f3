"""Caches TokenReviews and SubjectAccessReviews briefly. Concurrent requests for one key share a review."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from cachetools import TLRUCache

from vnodeslice_server.machinery import errors

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

REVIEW_TTL_SECONDS = 10.0
_REFRESH_BEFORE_SECONDS = 3.0
"""A result is refreshed this long before it expires. Otherwise its requests would all wait, holding seats."""
MAX_CACHED_REVIEWS = 32_768
"""Each pod's token is a distinct user, so the cache needs at least one entry for each member."""


class ReviewCache(Generic[K, V]):
    def __init__(self, max_in_flight: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._max_in_flight, self._clock = max_in_flight, clock
        self._in_flight: dict[K, asyncio.Future[V]] = {}
        self._cached: TLRUCache[K, tuple[V, float]] = TLRUCache(
            MAX_CACHED_REVIEWS, lambda key, cached, now: cached[1], clock
        )
        """Each result with its expiry time, which counts from when the review was sent."""

    async def get(self, key: K, send_review: Callable[[], Awaitable[V]]) -> V:
        cached, now = self._cached.get(key), self._clock()
        stale = cached is None or now >= cached[1] - _REFRESH_BEFORE_SECONDS
        if stale and key not in self._in_flight and len(self._in_flight) < self._max_in_flight:
            review = self._in_flight[key] = asyncio.ensure_future(send_review())
            review.add_done_callback(lambda _: self._store_result(key, now))
        if cached is not None:
            return cached[0]
        if key not in self._in_flight:
            raise errors.too_many_requests("too many reviews are waiting for the cluster", 1)
        return await asyncio.shield(self._in_flight[key])

    def _store_result(self, key: K, sent_at: float) -> None:
        review = self._in_flight.pop(key)
        if not review.cancelled() and not review.exception():
            self._cached[key] = review.result(), sent_at + REVIEW_TTL_SECONDS
