"""One line on standard output for each write: an audit.k8s.io/v1 Event at the level Metadata."""

import contextlib
import json
from datetime import UTC, datetime, timedelta

import msgspec
from starlette.datastructures import Headers
from starlette.types import Scope

from vnodeslice_server.balancer.heartbeat.steps import HEARTBEATS
from vnodeslice_server.endpoints.call import Call, RequestInfo

WRITES = frozenset({"create", "update", "patch", "delete", "deletecollection"})
_MAX_TEXT = 1_024
_MAX_ADDRESSES = 8


class _Name(msgspec.Struct):
    name: str


class _Named(msgspec.Struct):
    metadata: _Name


def is_audited(info: RequestInfo) -> bool:
    return info.verb in WRITES and info.resource not in ("", HEARTBEATS.plural)


def line(scope: Scope, call: Call, audit_id: str, code: int, created: bytes, seconds: float) -> str:
    """Pure ASCII, so that no caller's text can forge a line. `created` is the body of a 201."""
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
    with contextlib.suppress(OSError):  # the request has been served, whether or not anyone reads this
        print(text + "\n", end="", flush=True)


def _name_in(created: bytes) -> str:
    try:
        return msgspec.json.decode(created, type=_Named).metadata.name
    except msgspec.DecodeError:
        return ""


def _micro_time(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
