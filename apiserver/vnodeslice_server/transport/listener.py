"""The TLS listener. It accepts connections, identifies their clients, and enforces the limits on them."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable
from contextlib import nullcontext

from prometheus_client import CollectorRegistry, Counter, Gauge
from starlette.types import ASGIApp

from vnodeslice_server.endpoints.request_context import DISCONNECTED_STATE_KEY
from vnodeslice_server.filters.client_certificates import PEER_STATE_KEY
from vnodeslice_server.transport.connection_limits import (
    TICK_SECONDS,
    TIMEOUT_TICKS,
    TOO_MANY,
    ConnectionLimits,
)
from vnodeslice_server.transport.http import HttpConnection, HttpServer
from vnodeslice_server.transport.loop_rate_limiter import LoopRateLimiter
from vnodeslice_server.transport.proxy_handshakes import SERVICE_SUFFIX, ProxyHandshakes
from vnodeslice_server.transport.tls import peer_of
from vnodeslice_server.transport.tls_socket import TlsSocket

log = logging.getLogger(__name__)

_BACKLOG = 4_096
_ACCEPTS_PER_ITERATION = _CLOSES_PER_ITERATION = 64
_NEW_HANDSHAKES_PER_ITERATION, _HANDSHAKE_STEPS_PER_ITERATION = 12, 24
"""Handshakes are expensive, so they are rate-limited to leave time for heartbeats. Handshakes in progress
have their own limiter: if they queued behind new ones, they would all miss their deadlines."""


class Listener:
    """Serves `app` over TLS. While `ready` is false, each response closes its connection."""

    def __init__(
        self, app: ASGIApp, ready: Callable[[], bool], max_connections: int, registry: CollectorRegistry
    ) -> None:
        self._limits: ConnectionLimits[TlsSocket] = ConnectionLimits(max_connections, self._drop)
        self._http = HttpServer(app, ready, self._limits)
        self._new_handshakes = LoopRateLimiter(_NEW_HANDSHAKES_PER_ITERATION)
        self._handshake_steps = LoopRateLimiter(_HANDSHAKE_STEPS_PER_ITERATION)
        self._proxy_handshakes = ProxyHandshakes(self._http.proxy_pools)
        self._tasks: dict[TlsSocket, asyncio.Task[None]] = {}
        self._established: dict[TlsSocket, HttpConnection] = {}
        self._socket: socket.socket | None = None
        Gauge("vnodeslice_connections", "Open connections.", registry=registry).set_function(
            lambda: self.connections
        )
        self._accepted = Counter(
            "vnodeslice_connections_accepted", "Connections accepted.", registry=registry
        )
        dropped = Counter(
            "vnodeslice_connections_dropped", "Connections dropped by a limit.", ["reason"], registry=registry
        )
        self._dropped = {reason: dropped.labels(reason) for reason in (*TIMEOUT_TICKS, TOO_MANY)}

    @property
    def connections(self) -> int:
        return len(self._limits.open)

    @property
    def stopped(self) -> bool:
        return self._http.stopped

    def open(self, host: str, port: int, tls: ssl.SSLContext) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
        self._socket.setblocking(False)
        # Accepted connections inherit these two options.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._tls = tls
        self._listen()

    async def run(self) -> None:
        """Drive the timeouts of slow clients."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._limits.tick()

    async def stop(self) -> None:
        """Stop listening, and close each connection as soon as it is idle."""
        self._http.stopped = True
        if self._socket:
            asyncio.get_running_loop().remove_reader(self._socket)
            self._socket.close()
            self._socket = None
        for number, connection in enumerate(list(self._established.values()), 1):
            connection.close_if_idle()
            if number % _CLOSES_PER_ITERATION == 0:
                await asyncio.sleep(0)

    async def drain(self, grace_seconds: float) -> None:
        """Give the requests in flight time to finish, and then abort their connections."""
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=grace_seconds)
        for client, task in self._tasks.items():
            client.abort()
            task.cancel()

    def _listen(self) -> None:
        if self._socket:
            asyncio.get_running_loop().add_reader(self._socket, self._accept, self._socket)

    def _accept(self, listening: socket.socket) -> None:
        for _ in range(_ACCEPTS_PER_ITERATION):
            try:
                client = TlsSocket(listening.accept()[0], self._limits)
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                log.warning("cannot accept a connection, and will retry in %g s: %s", TICK_SECONDS, error)
                asyncio.get_running_loop().remove_reader(listening)
                asyncio.get_running_loop().call_later(TICK_SECONDS, self._listen)
                return
            self._start(client)

    def _start(self, client: TlsSocket) -> None:
        self._accepted.inc()
        task = self._tasks[client] = asyncio.create_task(self._serve(client))
        task.add_done_callback(lambda _: self._tasks.pop(client))
        self._limits.add(client)

    def _drop(self, client: TlsSocket, reason: str) -> None:
        self._dropped[reason].inc()
        client.abort()
        if client not in self._established:
            self._tasks[client].cancel()  # Otherwise it would still use up a place at a rate limiter.

    async def _serve(self, client: TlsSocket) -> None:
        try:
            self._limits.start_timeout(client, "slow-handshake")
            names_service = SERVICE_SUFFIX in await client.wait_for_client_hello()
            pool = client.socket.getpeername()[0] if names_service else ""
            if peer := peer_of(await self._handshake(client, pool)):
                # kube-apiserver may leave a new connection unused, so only the idle timeout applies to it.
                self._limits.authenticated(client)
            else:
                self._limits.start_timeout(client, "slow-headers")
            state = {PEER_STATE_KEY: peer, DISCONNECTED_STATE_KEY: client.closed}
            self._established[client] = HttpConnection(self._http, client, state, pool if peer else "")
            await self._established[client].run()
        except Exception as error:
            log.debug("a connection failed: %r", error)
        finally:
            self._established.pop(client, None)
            self._limits.remove(client)
            client.abort()

    async def _handshake(self, client: TlsSocket, pool: str) -> ssl.SSLSocket:
        limits = self._limits
        limits.start_timeout(client, "busy")
        async with self._proxy_handshakes.turn(pool) if pool else nullcontext():
            await self._new_handshakes.acquire()
            limits.cancel_timeout(client, "busy")
            limits.handshake_started(client)
            ssl_object = await client.handshake(self._tls, self._handshake_steps)
        limits.cancel_timeout(client, "slow-handshake")
        return ssl_object
