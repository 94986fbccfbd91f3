"""The TLS listener, and the one module that touches Hypercorn's private API.

Hypercorn does not tell an app the peer's certificate, so we accept connections ourselves and hand each to
its TCPServer. It speaks HTTP/1.1 only: its HTTP/2 buffers without bound for a stalled reader, and would
pin all of kube-apiserver's traffic to one replica.
"""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Callable
from typing import Any

from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.tcp_server import MAX_RECV, TCPServer
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol.h11 import H2CProtocolRequiredError, H2ProtocolAssumedError
from prometheus_client import CollectorRegistry, Counter, Gauge
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vnodeslice_server.endpoints.call import ANONYMOUS, HUNG_UP_STATE_KEY, Call
from vnodeslice_server.filters.trust import PEER_STATE_KEY
from vnodeslice_server.serving.connections import CROWDED, PATIENCE_TICKS, TICK_SECONDS, Connections
from vnodeslice_server.serving.tls import peer_of

log = logging.getLogger(__name__)

IDLE_SECONDS = 120.0
"""Longer than kube-apiserver keeps an idle connection: a close that races a POST would become a 503."""
MAX_HEADER_BYTES = 128 << 10
_CLOSE_SECONDS = 5.0
_UNREAD_BODY_SECONDS = 2.0
_BACKLOG = 4_096
_ACCEPTS_PER_TURN = 8
"""Handshakes are dear, and a crowd of them must leave the event loop to heartbeats in between."""
_LINK_STATE_KEY = "vnodeslice.link"


class _Link:
    """One connection, from before its handshake."""

    def __init__(self, accepted: socket.socket, limits: "Connections[_Link]") -> None:
        self.socket, self.limits = accepted, limits
        self.transport: asyncio.Transport | None = None
        self.hung_up: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def abort(self) -> None:
        """Whatever waits on it then fails, and cleans up as after any hang-up."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        if self.transport:
            self.transport.abort()


class _Http(TCPServer):
    link: _Link
    _idle = True
    _head_bytes = 0
    """Of a request whose headers are not yet whole."""

    async def protocol_send(self, event: Event) -> None:
        link = self.link
        if isinstance(event, Updated):
            self._idle, self._head_bytes = event.idle, 0
            link.limits.met(link, "slow-headers")
        if isinstance(event, RawData):
            link.limits.expect(link, "slow-reader")
            await super().protocol_send(event)
            link.limits.met(link, "slow-reader")
        else:
            await super().protocol_send(event)

    async def _read_data(self) -> None:
        # Drop the wrapper, which would let a client upgrade to HTTP/2.
        self.protocol = self.protocol.protocol  # type: ignore[assignment]
        with contextlib.suppress(H2CProtocolRequiredError, H2ProtocolAssumedError, OSError):
            # h11 refuses long headers only while they are incomplete, so never read far past the limit.
            while data := await self.reader.read(min(MAX_RECV, MAX_HEADER_BYTES + 1 - self._head_bytes)):
                if self._idle:
                    self._head_bytes += len(data)
                    self.link.limits.expect(self.link, "slow-headers")
                await self.protocol.handle(RawData(data))
        self.link.hung_up.set_result(None)
        await self.protocol.handle(Closed())
        await self.idle_task.stop()  # or a connection that the peer has closed lingers until it fires

    async def _initiate_server_close(self) -> None:
        if not self._head_bytes:  # a request that is on its way gets an answer
            await super()._initiate_server_close()


class _Exchange:
    """One request and its response.

    Hypercorn drops a connection whose request was not read to its end, which can lose the response, and
    it hangs if that request has filled its queue. So whatever the app left unread is read here.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send, listener: "Listener") -> None:
        self._scope, self._receive, self._send, self._listener = scope, receive, send, listener
        self._link: _Link = scope["state"][_LINK_STATE_KEY]
        self._read_whole = False
        self._discarding: asyncio.Task[None] | None = None

    async def receive(self) -> Message:
        link = self._link
        if not self._read_whole:
            link.limits.expect(link, "slow-body")
        message = await self._receive()
        if not message.get("more_body"):
            self._read_whole = True
            link.limits.met(link, "slow-body")
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            if Call.of(self._scope).user is not ANONYMOUS:
                self._link.limits.authenticated(self._link)
            if not self._read_whole:
                self._discarding = asyncio.create_task(self._discard())
                await asyncio.wait([self._discarding], timeout=_UNREAD_BODY_SECONDS)
            if message["status"] == 503 or not self._listener.ready() or not self._read_whole:
                message["headers"] = [*message["headers"], (b"connection", b"close")]
        await self._send(message)

    def close(self) -> None:
        if self._discarding:
            self._discarding.cancel()

    async def _discard(self) -> None:
        while not self._read_whole:
            await self.receive()


