"""The outermost filter. It records each request's metrics, sets its Audit-Id, and audits writes."""

import os
import re
import time
from collections.abc import Collection
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vnodeslice_server.endpoints.request_context import Call, RequestInfo
from vnodeslice_server.filters import audit

LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_VERBS = frozenset({"get", "list", "watch", *audit.WRITES})
_AUDIT_ID = re.compile(rb"[0-9A-Za-z._-]{1,64}")
_CLIENT_CLOSED_REQUEST = 499
"""The status code that is recorded if the client disconnected before any response."""


class Instrumentation:
    def __init__(self, app: ASGIApp, resources: Collection[str], registry: CollectorRegistry) -> None:
        self._app = app
        self._resources = frozenset(resources)
        requests = Counter(
            "vnodeslice_requests", "Finished requests.", ["verb", "resource", "code"], registry=registry
        )
        durations = Histogram(
            "vnodeslice_request_duration_seconds",
            "The duration of requests, excluding watches.",
            ["verb", "resource"],
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        self._requests, self._durations = cache(requests.labels), cache(durations.labels)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, audit_id, code, created = time.monotonic(), _audit_id(scope), _CLIENT_CLOSED_REQUEST, b""
        call = Call(RequestInfo(scope["method"].lower(), scope["path"]), {})
        call.response_headers.append((b"audit-id", audit_id))
        call.attach(scope)

        async def wrapped_send(message: Message) -> None:
            nonlocal code, created
            if message["type"] == "http.response.start":
                code = message["status"]
                message["headers"] = [*message["headers"], *call.response_headers]
            elif code == 201:
                created = message["body"]
            await send(message)

        try:
            await self._app(scope, receive, wrapped_send)
        finally:
            info, seconds = call.info, time.monotonic() - began
            # Clients choose the verb and the resource, so only known ones become label values.
            verb = info.verb if info.verb in _VERBS else "other"
            resource = info.resource if not info.resource or info.resource in self._resources else "other"
            self._requests(verb, resource, code).inc()
            if verb != "watch":
                self._durations(verb, resource).observe(seconds)
            if audit.is_audited(info):
                audit.write(audit.format_event(scope, call, audit_id.decode(), code, created, seconds))


def _audit_id(scope: Scope) -> bytes:
    """Reuse the Audit-Id that kube-apiserver forwards, so that its audit log and ours can be joined."""
    for name, value in scope["headers"]:
        if name == b"audit-id" and _AUDIT_ID.fullmatch(value):
            return bytes(value)
    digits = os.urandom(16).hex()  # This makes a version 4 UUID five times as fast as uuid.uuid4.
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:]}".encode()
