"""How long the authorizer caches the result of a SubjectAccessReview."""

import pytest

from vnodeslice_server.endpoints.request_context import RequestInfo, User
from vnodeslice_server.filters.authorization import PROXIED_ALLOW_TTL_SECONDS, Authorizer
from vnodeslice_server.filters.review_cache import REVIEW_TTL_SECONDS
from vnodeslice_server.machinery import errors


class FakeRbac:
    def __init__(self, *, allowed):
        self.allowed, self.now = allowed, 0.0
        self.authorize = Authorizer(self, lambda: self.now).authorize

    async def review(self, group, kind, spec):
        return {"allowed": self.allowed}

    async def allows(self, at, verb, resource, *, proxied=True, name="ann", namespace="a"):
        self.now = at
        info = RequestInfo(verb, "/", resource=resource, namespace=namespace)
        try:
            await self.authorize(User(name, proxied=proxied), info)
        except errors.StatusError as denial:
            assert denial.code == 403
            return False
        return True


@pytest.mark.parametrize(
    ("verb", "resource", "proxied", "seconds"),
    [
        ("create", "heartbeats", True, PROXIED_ALLOW_TTL_SECONDS),
        ("watch", "virtualnodeslices", True, PROXIED_ALLOW_TTL_SECONDS),
        ("create", "heartbeats", False, REVIEW_TTL_SECONDS),
        ("watch", "virtualnodeslices", False, REVIEW_TTL_SECONDS),
        ("create", "members", True, PROXIED_ALLOW_TTL_SECONDS),
        ("create", "members", False, REVIEW_TTL_SECONDS),
        ("create", "rings", True, REVIEW_TTL_SECONDS),
        ("list", "virtualnodeslices", True, REVIEW_TTL_SECONDS),
    ],
)
async def test_only_what_members_repeat_through_the_proxy_stays_allowed(verb, resource, proxied, seconds):
    rbac = FakeRbac(allowed=True)
    assert await rbac.allows(0, verb, resource, proxied=proxied)
    rbac.allowed = False
    for other in ({"name": "bob"}, {"namespace": "b"}, {"proxied": not proxied}):
        assert not await rbac.allows(0, verb, resource, **{"proxied": proxied, **other})
    assert await rbac.allows(seconds - 5, verb, resource, proxied=proxied)
    assert not await rbac.allows(seconds, verb, resource, proxied=proxied)


async def test_a_denied_heartbeat_is_soon_reviewed_again():
    rbac = FakeRbac(allowed=False)
    assert not await rbac.allows(0, "create", "heartbeats")
    rbac.allowed = True
    assert await rbac.allows(REVIEW_TTL_SECONDS, "create", "heartbeats")
