"""The TLS listener, and the one module that touches Hypercorn's private API.

Hypercorn does not tell an app the peer's certificate, so we accept connections ourselves and hand each to
its TCPServer. It speaks HTTP/1.1 only: its HTTP/2 buffers without bound for a stalled reader, and would
pin all of kube-apiserver's traffic to one replica.
"""

import asyncio
import contextlib
import logging
import ssl
from typing import Any

from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config
from hypercorn.protocol.h11 import H2CProtocolRequiredError, H2ProtocolAssumedError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vnodeslice_server.filters.trust import PEER_STATE_KEY
from vnodeslice_server.serving.tls import peer_of

log = logging.getLogger(__name__)

IDLE_SECONDS = 120.0
"""Longer than kube-apiserver keeps an idle connection: a close that races a POST would become a 503."""
MAX_HEADER_BYTES = 128 << 10
_HANDSHAKE_SECONDS = 10.0
_CLOSE_SECONDS = 5.0
_UNREAD_BODY_SECONDS = 2.0
_BACKLOG = 4_096


class _Connection(TCPServer):
    async def _read_data(self) -> None:
        # Drop the wrapper, which would let a client upgrade to HTTP/2.
        self.protocol = self.protocol.protocol  # type: ignore[assignment]
        with contextlib.suppress(H2CProtocolRequiredError, H2ProtocolAssumedError):
            await super()._read_data()
        await self.idle_task.stop()  # or a connection that the peer has closed lingers until it fires


class _Exchange:
    """One request and its response.

    Hypercorn drops a connection whose request was not read to its end, which can lose the response, and
    it hangs if that request has filled its queue. So whatever the app left unread is read here.
    """

    def __init__(self, receive: Receive, send: Send, listener: "Listener") -> None:
        self._receive, self._send, self._listener = receive, send, listener
        self._read_whole = False
        self._discarding: asyncio.Task[None] | None = None

    async def receive(self) -> Message:
        message = await self._receive()
        self._read_whole |= not message.get("more_body")
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            if not self._read_whole:
                self._discarding = asyncio.create_task(self._discard())
                await asyncio.wait([self._discarding], timeout=_UNREAD_BODY_SECONDS)
            if self._listener.closing or not self._read_whole:
                message["headers"] = [*message["headers"], (b"connection", b"close")]
        await self._send(message)

    def close(self) -> None:
        if self._discarding:
            self._discarding.cancel()

    async def _discard(self) -> None:
        while not self._read_whole:
            await self.receive()


class Listener:
    def __init__(self, app: ASGIApp) -> None:
        self.closing = False
        """Once set, each response ends its connection, so that clients move to another replica."""
        self._app = app
        self._wrapped = ASGIWrapper(self._serve)  # type: ignore[arg-type]
        self._context = WorkerContext(max_requests=None)
        self._connections: dict[asyncio.Task[Any], asyncio.StreamWriter] = {}
        self._server: asyncio.Server | None = None
        self._config = Config()
        self._config.keep_alive_timeout = IDLE_SECONDS
        self._config.h11_max_incomplete_size = MAX_HEADER_BYTES
        self._config.include_server_header = False
        self._config.errorlog = log

    async def open(self, host: str, port: int, tls: ssl.SSLContext) -> None:
        self._server = await asyncio.start_server(
            self._accept,
            host,
            port,
            ssl=tls,
            backlog=_BACKLOG,
            ssl_handshake_timeout=_HANDSHAKE_SECONDS,
            ssl_shutdown_timeout=_CLOSE_SECONDS,
        )

    async def close(self, grace_seconds: float) -> None:
        """Stop listening, close idle connections, and let the requests under way finish."""
        self.closing = True
        if self._server:
            self._server.close()
        await self._context.terminated.set()
        if self._connections:
            await asyncio.wait(list(self._connections), timeout=grace_seconds)
        for task, writer in self._connections.items():
            writer.transport.abort()
            task.cancel()

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.current_task()
        connection = writer.get_extra_info("ssl_object")
        if task is None or connection is None:
            writer.transport.abort()
            return
        self._connections[task] = writer
        try:
            state: Any = {PEER_STATE_KEY: peer_of(connection)}
            loop = asyncio.get_running_loop()
            await _Connection(self._wrapped, loop, self._config, self._context, state, reader, writer)
        except Exception as error:
            log.debug("a connection failed: %r", error)
        finally:
            del self._connections[task]
            writer.transport.abort()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        exchange = _Exchange(receive, send, self)
        try:
            await self._app(scope, exchange.receive, exchange.send)
        finally:
            exchange.close()
