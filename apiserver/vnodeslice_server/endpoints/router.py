"""Routes each request to its handler."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from vnodeslice._api.kinds import API_VERSION
from vnodeslice_server.balancer.heartbeat.steps import HEARTBEATS
from vnodeslice_server.balancer.heartbeat_handler import HeartbeatHandler
from vnodeslice_server.endpoints import reads, writes
from vnodeslice_server.endpoints.discovery import discovery_routes
from vnodeslice_server.endpoints.request_context import Authorize, Call
from vnodeslice_server.endpoints.watch_budget import WatchBudget
from vnodeslice_server.machinery import errors
from vnodeslice_server.machinery.errors import ResourceOrKind, StatusError
from vnodeslice_server.registry.registry import Registry

Endpoint = Callable[[Request], Awaitable[Response]]

_OBJECT_VERBS = ("get", "update", "patch", "delete")
_CLUSTER_WIDE_VERBS = ("list", "watch")


class _ResourceDispatcher:
    """Dispatches on the RequestInfo instead of the path, so that it serves exactly what was authorized."""

    def __init__(
        self,
        registries: Sequence[Registry[Any]],
        heartbeats: HeartbeatHandler,
        authorize: Authorize,
        watches: WatchBudget,
    ) -> None:
        verbs: dict[str, Callable[[Registry[Any], Request], Awaitable[Response]]] = {
            "get": reads.get,
            "list": reads.list_,
            "watch": partial(reads.watch, budget=watches, departures=heartbeats.departures),
            "create": writes.create,
            "update": writes.update,
            "patch": partial(writes.patch, authorize=authorize),
            "delete": writes.delete,
            "deletecollection": writes.delete_collection,
        }
        self._endpoints: dict[str, dict[str, Endpoint]] = {
            registry.strategy.info.plural: {
                verb: partial(verbs[verb], registry) for verb in registry.strategy.info.verbs
            }
            for registry in registries
        }
        self._endpoints[HEARTBEATS.plural] = {"create": partial(writes.heartbeat, heartbeats)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        info = Call.of(scope).info
        endpoints = self._endpoints.get(info.resource)
        if endpoints is None or info.subresource or (info.verb in _OBJECT_VERBS and not info.namespace):
            raise _no_such_path()
        if info.verb in _CLUSTER_WIDE_VERBS:
            path_fits_verb = True
        else:
            path_fits_verb = bool(info.namespace) and bool(info.name) == (info.verb in _OBJECT_VERBS)
        if not path_fits_verb or info.verb not in endpoints:
            raise errors.method_not_allowed(ResourceOrKind(info.group, info.resource), info.verb)
        response = await endpoints[info.verb](Request(scope, receive))
        await response(scope, receive, send)


def router(
    registries: Sequence[Registry[Any]],
    heartbeats: HeartbeatHandler,
    authorize: Authorize,
    watches: WatchBudget,
    others: Sequence[Route],
) -> Router:
    resources = [HEARTBEATS, *(registry.strategy.info for registry in registries)]
    # Routes are tried in order, so the dispatcher comes as early as it can without hiding another route.
    overlapping = [route for route in others if route.path.startswith(f"/apis/{API_VERSION}/")]
    routes = [
        *overlapping,
        Route(
            f"/apis/{API_VERSION}/{{first}}{{rest:path}}",
            _ResourceDispatcher(registries, heartbeats, authorize, watches),
        ),
        *discovery_routes(sorted(resources, key=lambda info: info.plural)),
        *(route for route in others if route not in overlapping),
    ]
    return Router(routes, redirect_slashes=False, default=_not_found)


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    raise _no_such_path()


def _no_such_path() -> StatusError:
    return StatusError(404, "NotFound", "the server could not find the requested resource")
