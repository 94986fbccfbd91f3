"""Runs Hypercorn's TCPServer on each connection. No other module imports Hypercorn.

Hypercorn runs unmodified. We accept the connections ourselves, because Hypercorn does not give an app the
client's certificate. TCPServer is private API, so Hypercorn's version is pinned.

HTTP/2 is refused. Hypercorn's HTTP/2 buffers without bound for a stalled reader, and one HTTP/2 connection
would pin all of kube-apiserver's traffic to one replica.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config
from hypercorn.protocol.h11 import H11Protocol
from starlette.types import ASGIApp

from vnodeslice_server.transport.connection_limits import ConnectionLimits
from vnodeslice_server.transport.exchange import Exchange
from vnodeslice_server.transport.request_admission import RequestAdmission
from vnodeslice_server.transport.tls_socket import TlsSocket

log = logging.getLogger(__name__)

IDLE_SECONDS = 120.0
"""kube-apiserver closes an idle connection sooner. If we did, a POST that raced it would fail with a 503."""
MAX_HEADER_BYTES = 128 << 10
_CANCEL_AFTER_SECONDS = 0.5


class HttpServer:
    """The app and the settings that all connections share."""

    def __init__(self, app: ASGIApp, ready: Callable[[], bool], limits: ConnectionLimits[TlsSocket]) -> None:
        self.app, self.ready, self.limits = app, ready, limits
        self.stopped = False
        self.admission = RequestAdmission(lambda: len(limits.open))
        self.config = Config()
        # Hypercorn's idle timeout costs an extra task for each request, so HttpConnection has a plain timer.
        self.config.keep_alive_timeout = None  # type: ignore[assignment]
        self.config.h11_max_incomplete_size = MAX_HEADER_BYTES
        self.config.include_server_header = False
        self.config.errorlog = log


class HttpConnection:
    """One connection. TCPServer uses this object as its StreamReader and as its StreamWriter."""

    def __init__(self, server: HttpServer, socket: TlsSocket, ssl_object: object, state: Any) -> None:
        self._server, self._socket, self._ssl_object = server, socket, ssl_object
        self._loop = asyncio.get_running_loop()
        # Each connection has its own context, because Hypercorn's idle task ends only when it is terminated.
        self._context = WorkerContext(max_requests=None)
        stream: Any = self
        app: Any = self._call_app
        self._hypercorn = TCPServer(app, self._loop, server.config, self._context, state, stream, stream)
        self._header_bytes = 0
        """How much has arrived of a request whose headers are not yet complete."""
        self._idle_timer = self._loop.call_later(IDLE_SECONDS, self.close_if_idle)
        self._discard_task: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Serve requests until the connection has closed and the app has returned."""
        self._task = asyncio.current_task()
        self._socket.closed.add_done_callback(self._on_closed)
        try:
            if self._server.stopped:
                self.close()
            await self._hypercorn.run()
        finally:
            self._task = None
            self._idle_timer.cancel()
            if self._discard_task:
                self._discard_task.cancel()
            # Break the reference cycles, which only a full garbage collection would free.
            vars(self._hypercorn).clear()

    def close_if_idle(self) -> None:
        """Keep the connection if any part of a request has arrived, so that the request gets a response."""
        if not self._socket.closing and not self._header_bytes and self._is_between_requests():
            self.close()

    def _is_between_requests(self) -> bool:
        protocol = self._hypercorn.protocol.protocol
        return isinstance(protocol, H11Protocol) and protocol.stream is None

    def _on_closed(self, _: object) -> None:
        self._loop.call_later(_CANCEL_AFTER_SECONDS, self._cancel_if_paused)

    def _cancel_if_paused(self) -> None:
        """Hypercorn stops reading while a pipelined request waits, so it would never see the disconnect."""
        if self._task and not self._context.terminated.is_set():
            self._task.cancel()
            self._on_closed(None)  # Hypercorn swallows a cancellation in some places, so check again.

    async def _call_app(self, scope: Any, receive: Any, send: Any, *_: object) -> None:
        self._header_bytes = 0
        self._server.limits.cancel_timeout(self._socket, "slow-headers")
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        server = self._server
        exchange = Exchange(scope, receive, send, self._socket, server.limits, server.ready)
        try:
            await server.app(scope, exchange.receive, exchange.send)
        finally:
            self._discard_task = exchange.discard_body() or self._discard_task
            self._idle_timer.cancel()
            idle_seconds = 0 if server.stopped else IDLE_SECONDS
            self._idle_timer = self._loop.call_later(idle_seconds, self.close_if_idle)

    # TCPServer calls the methods below.

    async def read(self, max_bytes: int) -> bytes:
        # h11 refuses long headers only while they are incomplete, so never read far past the limit.
        data = await self._socket.read(max(1, min(max_bytes, MAX_HEADER_BYTES + 1 - self._header_bytes)))
        if data and self._is_between_requests():
            self._header_bytes += len(data)
            await self._server.admission.admit(data)
            self._server.limits.start_timeout(self._socket, "slow-headers")
        if self._socket.closing:  # This also skips a request whose client left while it was queued.
            await self._context.terminated.set()
            raise ConnectionResetError
        return data

    def at_eof(self) -> bool:
        """`read` reports the end of the connection by raising."""
        return False

    def write(self, data: bytes) -> None:
        if not isinstance(self._hypercorn.protocol.protocol, H11Protocol):
            raise ValueError("the client switched to HTTP/2, which this server does not serve")
        self._socket.write(data)

    async def drain(self) -> None:
        await self._socket.drain()

    def close(self) -> None:
        self._socket.close()

    write_eof = close

    async def wait_closed(self) -> None:
        await self._socket.wait_closed()

    def get_extra_info(self, name: str) -> object:
        return self._ssl_object if name == "ssl_object" else self._socket.socket
