"""The handlers of get, list and watch."""

from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from vnodeslice_server.balancer.heartbeat.departures import Departures
from vnodeslice_server.endpoints import continuation, read_options
from vnodeslice_server.endpoints.continuation import Continuation
from vnodeslice_server.endpoints.negotiation import Shape, negotiate
from vnodeslice_server.endpoints.rendering import Renderer
from vnodeslice_server.endpoints.request_context import Call
from vnodeslice_server.endpoints.responses import ChunkedResponse
from vnodeslice_server.endpoints.watch_budget import WatchBudget
from vnodeslice_server.endpoints.watch_stream import WatchResponse
from vnodeslice_server.machinery import errors
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.registry.registry import Registry
from vnodeslice_server.registry.slices import MEMBER_FIELD
from vnodeslice_server.storage.errors import TooOld
from vnodeslice_server.storage.records import ObjectT
from vnodeslice_server.storage.store import ListResult

_TOKEN_EXPIRED = (
    "The provided continue parameter is too old to display a consistent list result. Start a new list, or "
    "use the continue token in this response to get the rest from a newer state, which may be inconsistent "
    "with the pages so far."
)


def renderer_for(registry: Registry[ObjectT], request: Request, shape: Shape) -> Renderer[ObjectT]:
    chosen = negotiate(request.headers.get("accept", ""), shape, Call.of(request.scope).query)
    return Renderer(registry.strategy, registry.store.cache, chosen)


async def get(registry: Registry[ObjectT], request: Request) -> Response:
    call, strategy = Call.of(request.scope), registry.strategy
    renderer = renderer_for(registry, request, "object")
    version = read_options.get_version(call.query)
    entry = await registry.store.get(strategy.stored, call.info.namespace, call.info.name, version)
    if entry is None:
        raise errors.not_found(strategy.resource, call.info.name)
    return renderer.response(entry)


async def list_(registry: Registry[ObjectT], request: Request) -> Response:
    renderer = renderer_for(registry, request, "list")
    metadata, listing = await list_objects(registry, Call.of(request.scope))
    return ChunkedResponse(renderer.listing(metadata, listing.batches), renderer.format.media_type)


async def watch(
    registry: Registry[ObjectT], request: Request, budget: WatchBudget, departures: Departures
) -> Response:
    call = Call.of(request.scope)
    selection = read_options.selection(registry.strategy.stored, call.info.namespace, call.query)
    options = read_options.watch_options(call.query)
    response = WatchResponse(
        registry.store, selection, options, renderer_for(registry, request, "watch"), budget
    )
    field, name = selection.index_term() or ("", "")
    if options.bookmark_seconds and field == MEMBER_FIELD:
        response.listen_to_member = partial(
            departures.listening, MEMBERS.stored.key(selection.namespace, name)
        )
    return response


async def list_objects(registry: Registry[ObjectT], call: Call) -> tuple[dict[str, Any], ListResult[ObjectT]]:
    """Return the list's metadata, and the objects that the request's list options select."""
    selection = read_options.selection(registry.strategy.stored, call.info.namespace, call.query)
    options = read_options.list_options(call.query)
    try:
        listing = await registry.store.list(
            selection, options.version, start=options.start, limit=options.limit
        )
    except TooOld:
        if not options.start:
            raise
        error = errors.expired(_TOKEN_EXPIRED)
        error.metadata["continue"] = Continuation(continuation.LATEST, options.start).encode()
        raise error from None
    metadata: dict[str, Any] = {"resourceVersion": str(listing.revision)}
    if selection.shards:
        metadata["shardInfo"] = {"selector": selection.shards.text}
    if listing.next_key:
        metadata["continue"] = Continuation(listing.revision, listing.next_key).encode()
        if not selection.filtered:
            metadata["remainingItemCount"] = listing.remaining
    return metadata, listing
