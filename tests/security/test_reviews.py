"""The cache of the cluster's verdicts."""

import asyncio

import pytest

from vnodeslice_server.filters import verdicts
from vnodeslice_server.filters.verdicts import Verdicts
from vnodeslice_server.machinery import errors


class Reviewer:
    def __init__(self, *answers):
        self.answers, self.may_answer = list(answers), asyncio.Event()

    async def __call__(self):
        await self.may_answer.wait()
        if isinstance(answer := self.answers.pop(0), Exception):
            raise answer
        return answer


async def test_a_question_is_asked_once_and_only_so_many_are_open():
    known, reviewer = Verdicts(1), Reviewer("yes", "no")
    askers = [asyncio.create_task(known.get("a", reviewer)) for _ in range(3)]
    await asyncio.sleep(0)
    with pytest.raises(errors.StatusError) as refusal:
        await known.get("b", reviewer)
    assert refusal.value.code == 429
    askers.pop().cancel()
    reviewer.may_answer.set()
    assert await asyncio.gather(*askers) == ["yes", "yes"]
    assert [await known.get(key, reviewer) for key in "aba"] == ["yes", "no", "yes"]


async def test_a_failed_review_is_not_remembered_and_a_verdict_not_for_long(monkeypatch):
    monkeypatch.setattr(verdicts, "VERDICT_SECONDS", 0.01)
    known, reviewer = Verdicts(1), Reviewer(errors.internal("no answer"), "yes", "no")
    reviewer.may_answer.set()
    with pytest.raises(errors.StatusError):
        await known.get("a", reviewer)
    assert await known.get("a", reviewer) == "yes"
    await asyncio.sleep(0.02)
    assert await known.get("a", reviewer) == "no"
