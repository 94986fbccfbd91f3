"""Reads the body of a write request, and parses and validates its options."""

from collections.abc import Mapping
from typing import Any, Literal, cast, get_args

import msgspec
from starlette.requests import ClientDisconnect, Request

from vnodeslice_server.endpoints.negotiation import JSON, YAML
from vnodeslice_server.endpoints.read_options import integer
from vnodeslice_server.endpoints.request_context import Call, is_true
from vnodeslice_server.machinery import errors
from vnodeslice_server.machinery.bodies import decode_json, decode_yaml
from vnodeslice_server.machinery.errors import FieldError, ResourceOrKind
from vnodeslice_server.machinery.limits import MAX_BODY_BYTES
from vnodeslice_server.machinery.metadata import MAX_MANAGER_BYTES, manager_errors
from vnodeslice_server.machinery.operations import OBJECT_TYPES
from vnodeslice_server.registry.documents import FieldCheck, Validation
from vnodeslice_server.registry.lifecycle import DeleteOptions, Propagation
from vnodeslice_server.registry.strategy import Caller

APPLY = "application/apply-patch+yaml"


class _Preconditions(msgspec.Struct, rename="camel"):
    uid: str | None = None
    resource_version: str | None = None


class _DeleteBody(msgspec.Struct, rename="camel"):
    kind: Literal["DeleteOptions", ""] = ""
    dry_run: list[str] | None = None
    grace_period_seconds: int | None = None
    orphan_dependents: bool | None = None
    preconditions: _Preconditions | None = None
    propagation_policy: str | None = None


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


async def read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise errors.too_large(f"limit is {MAX_BODY_BYTES}")
    except ClientDisconnect:
        raise errors.bad_request("the body was cut short") from None
    return bytes(body)


def decode_object(request: Request, body: bytes, check: FieldCheck) -> Any:
    """Decode a JSON or YAML body, and record its duplicate fields in `check`."""
    sent_as = media_type(request) or JSON
    if sent_as not in OBJECT_TYPES:
        raise errors.unsupported_media_type(OBJECT_TYPES)
    decoded = decode_yaml(body) if sent_as == YAML else decode_json(body)
    check.duplicates = decoded.duplicates
    return decoded.value


def write_options(request: Request) -> tuple[Caller, FieldCheck]:
    """Parse the options of a create, update or patch."""
    call = Call.of(request.scope)
    query, applying = call.query, call.info.verb == "patch" and media_type(request) == APPLY
    manager, mode = query.get("fieldManager", ""), query.get("fieldValidation") or "Warn"
    dry_run = [query["dryRun"]] if "dryRun" in query else []
    problems = manager_errors("fieldManager", manager) + _dry_run_problems(dry_run)
    if mode not in get_args(Validation):
        problems.append(FieldError.unsupported("fieldValidation", mode, ("", "Ignore", "Strict", "Warn")))
    if applying and not manager:
        problems.append(FieldError.required("fieldManager", "is required for apply patch"))
    if call.info.verb == "patch" and not applying and "force" in query:
        problems.append(FieldError.forbidden("force", "may not be specified for non-apply patch"))
    if problems:
        raise errors.invalid(ResourceOrKind("meta.k8s.io", f"{call.info.verb.title()}Options"), "", problems)
    caller = Caller(call.user.name, manager or _default_manager(request), bool(dry_run))
    return caller, FieldCheck(cast(Validation, mode), in_patch=call.info.verb == "patch" and not applying)


async def delete_options(request: Request) -> tuple[Caller, DeleteOptions, bool]:
    """Parse DeleteOptions from the body, or from the query if the body is empty.

    The last item of the result is whether `orphanDependents` is false.
    """
    call, body = Call.of(request.scope), await read_body(request)
    sent = _delete_body(request, body) if body else _delete_query(call.query)
    policy, problems = sent.propagation_policy, _dry_run_problems(sent.dry_run or [])
    if policy is not None and sent.orphan_dependents is not None:
        why = "orphanDependents and deletionPropagation cannot be both set"
        problems.append(FieldError.invalid("propagationPolicy", policy, why))
    if policy not in (None, *get_args(Propagation)):
        problems.append(FieldError.unsupported("propagationPolicy", policy, get_args(Propagation)))
    if problems:
        raise errors.invalid(ResourceOrKind("meta.k8s.io", "DeleteOptions"), "", problems)
    if sent.orphan_dependents is not None:
        policy = "Orphan" if sent.orphan_dependents else "Background"
    required = sent.preconditions or _Preconditions()
    options = DeleteOptions(required.uid, required.resource_version, cast(Propagation | None, policy))
    return Caller(call.user.name, dry_run=bool(sent.dry_run)), options, sent.orphan_dependents is False


def _delete_body(request: Request, body: bytes) -> _DeleteBody:
    try:
        return msgspec.convert(decode_object(request, body, FieldCheck()), _DeleteBody)
    except msgspec.ValidationError as error:
        raise errors.bad_request(f"the body is not DeleteOptions: {errors.escaped(str(error))}") from None


def _delete_query(query: Mapping[str, str]) -> _DeleteBody:
    return _DeleteBody(
        dry_run=[query["dryRun"]] if "dryRun" in query else None,
        grace_period_seconds=integer(query, "gracePeriodSeconds"),
        orphan_dependents=is_true(query["orphanDependents"]) if "orphanDependents" in query else None,
        preconditions=_Preconditions(query.get("uid"), query.get("resourceVersion")),
        propagation_policy=query.get("propagationPolicy"),
    )


def _dry_run_problems(values: list[str]) -> list[FieldError]:
    return [FieldError.unsupported("dryRun", values, ("All",))] if set(values) - {"All"} else []


def _default_manager(request: Request) -> str:
    product = request.headers.get("user-agent", "").partition("/")[0]
    return "".join(filter(str.isprintable, product)).encode()[:MAX_MANAGER_BYTES].decode(errors="ignore")
