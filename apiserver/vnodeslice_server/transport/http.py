"""Runs Hypercorn's HTTP/1.1 protocol, unmodified, on each connection. No other module imports Hypercorn.

We accept and read the connections ourselves, because Hypercorn's own server does not give an app the client's
certificate. H11Protocol is private API, so Hypercorn's version is pinned.

HTTP/2 is refused. Hypercorn's HTTP/2 buffers without bound for a stalled reader, and one HTTP/2 connection
would pin all of kube-apiserver's traffic to one replica.
"""

import asyncio
import contextlib
import logging
import random
from collections.abc import Callable
from typing import Any

from hypercorn.asyncio.task_group import TaskGroup
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol.h11 import H2CProtocolRequiredError, H2ProtocolAssumedError, H11Protocol
from starlette.types import ASGIApp

from vnodeslice_server.endpoints.request_context import Call
from vnodeslice_server.transport.connection_age import ConnectionAge
from vnodeslice_server.transport.connection_limits import ConnectionLimits
from vnodeslice_server.transport.exchange import Exchange
from vnodeslice_server.transport.proxy_pools import ProxyPools
from vnodeslice_server.transport.request_admission import RequestAdmission, is_heartbeat
from vnodeslice_server.transport.tls_socket import TlsSocket

log = logging.getLogger(__name__)

IDLE_SECONDS = 120.0
"""kube-apiserver closes an idle connection sooner. If we did, a POST that raced it would fail with a 503."""
MAX_HEADER_BYTES = 128 << 10
_READ_BYTES = 64 << 10
_CANCEL_AFTER_SECONDS = 0.5
_RNG = random.Random()


class HttpServer:
    """The app and the settings that all connections share."""

    def __init__(self, app: ASGIApp, ready: Callable[[], bool], limits: ConnectionLimits[TlsSocket]) -> None:
        self.app, self.ready, self.limits = app, ready, limits
        self.stopped = False
        self.admission = RequestAdmission(lambda: len(limits.open))
        self.proxy_pools = ProxyPools()
        self.context = WorkerContext(max_requests=None)
        self.config = Config()
        self.config.h11_max_incomplete_size = MAX_HEADER_BYTES
        self.config.include_server_header = False
        self.config.errorlog = log


class HttpConnection:
    """Passes bytes between one socket and Hypercorn, and passes Hypercorn's requests to the app."""

    def __init__(self, server: HttpServer, socket: TlsSocket, state: Any, pool: str) -> None:
        """`pool` is the address of the kube-apiserver that opened the connection, or "" for other clients."""
        self._server, self._socket = server, socket
        self._pool, self._in_pool = pool, False
        self._loop = asyncio.get_running_loop()
        self._app_tasks = TaskGroup(self._loop)
        app: Any = self._call_app
        ends = socket.socket.getpeername()[:2], socket.socket.getsockname()[:2]
        self._protocol = H11Protocol(
            app, server.config, server.context, self._app_tasks, state, True, *ends, self._handle_event
        )
        self._age = ConnectionAge(self._loop.time(), _RNG)
        self._header_bytes = 0
        """How much has arrived of a request whose headers are not yet complete."""
        self._idle_since: float | None = self._loop.time()
        self._reading_task: asyncio.Task[None] | None = None
        self._discard_task: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Serve requests until the connection has closed and the app has returned."""
        self._reading_task = asyncio.current_task()
        self._socket.closed.add_done_callback(self._on_closed)
        self._check_idle()
        self._set_in_pool(True)
        try:
            async with self._app_tasks:
                with contextlib.suppress(H2CProtocolRequiredError, H2ProtocolAssumedError):
                    while data := await self._read():
                        await self._protocol.handle(RawData(data))
                self._reading_task = None
                if self._idle_since is not None:
                    self._server.proxy_pools.closed_by_client(self._pool, self._idle_since, self._loop.time())
                await self._protocol.handle(Closed())
            await self._close()
        finally:
            self._reading_task = None
            self._set_in_pool(False)
            self._idle_timer.cancel()
            if self._discard_task:
                self._discard_task.cancel()
            # Break the reference cycles, which only a full garbage collection would free.
            vars(self._protocol).clear()

    def close_if_idle(self) -> None:
        """Keep the connection if any part of a request has arrived, so that the request gets a response."""
        if self._idle_since is not None and not self._header_bytes:
            self._socket.close()

    def _check_idle(self) -> None:
        """One timer that is set again when it fires costs less than a timer for each request."""
        idle_for = 0 if self._idle_since is None else self._loop.time() - self._idle_since
        if idle_for >= IDLE_SECONDS or self._server.stopped:
            self.close_if_idle()
        self._idle_timer = self._loop.call_later(IDLE_SECONDS - idle_for % IDLE_SECONDS, self._check_idle)

    async def _read(self) -> bytes:
        # h11 refuses long headers only while they are incomplete, so never read far past the limit.
        data = await self._socket.read(max(1, min(_READ_BYTES, MAX_HEADER_BYTES + 1 - self._header_bytes)))
        if data and self._idle_since is not None:
            if not self._header_bytes:
                self._set_in_pool(is_heartbeat(data))
            self._header_bytes += len(data)
            await self._server.admission.admit(data)
            self._server.limits.start_timeout(self._socket, "slow-headers")
        return b"" if self._socket.closing else data  # Skip a request whose client left while it was queued.

    async def _handle_event(self, event: Event) -> None:
        if isinstance(event, RawData):
            try:
                self._socket.write(event.data)
                await self._socket.drain()
            except ConnectionError:
                await self._protocol.handle(Closed())
        elif isinstance(event, Updated):
            self._idle_since, self._header_bytes = self._loop.time() if event.idle else None, 0
            self._server.limits.cancel_timeout(self._socket, "slow-headers")
            self._set_in_pool((event.idle or self._in_pool) and not self._socket.closing)
            if self._server.stopped:
                self.close_if_idle()
        else:
            await self._close()

    async def _close(self) -> None:
        self._socket.close()
        await self._socket.wait_closed()

    def _on_closed(self, _: object) -> None:
        if self._reading_task:
            self._loop.call_later(_CANCEL_AFTER_SECONDS, self._cancel_if_paused)

    def _cancel_if_paused(self) -> None:
        """Hypercorn stops reading while a pipelined request waits, so it would never see the disconnect."""
        if self._reading_task:
            self._reading_task.cancel()

    def _set_in_pool(self, in_pool: bool) -> None:
        if self._pool and in_pool != self._in_pool:
            self._in_pool, pools = in_pool, self._server.proxy_pools
            (pools.add if in_pool else pools.remove)(self._pool)

    def _stays_open(self, call: Call) -> bool:
        return self._server.ready() and not self._age.is_last(self._loop.time() + call.streams_seconds)

    async def _call_app(self, scope: Any, receive: Any, send: Any, *_: object) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        server = self._server
        exchange = Exchange(scope, receive, send, self._socket, server.limits, self._stays_open)
        try:
            await server.app(scope, exchange.receive, exchange.send)
        finally:
            self._discard_task = exchange.discard_body() or self._discard_task