class Listener:
    def __init__(
        self, app: ASGIApp, ready: Callable[[], bool], max_connections: int, registry: CollectorRegistry
    ) -> None:
        self.ready = ready
        """While it is false each response ends its connection, as any 503 does. A Service steers only new
        connections, so kube-apiserver would otherwise keep asking this replica on the ones that it has."""
        self.stopped = False
        self._app = app
        self._wrapped = ASGIWrapper(self._serve)  # type: ignore[arg-type]
        self._context = WorkerContext(max_requests=None)
        self._limits: Connections[_Link] = Connections(max_connections, self._drop)
        self._tasks: set[asyncio.Task[None]] = set()
        self._socket: socket.socket | None = None
        self._config = Config()
        self._config.keep_alive_timeout = IDLE_SECONDS
        self._config.h11_max_incomplete_size = MAX_HEADER_BYTES
        self._config.include_server_header = False
        self._config.errorlog = log
        Gauge("vnodeslice_connections", "Open connections.", registry=registry).set_function(
            lambda: len(self._limits.open)
        )
        dropped = Counter(
            "vnodeslice_connections_dropped", "Connections that a limit ended.", ["reason"], registry=registry
        )
        self._dropped = {reason: dropped.labels(reason) for reason in (*PATIENCE_TICKS, CROWDED)}

    def open(self, host: str, port: int, tls: ssl.SSLContext) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit these
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._tls = tls
        self._listen()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._limits.tick()

    async def stop(self) -> None:
        """Stop listening, and close each connection as soon as it is idle."""
        self.stopped = True
        if self._socket:
            asyncio.get_running_loop().remove_reader(self._socket)
            self._socket.close()
            self._socket = None
        await self._context.terminated.set()

    async def drain(self, grace_seconds: float) -> None:
        """Let the requests under way finish."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=grace_seconds)
        for link in self._limits.open:
            link.abort()
        for task in self._tasks:
            task.cancel()

    def _listen(self) -> None:
        if self._socket:
            asyncio.get_running_loop().add_reader(self._socket, self._accept, self._socket)

    def _accept(self, listening: socket.socket) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                link = _Link(listening.accept()[0], self._limits)
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                log.warning("cannot accept connections for now: %s", error)
                asyncio.get_running_loop().remove_reader(listening)
                asyncio.get_running_loop().call_later(TICK_SECONDS, self._listen)
                return
            self._limits.add(link)
            task = asyncio.create_task(self._attend(link))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def _drop(self, link: _Link, reason: str) -> None:
        self._dropped[reason].inc()
        link.abort()

    async def _attend(self, link: _Link) -> None:
        loop, limits, reader = asyncio.get_running_loop(), self._limits, asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        try:
            limits.expect(link, "slow-handshake")
            # From here on the event loop closes the socket, also if the handshake fails.
            transport, _ = await loop.connect_accepted_socket(
                lambda: protocol, link.socket, ssl=self._tls, ssl_shutdown_timeout=_CLOSE_SECONDS
            )
            link.transport = transport
            limits.met(link, "slow-handshake")
            if peer := peer_of(transport.get_extra_info("ssl_object")):
                limits.authenticated(link)  # kube-apiserver may keep one unused, for as long as an idle one
            else:
                limits.expect(link, "slow-headers")
            state: Any = {PEER_STATE_KEY: peer, HUNG_UP_STATE_KEY: link.hung_up, _LINK_STATE_KEY: link}
            writer = asyncio.StreamWriter(transport, protocol, reader, loop)
            http = _Http(self._wrapped, loop, self._config, self._context, state, reader, writer)
            http.link = link
            await http
        except Exception as error:
            log.debug("a connection failed: %r", error)
        finally:
            limits.remove(link)
            if link.transport:
                link.transport.abort()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        exchange = _Exchange(scope, receive, send, self)
        try:
            await self._app(scope, exchange.receive, exchange.send)
        finally:
            exchange.close()
