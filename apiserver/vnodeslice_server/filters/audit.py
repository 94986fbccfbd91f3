"""The audit log. Each write prints one audit.k8s.io/v1 Event, at the level Metadata, to standard output."""

import json
from datetime import UTC, datetime, timedelta

import msgspec
from starlette.datastructures import Headers
from starlette.types import Scope

from vnodeslice_server.balancer.heartbeat.steps import HEARTBEATS
from vnodeslice_server.endpoints.request_context import Call, RequestInfo

WRITES = frozenset({"create", "update", "patch", "delete", "deletecollection"})
_MAX_TEXT = 1_024
_MAX_ADDRESSES = 8


class _Metadata(msgspec.Struct):
    name: str


class _CreatedObject(msgspec.Struct):
    metadata: _Metadata


def is_audited(info: RequestInfo) -> bool:
    return info.verb in WRITES and info.resource not in ("", HEARTBEATS.plural)


def format_event(scope: Scope, call: Call, audit_id: str, code: int, created: bytes, seconds: float) -> str:
    """Format an event as ASCII, so that no client's text can forge a line. `created` is a 201's body."""
    info, user, headers, now = call.info, call.user, Headers(scope=scope), datetime.now(UTC)
    target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
    forwarded = [part.strip() for part in headers.get("x-forwarded-for", "").split(",") if part.strip()]
    reference = {
        "apiGroup": info.group,
        "apiVersion": info.version,
        "resource": info.resource,
        "subresource": info.subresource,
        "namespace": info.namespace,
        "name": info.name or _name_in(created),
    }
    event = {
        "kind": "Event",
        "apiVersion": "audit.k8s.io/v1",
        "level": "Metadata",
        "auditID": audit_id,
        "stage": "ResponseComplete",
        "requestURI": target[:_MAX_TEXT].decode("latin-1"),
        "verb": info.verb,
        "user": {"username": user.name, "uid": user.uid, "groups": user.groups, "extra": dict(user.extra)},
        "sourceIPs": [*(part[:64] for part in forwarded[:_MAX_ADDRESSES]), scope["client"][0]],
        "userAgent": headers.get("user-agent", "")[:_MAX_TEXT],
        "objectRef": {key: value[:_MAX_TEXT] for key, value in reference.items() if value},
        "responseStatus": {"code": code},
        "requestReceivedTimestamp": _micro_time(now - timedelta(seconds=seconds)),
        "stageTimestamp": _micro_time(now),
    }
    return json.dumps(event, separators=(",", ":"))


def write(text: str) -> None:
    """The `serve` command has put a queue behind standard output, so this neither blocks nor fails."""
    print(text + "\n", end="")


def _name_in(created: bytes) -> str:
    try:
        return msgspec.json.decode(created, type=_CreatedObject).metadata.name
    except msgspec.DecodeError:
        return ""


def _micro_time(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
