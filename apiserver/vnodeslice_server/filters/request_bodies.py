"""Reads heartbeats and large bodies before they take seats, and makes a tenant's large writes take turns.

Seats cannot do either job. A slow body would hold its seat, and the few large writes that fit in a priority
level would together block the event loop for seconds.
"""

import asyncio
import time
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vnodeslice_server.balancer.heartbeat.steps import HEARTBEATS
from vnodeslice_server.endpoints.request_context import Call, RequestInfo, User
from vnodeslice_server.filters.audit import WRITES
from vnodeslice_server.machinery import errors
from vnodeslice_server.machinery.limits import MAX_BODY_BYTES
from vnodeslice_server.storage.cache import CacheView

LARGE_WRITE_BYTES = 16 << 10
LARGE_HEARTBEAT_BYTES = 64 << 10
MAX_TENANT_BYTES = 8 << 20
MAX_SERVER_BYTES = 32 << 20
"""These limit the large bodies that are arriving, waiting or running."""
_WAITING_BYTES = 64 << 10
"""Each large write also counts this much for its connection, which bounds how many can wait."""
_YAML_COST = 10
_PAUSE_PER_CPU_SECOND, _MAX_PAUSE_SECONDS = 4, 2.0
"""The pause after a large write limits a tenant's to a fifth of the event loop's time."""


@dataclass
class _Tenant:
    held_bytes: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class RequestBodies:
    def __init__(self, app: ASGIApp, cache: CacheView) -> None:
        self._app = app
        self._collections = {collection.kind.plural: collection for collection in cache}
        self._tenants: dict[str, _Tenant] = {}
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = Call.of(scope)
        if call.info.verb not in WRITES or "system:masters" in call.user.groups:
            await self._app(scope, receive, send)
            return
        headers, heartbeat = Headers(scope=scope), call.info.resource == HEARTBEATS.plural
        cost = _YAML_COST if "yaml" in headers.get("content-type", "").lower() else 1
        large, stored = (
            LARGE_HEARTBEAT_BYTES if heartbeat else LARGE_WRITE_BYTES,
            self._stored_bytes(call.info),
        )
        if not heartbeat and "transfer-encoding" not in headers:
            call.write_bytes = stored + cost * int(headers.get("content-length", 0))
            if call.write_bytes <= large:
                await self._app(scope, receive, send)
                return
        name, body, held, more = _tenant_of(call.user), bytearray(), 0, True
        try:
            while more:
                more = await _read_into(body, receive)
                call.write_bytes = stored + cost * len(body)
                if call.write_bytes > large:
                    held += self._hold(name, _WAITING_BYTES + len(body) - held)
            if held:
                await self._in_turn(name, scope, _replay(body, receive), send)
            else:
                await self._app(scope, _replay(body, receive), send)
        finally:
            if held:
                self._add(name, -held)

    async def _in_turn(self, name: str, scope: Scope, receive: Receive, send: Send) -> None:
        turn = self._tenants[name].turn
        await turn.acquire()
        began = time.thread_time()
        try:
            await self._app(scope, receive, send)
        finally:
            pause = min(_MAX_PAUSE_SECONDS, _PAUSE_PER_CPU_SECOND * (time.thread_time() - began))
            self._add(name, 1)  # This keeps the tenant, and so its pause, even if it has no other request.
            asyncio.get_running_loop().call_later(pause, self._end_turn, name)

    def _end_turn(self, name: str) -> None:
        self._tenants[name].turn.release()
        self._add(name, -1)

    def _hold(self, name: str, size: int) -> int:
        own = self._tenants[name].held_bytes if name in self._tenants else 0
        for whose, used, limit in (
            (f"of {errors.quoted(name)}", own, MAX_TENANT_BYTES),
            ("on this replica", self._held_bytes, MAX_SERVER_BYTES),
        ):
            if used + size > limit:
                why = f"the large writes {whose} that are in progress take {used} of at most {limit} bytes"
                raise errors.too_many_requests(why, 1)
        self._add(name, size)
        return size

    def _add(self, name: str, size: int) -> None:
        tenant = self._tenants.setdefault(name, _Tenant())
        tenant.held_bytes += size
        self._held_bytes += size
        if not tenant.held_bytes:
            del self._tenants[name]

    def _stored_bytes(self, info: RequestInfo) -> int:
        """Even a small patch is applied to the whole object."""
        collection = self._collections.get(info.resource)
        entry = collection.get(info.namespace, info.name) if collection and info.name else None
        return len(entry.encoded) if entry else 0


def _tenant_of(user: User) -> str:
    """Whoever can edit a namespace can make any number of service accounts in it, so those count as one."""
    return user.name.rpartition(":")[0] if user.name.startswith("system:serviceaccount:") else user.name


async def _read_into(body: bytearray, receive: Receive) -> bool:
    """Read one part of the body, and return whether there is more."""
    message = await receive()
    if message["type"] == "http.disconnect":
        raise errors.bad_request("the body was cut short")
    body += message.get("body", b"")
    if len(body) > MAX_BODY_BYTES:
        raise errors.too_large(f"limit is {MAX_BODY_BYTES}")
    return bool(message.get("more_body"))


def _replay(body: bytearray, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replayed() -> Message:
        return unread.pop() if unread else await receive()

    return replayed
