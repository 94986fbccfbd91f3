"""Authorizes a request by sending a SubjectAccessReview to kube-apiserver."""

import time
from collections.abc import Callable

from cachetools import TTLCache
from starlette.types import ASGIApp, Receive, Scope, Send

from vnodeslice_server.balancer.heartbeat.steps import HEARTBEATS
from vnodeslice_server.endpoints.request_context import Authorize, Call, RequestInfo, User
from vnodeslice_server.filters.kube_api import Json, KubeApiClient
from vnodeslice_server.filters.review_cache import MAX_CACHED_REVIEWS, ReviewCache
from vnodeslice_server.machinery import errors
from vnodeslice_server.machinery.errors import ResourceOrKind, quoted

PROBE_PATHS = frozenset({"/healthz", "/livez", "/readyz"})
_REPEATED_BY_MEMBERS = (("create", HEARTBEATS.plural), ("create", "members"), ("get", "rings"))
_MAX_REVIEWS_IN_FLIGHT = 1_024
PROXIED_ALLOW_TTL_SECONDS = 300.0
"""How long a member's proxied request stays allowed. kube-apiserver caches a webhook's allow as long."""


class Authorizer:
    def __init__(self, kube_api: KubeApiClient, clock: Callable[[], float] = time.monotonic) -> None:
        self._kube_api = kube_api
        self._reviews: ReviewCache[tuple[User, RequestInfo], Json] = ReviewCache(
            _MAX_REVIEWS_IN_FLIGHT, clock
        )
        self._proxied_allows: TTLCache[tuple[User, RequestInfo], None] = TTLCache(
            MAX_CACHED_REVIEWS, PROXIED_ALLOW_TTL_SECONDS, clock
        )

    async def authorize(self, user: User, info: RequestInfo) -> None:
        long_lived = _is_repeated_through_proxy(user, info)
        if _always_allowed(user, info) or (long_lived and (user, info) in self._proxied_allows):
            return
        status = await self._reviews.get((user, info), lambda: self._review(user, info))
        if not status.get("allowed"):
            reason = f": {status['reason']}" if status.get("reason") else ""
            why = f"User {quoted(user.name)} cannot {errors.escaped(info.verb)} {_target(info)}{reason}"
            raise errors.forbidden(
                ResourceOrKind(errors.escaped(info.group), errors.escaped(info.resource)), info.name, why
            )
        if long_lived:
            self._proxied_allows[user, info] = None

    async def _review(self, user: User, info: RequestInfo) -> Json:
        spec: Json = {"user": user.name, "groups": user.groups, "uid": user.uid, "extra": dict(user.extra)}
        if info.resource:
            spec["resourceAttributes"] = {
                name: value for name, value in info._asdict().items() if name != "path"
            }
        else:
            spec["nonResourceAttributes"] = {"verb": info.verb, "path": info.path}
        return await self._kube_api.review("authorization.k8s.io", "SubjectAccessReview", spec)


class Authorization:
    def __init__(self, app: ASGIApp, authorize: Authorize) -> None:
        self._app = app
        self._authorize = authorize

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = Call.of(scope)
        await self._authorize(call.user, call.info)
        await self._app(scope, receive, send)


def _always_allowed(user: User, info: RequestInfo) -> bool:
    if "system:masters" in user.groups or info.path in PROBE_PATHS:
        return True
    # The aggregator fetches OpenAPI as this user, with no groups, and never retries after a 403.
    return user.name == "system:aggregator" and info.verb == "get" and info.path.startswith("/openapi/")


def _is_repeated_through_proxy(user: User, info: RequestInfo) -> bool:
    """Every member repeats these requests, so an allow is cached for longer.

    That delays no revocation, because kube-apiserver authorizes each request before it proxies it.
    """
    return user.proxied and (info.verb == "watch" or (info.verb, info.resource) in _REPEATED_BY_MEMBERS)


def _target(info: RequestInfo) -> str:
    if not info.resource:
        return f"path {quoted(info.path)}"
    resource = "/".join(filter(None, (info.resource, info.subresource)))
    where = f"in the namespace {quoted(info.namespace)}" if info.namespace else "at the cluster scope"
    return f"resource {quoted(resource)} in API group {quoted(info.group)} {where}"
