"""One connection's HTTP/1.1, and the one module that touches Hypercorn's private API.

Hypercorn's protocol and stream do the HTTP. The shell around them is ours: its own does not tell an app
the peer's certificate, and spends three tasks and three writes on each request. There is no HTTP/2, as
Hypercorn's buffers without bound for a stalled reader, and would pin kube-apiserver to one replica.
"""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Awaitable, Callable
from email.utils import formatdate
from functools import lru_cache
from typing import Any

import h11
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol import events
from hypercorn.protocol.h11 import STREAM_ID, H2CProtocolRequiredError, H2ProtocolAssumedError, H11Protocol
from hypercorn.protocol.http_stream import HTTPStream
from starlette.types import ASGIApp, Message, Scope, Send

from vnodeslice_server.transport.rate_limiter import Gathering, LoopRateLimiter
from vnodeslice_server.transport.tls_socket import Channel

log = logging.getLogger(__name__)

Address = tuple[str, int]

IDLE_SECONDS = 120.0
"""Longer than kube-apiserver keeps an idle connection: a close that races a POST would become a 503."""
MAX_HEADER_BYTES = 128 << 10
_READ_BYTES = 64 << 10
_HEARTBEATS_PER_TURN, _PROBES_PER_TURN, _OTHER_REQUESTS_PER_TURN = 48, 4, 16
_PROBE = re.compile(rb"GET /(livez|readyz|healthz|apis/[^ /]{1,64}/v1)[ ?]")
"""The kubelet's, and kube-apiserver's of the APIService. If they are late, no heartbeat gets here."""
_HEARTBEAT = re.compile(rb"POST [^ ]{0,256}/heartbeats[ ?]")
_GATHER_SECONDS, _GATHER_FROM_CONNECTIONS = 0.025, 1_000
"""Heartbeats that are served one by one cost twice as much, here and in etcd: each finds the caches cold."""
_MAX_UNREAD_MESSAGES = 10
_HANG_UP_POLL_SECONDS = 0.5
_FRAMING = (b"content-length", b"connection")


class Site:
    """What all connections share."""

    def __init__(self, app: ASGIApp, connections: Callable[[], int]) -> None:
        self.app, self._connections = app, connections
        self._gathering = Gathering(_GATHER_SECONDS)
        self._heartbeats, self._probes = (
            LoopRateLimiter(_HEARTBEATS_PER_TURN),
            LoopRateLimiter(_PROBES_PER_TURN),
        )
        self._others = LoopRateLimiter(_OTHER_REQUESTS_PER_TURN, yields_to=self._heartbeats)
        self.context = WorkerContext(max_requests=None)
        self.config = Config()
        self.config.keep_alive_timeout = IDLE_SECONDS
        self.config.h11_max_incomplete_size = MAX_HEADER_BYTES
        self.config.include_server_header = False
        self.config.errorlog = log

    async def admit(self, start: bytes) -> None:
        """By a request's first bytes. Flow control could put heartbeats first only after this queue."""
        if not _HEARTBEAT.match(start):
            await (self._probes if _PROBE.match(start) else self._others).acquire()
            return
        if self._connections() >= _GATHER_FROM_CONNECTIONS:
            await self._gathering.join()
        await self._heartbeats.acquire()


class _Inbox:
    """A request's messages for the app. Far smaller than an asyncio.Queue, which each watch would keep."""

    __slots__ = ("_messages", "_waiters")

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._waiters: list[asyncio.Future[None]] = []

    async def put(self, message: Message) -> None:
        self._messages.append(message)
        self._wake()
        while len(self._messages) >= _MAX_UNREAD_MESSAGES and self._messages[-1]["type"] != "http.disconnect":
            await self._changed()

    async def get(self) -> Message:
        while not self._messages:
            await self._changed()
        self._wake()
        return self._messages.pop(0)

    def _changed(self) -> asyncio.Future[None]:
        self._waiters.append(asyncio.get_running_loop().create_future())
        return self._waiters[-1]

    def _wake(self) -> None:
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(None)


class _Turn:
    """What a pipelined request waits for. Hypercorn's own event is never set once the connection is lost."""

    __slots__ = ("_channel", "_come")

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._come: asyncio.Future[None] | None = None

    async def clear(self) -> None:
        pass

    async def set(self) -> None:
        if self._come is not None and not self._come.done():
            self._come.set_result(None)

    async def wait(self) -> None:
        self._come = asyncio.get_running_loop().create_future()
        while not self._come.done():
            if self._channel.closing:
                raise ConnectionResetError
            await asyncio.wait([self._come], timeout=_HANG_UP_POLL_SECONDS)


