"""The TLS listener: it accepts connections, finds out their peers, and holds them to the limits."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vnodeslice_server.endpoints.call import ANONYMOUS, HUNG_UP_STATE_KEY, Call
from vnodeslice_server.filters.client_certificates import PEER_STATE_KEY
from vnodeslice_server.transport.connection_limits import CROWDED, PATIENCE_TICKS, TICK_SECONDS, Connections
from vnodeslice_server.transport.http import Http, Site
from vnodeslice_server.transport.rate_limiter import LoopRateLimiter
from vnodeslice_server.transport.tls import peer_of
from vnodeslice_server.transport.tls_socket import Channel

log = logging.getLogger(__name__)

_UNREAD_BODY_SECONDS = 2.0
_BACKLOG = 4_096
_ACCEPTS_PER_TURN = _CLOSES_PER_TURN = 64
_HELLOS_PER_TURN, _HANDSHAKE_STEPS_PER_TURN = 12, 24
"""Handshakes are dear, and a crowd of them must leave the event loop to heartbeats in between. Those that
have begun do not queue behind new ones, or all would be late for their deadlines."""
_BODY_HEADERS = (b"content-length", b"transfer-encoding")
_LINK_STATE_KEY = "vnodeslice.link"


class _Link:
    """One connection, from before its handshake."""

    def __init__(self, channel: Channel, limits: "Connections[_Link]") -> None:
        self.channel, self.limits = channel, limits
        self.http: Http | None = None
        self.queued: asyncio.Task[None] | None = None


class _Exchange:
    """One request and its response.

    Hypercorn drops a connection whose request was not read to its end, which can lose the response. So
    whatever the app left unread is read here.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send, listener: "Listener") -> None:
        self._scope, self._receive, self._send, self._listener = scope, receive, send, listener
        self._link: _Link = scope["state"][_LINK_STATE_KEY]
        self._read_whole = not any(name in _BODY_HEADERS for name, _ in scope["headers"])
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
        self._site = Site(self._serve, lambda: self.connections)
        self._limits: Connections[_Link] = Connections(max_connections, self._drop)
        self._hellos, self._handshakes = (
            LoopRateLimiter(_HELLOS_PER_TURN),
            LoopRateLimiter(_HANDSHAKE_STEPS_PER_TURN),
        )
        self._tasks: set[asyncio.Task[None]] = set()
        self._socket: socket.socket | None = None
        Gauge("vnodeslice_connections", "Open connections.", registry=registry).set_function(
            lambda: self.connections
        )
        dropped = Counter(
            "vnodeslice_connections_dropped", "Connections that a limit ended.", ["reason"], registry=registry
        )
        self._dropped = {reason: dropped.labels(reason) for reason in (*PATIENCE_TICKS, CROWDED)}

    @property
    def connections(self) -> int:
        return len(self._limits.open)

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
        await self._site.context.terminated.set()
        for number, link in enumerate(list(self._limits.open), 1):
            if link.http:
                link.http.close_if_idle()
            if number % _CLOSES_PER_TURN == 0:
                await asyncio.sleep(0)

    async def drain(self, grace_seconds: float) -> None:
        """Let the requests under way finish."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=grace_seconds)
        for link in self._limits.open:
            link.channel.abort()
        for task in self._tasks:
            task.cancel()

    def _listen(self) -> None:
        if self._socket:
            asyncio.get_running_loop().add_reader(self._socket, self._accept, self._socket)

    def _accept(self, listening: socket.socket) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                link = _Link(Channel(listening.accept()[0]), self._limits)
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                log.warning("cannot accept connections for now: %s", error)
                asyncio.get_running_loop().remove_reader(listening)
                asyncio.get_running_loop().call_later(TICK_SECONDS, self._listen)
                return
            self._limits.add(link)
            if not link.channel.closed:
                task = asyncio.create_task(self._attend(link))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    def _drop(self, link: _Link, reason: str) -> None:
        self._dropped[reason].inc()
        link.channel.abort()
        if link.queued:
            link.queued.cancel()  # or it would take another's turn

    async def _queue(self, link: _Link) -> None:
        link.queued = asyncio.current_task()
        self._limits.expect(link, "busy")
        try:
            await self._hellos.acquire()
        finally:
            link.queued = None
        self._limits.met(link, "busy")
        self._limits.attended(link)

    async def _attend(self, link: _Link) -> None:
        limits, hung_up = self._limits, asyncio.get_running_loop().create_future()
        try:
            limits.expect(link, "slow-handshake")
            await link.channel.hello()
            await self._queue(link)
            secure = await link.channel.shake_hands(self._tls, self._handshakes)
            limits.met(link, "slow-handshake")
            if peer := peer_of(secure):
                limits.authenticated(link)  # kube-apiserver may keep one unused, for as long as an idle one
            else:
                limits.expect(link, "slow-headers")
            state = {PEER_STATE_KEY: peer, HUNG_UP_STATE_KEY: hung_up, _LINK_STATE_KEY: link}
            link.http = Http(
                self._site, link.channel, partial(limits.expect, link), partial(limits.met, link)
            )
            await link.http.run(state, (secure.getpeername()[:2], secure.getsockname()[:2]), hung_up)
        except Exception as error:
            log.debug("a connection failed: %r", error)
        finally:
            limits.remove(link)
            link.http = None
            link.channel.abort()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        exchange = _Exchange(scope, receive, send, self)
        try:
            await self._app(scope, exchange.receive, exchange.send)
        finally:
            exchange.close()
