"""Asks the cluster whether the user may, with a SubjectAccessReview."""

import time
from collections.abc import Callable

from cachetools import TTLCache
from starlette.types import ASGIApp, Receive, Scope, Send

from vnodeslice_server.balancer.heartbeat.steps import HEARTBEATS
from vnodeslice_server.endpoints.call import Authorize, Call, RequestInfo, User
from vnodeslice_server.filters.cluster import Cluster, Json
from vnodeslice_server.filters.review_cache import MAX_VERDICTS, Verdicts
from vnodeslice_server.machinery import errors
from vnodeslice_server.machinery.errors import ResourceOrKind, quoted

PROBE_PATHS = frozenset({"/healthz", "/livez", "/readyz"})
_MAX_OPEN_REVIEWS = 1_024
ROUTINE_SECONDS = 300.0
"""How long an allow holds for a member's routine. kube-apiserver keeps a webhook's as long."""


class Authorizer:
    def __init__(self, cluster: Cluster, clock: Callable[[], float] = time.monotonic) -> None:
        self._cluster = cluster
        self._verdicts: Verdicts[tuple[User, RequestInfo], Json] = Verdicts(_MAX_OPEN_REVIEWS, clock)
        self._routines: TTLCache[tuple[User, RequestInfo], None] = TTLCache(
            MAX_VERDICTS, ROUTINE_SECONDS, clock
        )

    async def authorize(self, user: User, info: RequestInfo) -> None:
        routine = _is_routine(user, info)
        if _always_allowed(user, info) or (routine and (user, info) in self._routines):
            return
        verdict = await self._verdicts.get((user, info), lambda: self._review(user, info))
        if not verdict.get("allowed"):
            reason = f": {verdict['reason']}" if verdict.get("reason") else ""
            why = f"User {quoted(user.name)} cannot {errors.escaped(info.verb)} {_what(info)}{reason}"
            raise errors.forbidden(
                ResourceOrKind(errors.escaped(info.group), errors.escaped(info.resource)), info.name, why
            )
        if routine:
            self._routines[user, info] = None

    async def _review(self, user: User, info: RequestInfo) -> Json:
        spec: Json = {"user": user.name, "groups": user.groups, "uid": user.uid, "extra": dict(user.extra)}
        if info.resource:
            spec["resourceAttributes"] = {
                name: value for name, value in info._asdict().items() if name != "path"
            }
        else:
            spec["nonResourceAttributes"] = {"verb": info.verb, "path": info.path}
        return await self._cluster.review("authorization.k8s.io", "SubjectAccessReview", spec)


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
    # The aggregator fetches OpenAPI under this name, in no group, and never asks again after a refusal.
    return user.name == "system:aggregator" and info.verb == "get" and info.path.startswith("/openapi/")


def _is_routine(user: User, info: RequestInfo) -> bool:
    """What each member asks again and again. kube-apiserver has just allowed it, so revoking is prompt."""
    return user.proxied and (
        info.verb == "watch" or (info.verb, info.resource) == ("create", HEARTBEATS.plural)
    )


def _what(info: RequestInfo) -> str:
    if not info.resource:
        return f"path {quoted(info.path)}"
    resource = "/".join(filter(None, (info.resource, info.subresource)))
    where = f"in the namespace {quoted(info.namespace)}" if info.namespace else "at the cluster scope"
    return f"resource {quoted(resource)} in API group {quoted(info.group)} {where}"
