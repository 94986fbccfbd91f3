"""Applies the connection's rules to one request and its response, between Hypercorn and the app."""

import asyncio
from collections.abc import Callable

from starlette.types import Message, Receive, Scope, Send

from vnodeslice_server.endpoints.request_context import ANONYMOUS, Call
from vnodeslice_server.transport.connection_limits import ConnectionLimits
from vnodeslice_server.transport.tls_socket import TlsSocket

_DISCARD_SECONDS = 2.0
_BODY_HEADERS = (b"content-length", b"transfer-encoding")


class Exchange:
    """Wraps the `receive` and `send` of one request.

    A 503 closes its connection, and so does a response for which `stays_open` is false. A Service balances
    only new connections, so kube-apiserver would otherwise keep sending requests to this replica.
    """

    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        socket: TlsSocket,
        limits: ConnectionLimits[TlsSocket],
        stays_open: Callable[[Call], bool],
    ) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._socket, self._limits, self._stays_open = socket, limits, stays_open
        self._body_read = not any(name in _BODY_HEADERS for name, _ in scope["headers"])
        self._discard_task: asyncio.Task[None] | None = None

    async def receive(self) -> Message:
        if not self._body_read:
            self._limits.start_timeout(self._socket, "slow-body")
        message = await self._receive()
        if not message.get("more_body"):
            self._body_read = True
            self._limits.cancel_timeout(self._socket, "slow-body")
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            if (call := Call.of(self._scope)).user is not ANONYMOUS:
                self._limits.authenticated(self._socket)
            if task := self.discard_body():
                await asyncio.wait([task], timeout=_DISCARD_SECONDS)
            if message["status"] == 503 or not self._stays_open(call) or not self._body_read:
                message["headers"] = [*message["headers"], (b"connection", b"close")]
        await self._send(message)

    def discard_body(self) -> asyncio.Task[None] | None:
        """Return a task that reads the rest of the request's body, or None if it has all been read.

        Hypercorn closes a connection whose request was not read to its end, which can lose the response. It
        also cannot finish a request while its queue of unread messages is full.
        """
        if self._body_read:
            return None
        self._discard_task = self._discard_task or asyncio.create_task(self._discard())
        return self._discard_task

    async def _discard(self) -> None:
        while not self._body_read:
            await self.receive()
