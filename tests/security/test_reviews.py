"""The cache of the cluster's verdicts."""

import asyncio

import pytest

from vnodeslice_server.endpoints.call import RequestInfo, User
from vnodeslice_server.filters.authorization import ROUTINE_SECONDS, Authorizer
from vnodeslice_server.filters.review_cache import VERDICT_SECONDS, Verdicts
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


async def test_a_failed_review_is_not_remembered_and_a_verdict_not_for_long():
    clock = Clock()
    known, reviewer = Verdicts(1, clock), Reviewer(errors.internal("no answer"), "yes", "no")
    reviewer.may_answer.set()
    with pytest.raises(errors.StatusError):
        await known.get("a", reviewer)
    assert await known.get("a", reviewer) == "yes"
    clock.now += VERDICT_SECONDS
    assert await known.get("a", reviewer) == "no"


@pytest.mark.parametrize("second", ["no", errors.internal("no answer")])
async def test_a_verdict_in_use_is_renewed_unawaited_and_never_outlives_its_time(second):
    clock = Clock()
    known, reviewer = Verdicts(1, clock), Reviewer("yes", second, "no")
    reviewer.may_answer.set()
    assert await known.get("a", reviewer) == "yes"
    reviewer.may_answer.clear()
    clock.now = VERDICT_SECONDS - 1
    assert await asyncio.wait_for(known.get("a", reviewer), 30) == "yes"
    reviewer.may_answer.set()
    await asyncio.wait(known._open.values())
    assert reviewer.answers == ["no"]
    clock.now = VERDICT_SECONDS
    assert await known.get("a", reviewer) == "no"


class Rbac:
    def __init__(self, *, allowed):
        self.allowed, self.clock = allowed, Clock()
        self.authorize = Authorizer(self, self.clock).authorize

    async def review(self, group, kind, spec):
        return {"allowed": self.allowed}

    async def allows(self, at, verb, resource, *, proxied=True, name="ann", namespace="a"):
        self.clock.now = at
        info = RequestInfo(verb, "/", resource=resource, namespace=namespace)
        try:
            await self.authorize(User(name, proxied=proxied), info)
        except errors.StatusError as refusal:
            assert refusal.code == 403
            return False
        return True


@pytest.mark.parametrize(
    ("verb", "resource", "proxied", "seconds"),
    [
        ("create", "heartbeats", True, ROUTINE_SECONDS),
        ("watch", "virtualnodeslices", True, ROUTINE_SECONDS),
        ("create", "heartbeats", False, VERDICT_SECONDS),
        ("watch", "virtualnodeslices", False, VERDICT_SECONDS),
        ("create", "members", True, VERDICT_SECONDS),
        ("list", "virtualnodeslices", True, VERDICT_SECONDS),
    ],
)
async def test_only_a_routine_that_kube_apiserver_forwards_stays_allowed_for_long(
    verb, resource, proxied, seconds
):
    rbac = Rbac(allowed=True)
    assert await rbac.allows(0, verb, resource, proxied=proxied)
    rbac.allowed = False
    for other in ({"name": "bob"}, {"namespace": "b"}, {"proxied": not proxied}):
        assert not await rbac.allows(0, verb, resource, **{"proxied": proxied, **other})
    assert await rbac.allows(seconds - 5, verb, resource, proxied=proxied)
    assert not await rbac.allows(seconds, verb, resource, proxied=proxied)


async def test_a_refused_routine_is_soon_asked_about_again():
    rbac = Rbac(allowed=False)
    assert not await rbac.allows(0, "create", "heartbeats")
    rbac.allowed = True
    assert await rbac.allows(VERDICT_SECONDS, "create", "heartbeats")
