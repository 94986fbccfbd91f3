"""Asks the cluster whether the user may, with a SubjectAccessReview."""

from starlette.types import ASGIApp, Receive, Scope, Send

from vnodeslice_server.endpoints.call import Authorize, Call, RequestInfo, User
from vnodeslice_server.filters.cluster import Cluster, Json
from vnodeslice_server.filters.verdicts import Verdicts
from vnodeslice_server.machinery import errors
from vnodeslice_server.machinery.errors import Subject, show

PROBE_PATHS = frozenset({"/healthz", "/livez", "/readyz"})
_MAX_OPEN_REVIEWS = 1_024


class Authorizer:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._verdicts: Verdicts[tuple[User, RequestInfo], Json] = Verdicts(_MAX_OPEN_REVIEWS)

    async def authorize(self, user: User, info: RequestInfo) -> None:
        if _always_allowed(user, info):
            return
        verdict = await self._verdicts.get((user, info), lambda: self._review(user, info))
        if not verdict.get("allowed"):
            reason = f": {verdict['reason']}" if verdict.get("reason") else ""
            why = f"User {show(user.name)} cannot {errors.bare(info.verb)} {_what(info)}{reason}"
            raise errors.forbidden(
                Subject(errors.bare(info.group), errors.bare(info.resource)), info.name, why
            )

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


def _what(info: RequestInfo) -> str:
    if not info.resource:
        return f"path {show(info.path)}"
    resource = "/".join(filter(None, (info.resource, info.subresource)))
    where = f"in the namespace {show(info.namespace)}" if info.namespace else "at the cluster scope"
    return f"resource {show(resource)} in API group {show(info.group)} {where}"
