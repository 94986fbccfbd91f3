"""The cache of TokenReviews and SubjectAccessReviews."""

import asyncio

import pytest

from vnodeslice_server.filters.review_cache import REVIEW_TTL_SECONDS, ReviewCache
from vnodeslice_server.machinery import errors


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class Reviewer:
    def __init__(self, *answers):
        self.answers, self.may_answer = list(answers), asyncio.Event()

    async def __call__(self):
        await self.may_answer.wait()
        if isinstance(answer := self.answers.pop(0), Exception):
            raise answer
        return answer


async def test_concurrent_callers_share_one_review_and_reviews_in_flight_are_limited():
    cache, reviewer = ReviewCache(1), Reviewer("yes", "no")
    callers = [asyncio.create_task(cache.get("a", reviewer)) for _ in range(3)]
    await asyncio.sleep(0)
    with pytest.raises(errors.StatusError) as rejection:
        await cache.get("b", reviewer)
    assert rejection.value.code == 429
    callers.pop().cancel()
    reviewer.may_answer.set()
    assert await asyncio.gather(*callers) == ["yes", "yes"]
    assert [await cache.get(key, reviewer) for key in "aba"] == ["yes", "no", "yes"]


async def test_a_failed_review_is_not_cached_and_a_result_expires():
    clock = Clock()
    cache, reviewer = ReviewCache(1, clock), Reviewer(errors.internal("no answer"), "yes", "no")
    reviewer.may_answer.set()
    with pytest.raises(errors.StatusError):
        await cache.get("a", reviewer)
    assert await cache.get("a", reviewer) == "yes"
    clock.now += REVIEW_TTL_SECONDS
    assert await cache.get("a", reviewer) == "no"


@pytest.mark.parametrize("second", ["no", errors.internal("no answer")])
async def test_a_result_in_use_is_refreshed_in_the_background_and_never_outlives_its_ttl(second):
    clock = Clock()
    cache, reviewer = ReviewCache(1, clock), Reviewer("yes", second, "no")
    reviewer.may_answer.set()
    assert await cache.get("a", reviewer) == "yes"
    reviewer.may_answer.clear()
    clock.now = REVIEW_TTL_SECONDS - 1
    assert await asyncio.wait_for(cache.get("a", reviewer), 30) == "yes"
    reviewer.may_answer.set()
    await asyncio.wait(cache._in_flight.values())
    assert reviewer.answers == ["no"]
    clock.now = REVIEW_TTL_SECONDS
    assert await cache.get("a", reviewer) == "no"
