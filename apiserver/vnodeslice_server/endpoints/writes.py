"""The handlers of create, update, patch, delete and deletecollection, and of heartbeats."""

from functools import partial
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from vnodeslice._api.kinds import API_VERSION, Heartbeat, HeartbeatSpec, MemberHealth
from vnodeslice._api.meta import ObjectMeta
from vnodeslice_server.balancer.heartbeat.health_reports import ALL_IS_WELL
from vnodeslice_server.balancer.heartbeat.load_reports import problem_with
from vnodeslice_server.balancer.heartbeat.steps import HEARTBEATS
from vnodeslice_server.balancer.heartbeat_handler import HeartbeatHandler
from vnodeslice_server.endpoints.negotiation import JSON, negotiate
from vnodeslice_server.endpoints.reads import list_objects, renderer_for
from vnodeslice_server.endpoints.request_context import Authorize, Call, is_true
from vnodeslice_server.endpoints.responses import ChunkedResponse, respond
from vnodeslice_server.endpoints.write_options import (
    APPLY,
    decode_object,
    delete_options,
    media_type,
    read_body,
    write_options,
)
from vnodeslice_server.machinery import errors, patches
from vnodeslice_server.machinery.bodies import decode_json, decode_yaml
from vnodeslice_server.machinery.errors import StatusError
from vnodeslice_server.machinery.operations import PATCH_TYPES
from vnodeslice_server.machinery.schema import schema_of, validate
from vnodeslice_server.registry.documents import Document, accept, typed
from vnodeslice_server.registry.registry import Registry
from vnodeslice_server.storage.entries import CacheEntry
from vnodeslice_server.storage.records import ObjectT
from vnodeslice_server.storage.store import in_batches
from vnodeslice_server.storage.tasks import for_each

_CONCURRENT_DELETES = 16
_MAX_PLAIN_RENEWAL_BYTES = 512
_decode_heartbeat = msgspec.json.Decoder(Heartbeat).decode


async def create(registry: Registry[ObjectT], request: Request) -> Response:
    renderer, info = renderer_for(registry, request, "object"), Call.of(request.scope).info
    caller, check = write_options(request)
    value = decode_object(request, await read_body(request), check)
    with check:
        entry = await registry.create(info.namespace, value, caller, check)
    return renderer.response(entry, 201, check.warnings)


async def update(registry: Registry[ObjectT], request: Request) -> Response:
    renderer, info = renderer_for(registry, request, "object"), Call.of(request.scope).info
    caller, check = write_options(request)
    value = decode_object(request, await read_body(request), check)
    with check:
        entry = await registry.update(info.namespace, info.name, value, caller, check)
    return renderer.response(entry, 200, check.warnings)


async def patch(registry: Registry[ObjectT], request: Request, authorize: Authorize) -> Response:
    call, sent_as = Call.of(request.scope), media_type(request)
    if sent_as not in PATCH_TYPES:
        raise errors.unsupported_media_type(PATCH_TYPES)
    renderer, info = renderer_for(registry, request, "object"), call.info
    caller, check = write_options(request)
    decoded = (decode_yaml if sent_as == APPLY else decode_json)(await read_body(request))
    check.duplicates = decoded.duplicates
    if sent_as == APPLY:
        with check:
            entry, created = await registry.apply(
                info.namespace,
                info.name,
                decoded.value,
                caller,
                check,
                force=is_true(call.query.get("force")),
                authorize_create=partial(authorize, call.user, info._replace(verb="create")),
            )
        return renderer.response(entry, 201 if created else 200, check.warnings)

    def patched(document: dict[str, Any]) -> Any:
        if sent_as == "application/json-patch+json":
            return patches.json_patch(document, decoded.value)
        if sent_as == "application/merge-patch+json":
            return patches.merge_patch(document, decoded.value)
        return patches.strategic_merge_patch(registry.schema, document, decoded.value)

    with check:
        entry = await registry.patch(info.namespace, info.name, patched, caller, check)
    return renderer.response(entry, 200, check.warnings)


async def delete(registry: Registry[ObjectT], request: Request) -> Response:
    renderer, info = renderer_for(registry, request, "object"), Call.of(request.scope).info
    caller, options, awaits_dependents = await delete_options(request)
    entry, gone = await registry.delete(info.namespace, info.name, options, caller)
    if not gone:
        return renderer.response(entry, 202 if awaits_dependents else 200)
    details = {**registry.strategy.resource.details(info.name), "uid": entry.obj.metadata.uid}
    status = {"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Success", "details": details}
    return respond(msgspec.json.encode(status), renderer.format.media_type)


async def delete_collection(registry: Registry[ObjectT], request: Request) -> Response:
    renderer = renderer_for(registry, request, "list")
    caller, options, _ = await delete_options(request)
    metadata, listing = await list_objects(registry, Call.of(request.scope))
    listed = [entry async for batch in listing.batches for entry in batch]

    async def delete_one(entry: CacheEntry[ObjectT]) -> None:
        try:
            await registry.delete(entry.obj.metadata.namespace, entry.obj.metadata.name, options, caller)
        except StatusError as error:
            if error.code != 404:
                raise

    await for_each(listed, delete_one, concurrency=_CONCURRENT_DELETES)
    return ChunkedResponse(renderer.listing(metadata, in_batches(listed)), renderer.format.media_type)


async def heartbeat(heartbeats: HeartbeatHandler, request: Request) -> Response:
    call = Call.of(request.scope)
    chosen = negotiate(request.headers.get("accept", ""), "object", call.query)
    (caller, check), body = write_options(request), await read_body(request)
    if (sent := _plain_renewal(request, body, call.info.namespace)) is None:
        value = decode_object(request, body, check)
        with check:
            document = accept(HEARTBEATS, value, call.info.namespace, "", check)
            check.warnings += _drop_invalid_health(document)
            sent = typed(HEARTBEATS, Heartbeat, document)
    answer = await heartbeats.handle(sent, caller, call.release_seats)
    problem = problem_with(sent.spec.load) if sent.spec.load else ""
    ignored = [f"the load report was ignored: {problem}"] if problem else []
    return respond(msgspec.json.encode(answer), chosen.media_type, 201, [*check.warnings, *ignored])


def _drop_invalid_health(document: Document) -> list[str]:
    """Remove a malformed health report, so that it cannot cost the lease. Return the warnings."""
    spec = document.get("spec")
    if not isinstance(spec, dict) or "health" not in spec:
        return []
    problems = validate(schema_of(MemberHealth), spec["health"])
    if not problems:
        return []
    del spec["health"]
    field = f"spec.health.{problems[0].field}".removesuffix(".")
    return [f"the health report was ignored: {field}: {problems[0].message}"]


def _plain_renewal(request: Request, body: bytes, namespace: str) -> Heartbeat | None:
    """The fast path for most requests: a renewal without reports, exactly as the client library encodes it.

    It may say that all is well. Returns None for any other body, which then gets full validation.
    """
    if len(body) > _MAX_PLAIN_RENEWAL_BYTES or media_type(request) != JSON:
        return None
    try:
        sent = _decode_heartbeat(body).spec
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    spec = HeartbeatSpec(member=sent.member, health=sent.health and ALL_IS_WELL)
    plain = Heartbeat(api_version=API_VERSION, kind=HEARTBEATS.kind, spec=spec)
    if msgspec.json.encode(plain) != body:
        return None
    return msgspec.structs.replace(plain, metadata=ObjectMeta(namespace=namespace))