class _Protocol(H11Protocol):
    """The usual request and response, without the passes over their headers that they do not need."""

    _head = b""
    """What waits for the rest of its response, since a write is most of what either part costs."""
    ending = False
    """Whether the body being sent is the last. A client that sees the end with it keeps its connection."""

    async def _check_protocol(self, event: h11.Request) -> None:
        self._headers = list(event.headers)
        self._unusual = event.method == b"PRI" or b"upgrade" in dict(self._headers)
        if self._unusual:
            await super()._check_protocol(event)

    async def _create_stream(self, request: h11.Request) -> None:
        if self._unusual:
            await super()._create_stream(request)
            return
        shared = (self.app, self.config, self.context, self.task_group, self.ssl, self.client, self.server)
        self.stream = HTTPStream(*shared, self.stream_send, STREAM_ID)
        version, method = request.http_version.decode(), request.method.decode("ascii").upper()
        await self.stream.handle(
            events.Request(STREAM_ID, self._headers, version, method, request.target, self.connection_state)
        )
        self.keep_alive_requests += 1

    async def stream_send(self, event: events.Event) -> None:
        if type(event) is events.Response and not self._unusual:
            await self._start_response(event)
        else:
            await super().stream_send(event)

    async def _start_response(self, response: events.Response) -> None:
        framing = [header for header in response.headers if header[0] in _FRAMING]
        lines = [b"%s: %s\r\n" % header for header in response.headers if header[0] not in _FRAMING]
        rest = b"".join(lines)
        if not rest.count(b"\r") == rest.count(b"\n") == len(lines) or b"\0" in rest:
            raise ValueError("a header of the response holds a control character")
        if self.keep_alive_requests >= self.config.keep_alive_max_requests:
            framing.append((b"connection", b"close"))
        head = self._encode(_bare_response(response.status_code, *framing))
        self._head = head and b"%s%s%s\r\n" % (head[:-2], rest, _date_line(int(time.time())))
        if not framing or framing[0][0] != b"content-length":
            head, self._head = self._head, b""
            await self.send(RawData(head))

    async def _send_h11_event(self, event: Any) -> None:
        data, self._head = self._head + self._encode(event), b""
        if self.ending and type(event) is h11.Data:
            self._head = data
        elif data:
            await self.send(RawData(data))

    def _encode(self, event: Any) -> bytes:
        try:
            return self.connection.send(event) or b""
        except h11.LocalProtocolError:
            if self.connection.their_state != h11.ERROR:
                raise
            return b""


@lru_cache(maxsize=1_024)
def _bare_response(status: int, *framing: tuple[bytes, bytes]) -> h11.Response:
    return h11.Response(status_code=status, headers=list(framing))


@lru_cache(maxsize=1)
def _date_line(second: int) -> bytes:
    return f"date: {formatdate(second, usegmt=True)}\r\n".encode()


class Http:
    """`expect` and `met` are told when the client is being waited for, and when no longer."""

    def __init__(
        self,
        site: Site,
        channel: Channel,
        expect: Callable[[str], None],
        met: Callable[[str], None],
    ) -> None:
        self._site, self._channel, self._expect, self._met = site, channel, expect, met
        self._loop = asyncio.get_running_loop()
        self._apps: set[asyncio.Task[None]] = set()
        self._idle_since: float | None = self._loop.time()
        self._head_bytes = 0
        """Of a request whose headers are not yet whole."""

    async def run(self, state: Any, ends: tuple[Address, Address], hung_up: asyncio.Future[None]) -> None:
        """Until the client has gone, or the connection is closed, and the app has ended."""
        site = self._site
        shell: Any = self
        self._protocol = _Protocol(shell, site.config, site.context, shell, state, True, *ends, self._send)
        self._protocol.can_read = _Turn(self._channel)  # type: ignore[assignment]
        self._timer = self._loop.call_later(site.config.keep_alive_timeout, self._check_idle)
        try:
            if site.context.terminated.is_set():
                self.close_if_idle()
            await self._read()
            hung_up.set_result(None)
            await self._protocol.handle(Closed())
            if self._apps:
                await asyncio.wait(self._apps)
            await self._close()
        finally:
            self._timer.cancel()
            for task in self._apps:
                task.cancel()
            # These refer back to this, and cycles wait for a full collection.
            self._protocol.app = self._protocol.task_group = self._protocol.stream = None  # type: ignore[assignment]
            del self._timer, self._protocol

    def close_if_idle(self) -> None:
        """A request that is on its way gets an answer."""
        if self._idle_since is not None and not self._head_bytes:
            self._channel.close()

    async def spawn_app(
        self, app: object, config: Config, scope: Scope, send: Send
    ) -> Callable[[Message], Awaitable[None]]:
        """As Hypercorn's task group."""
        inbox = _Inbox()
        task = self._loop.create_task(self._run_app(scope, inbox, send))
        self._apps.add(task)
        return inbox.put

    async def _run_app(self, scope: Scope, inbox: _Inbox, send: Any) -> None:
        def sending(message: Message) -> Any:
            self._protocol.ending = not message.get("more_body")
            return send(message)

        try:
            try:
                await self._site.app(scope, inbox.get, sending)
            except Exception:
                log.exception("a request failed")
            await send(None)
        except Exception as error:
            log.debug("a connection failed: %r", error)
            self._channel.abort()
        finally:
            self._apps.discard(asyncio.current_task())

    async def _read(self) -> None:
        with contextlib.suppress(H2CProtocolRequiredError, H2ProtocolAssumedError, OSError):
            # h11 refuses long headers only while they are incomplete, so never read far past the limit.
            while data := await self._channel.read(min(_READ_BYTES, MAX_HEADER_BYTES + 1 - self._head_bytes)):
                if self._idle_since is not None:
                    self._head_bytes += len(data)
                    await self._site.admit(data)
                    if self._channel.closing:
                        return  # its client has given up meanwhile
                    self._expect("slow-headers")
                await self._protocol.handle(RawData(data))

    async def _send(self, event: Event) -> None:
        if type(event) is RawData:
            try:
                if not self._channel.write(event.data):
                    self._expect("slow-reader")
                    await self._channel.drain()
                    self._met("slow-reader")
            except ConnectionError:
                await self._protocol.handle(Closed())
        elif type(event) is Updated:
            self._idle_since, self._head_bytes = self._loop.time() if event.idle else None, 0
            self._met("slow-headers")
        else:
            await self._close()

    async def _close(self) -> None:
        self._channel.close()
        await self._channel.wait_closed()

    def _check_idle(self) -> None:
        """One timer that is set again when it fires costs less than one for each request."""
        seconds = self._site.config.keep_alive_timeout
        if self._idle_since is not None:
            if (left := self._idle_since + seconds - self._loop.time()) > 0.01:
                seconds = left
            else:
                self.close_if_idle()
        self._timer = self._loop.call_later(seconds, self._check_idle)
