"""HTTP/1.1 for the load generator, which shares its machine with what it measures.

A pooling client would hide the connections that real members hold, and costs several times the CPU.
"""

import asyncio
import copy
import ctypes
import random
import resource
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any, cast
from urllib.parse import urlsplit

import httptools

from vnodeslice._kube.credentials import Credentials
from vnodeslice._kube.errors import ApiError, Unreachable, parse_error
from vnodeslice_server.transport.rate_limiter import LoopRateLimiter

Sink = Callable[[bytes], None]

_MAX_IDLE_WIRES = 64
_CONNECTS_PER_TURN = 32
"""Thousands at once would leave this process too slow to finish their handshakes, as no real member is."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LOOPBACK, _IP_BIND_ADDRESS_NO_PORT = "127.0.0.1", 24
_BUFFER = memoryview(bytearray(1 << 20))
"""All connections read into it. Otherwise uvloop allocates 256 KiB for each read."""


def allow_many_files() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (1 << 16 if most == resource.RLIM_INFINITY else most, most))


def keep_buffers_off_the_heap() -> None:
    """uvloop gives each connection 256 KiB, of which it touches one page. Once the first is freed, glibc
    would put the next ones on its heap, on pages that are resident already and then serve nothing else."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 256 << 10)
        mallopt(_M_TRIM_THRESHOLD, 4 << 20)  # which the first call has stopped from adapting


async def _connect_from_anywhere_on_loopback(port: int) -> socket.socket:
    """From one address, Linux searches long for a free port once 14,000 lead to the same place."""
    plain = socket.socket()
    try:
        plain.setblocking(False)
        plain.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
        plain.bind((f"127.0.0.{random.randint(1, 16)}", 0))
        await asyncio.get_running_loop().sock_connect(plain, (_LOOPBACK, port))
    except BaseException:
        plain.close()
        raise
    return plain


class Server:
    """Where calls go. With several ports, each connection takes one at random, as through a Service."""

    def __init__(self, credentials: Credentials, ports: Sequence[int] = ()) -> None:
        self._credentials = credentials
        url = urlsplit(credentials.server)
        self._secure, self._host, self._prefix = (
            url.scheme == "https",
            url.hostname or "",
            url.path.rstrip("/"),
        )
        self._ports = list(ports) or [url.port or (443 if self._secure else 80)]
        self._common = f"Host: {url.netloc}\r\nUser-Agent: vnodeslice-load\r\nAccept: application/json\r\n"
        self._idle: list[Wire] = []
        self._connects = LoopRateLimiter(_CONNECTS_PER_TURN)
        self._login: tuple[tuple[str, str], ...] = ()

    def with_token(self, token: str) -> "Server":
        """It shares this one's idle connections."""
        twin = copy.copy(self)
        twin._login = (("Authorization", f"Bearer {token}"),)
        return twin

    async def call(
        self, method: str, path: str, body: bytes = b"", *, timeout: float, keep: bool = True
    ) -> bytes:
        """On a connection that others use too, one at a time. Without `keep` the answer is only read."""
        wire = self._idle.pop() if self._idle else Wire(self)
        wire.server = self
        try:
            return await wire.call(method, path, body, timeout=timeout, sink=None if keep else _discard)
        finally:
            if len(self._idle) < _MAX_IDLE_WIRES:
                self._idle.append(wire)
            else:
                wire.close()

    def encode(self, method: str, path: str, body: bytes) -> bytes:
        head = f"{method} {self._prefix}{path} HTTP/1.1\r\n{self._common}"
        for name, value in self._login or self._credentials.access().headers:
            head += f"{name}: {value}\r\n"
        if body:
            media_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
            head += f"Content-Type: {media_type}\r\nContent-Length: {len(body)}\r\n"
        return f"{head}\r\n".encode() + body

    async def connect(self) -> "_Link":
        access, failure = self._credentials.access(), OSError()
        for port in random.sample(self._ports, len(self._ports)):
            await self._connects.acquire()
            try:
                place: dict[str, Any] = {"host": self._host, "port": port}
                if self._host == _LOOPBACK and sys.platform == "linux":
                    place = {"sock": await _connect_from_anywhere_on_loopback(port)}
                _, link = await asyncio.get_running_loop().create_connection(
                    _Link,
                    **place,
                    ssl=access.tls if self._secure else None,
                    server_hostname=(access.server_name or self._host) if self._secure else None,
                )
            except OSError as error:
                failure = error
            else:
                return link
        raise Unreachable(f"cannot connect: {failure!r}")


class Wire:
    """One connection, made when it is needed. Calls raise ApiError or Unreachable."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._link: _Link | None = None

    @property
    def streaming(self) -> bool:
        """Whether a successful answer has begun and not ended."""
        return self._link is not None and self._link.accepted

    async def call(
        self,
        method: str,
        path: str,
        body: bytes = b"",
        *,
        timeout: float,
        sink: Sink | None = None,
        opened: Callable[[], None] | None = None,
    ) -> bytes:
        """A sink is given the body of a successful answer as it comes. Whatever it raises ends the call."""
        try:
            async with asyncio.timeout(timeout):
                if self._link is None or self._link.transport.is_closing():
                    self._link = await self.server.connect()
                return await self._link.send(self.server.encode(method, path, body), sink, opened)
        except BaseException as error:
            if self._link is not None and not (isinstance(error, ApiError) and self._link.answered):
                self.close()
            if isinstance(error, TimeoutError):
                raise Unreachable(f"no answer within {timeout:.3g} s") from None
            raise

    def close(self) -> None:
        if self._link is not None:
            self._link.transport.abort()
            self._link = None


class _Link(asyncio.BufferedProtocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self.accepted = self.answered = False
        self._retry_after: str | None = None
        self._sink_error: Exception | None = None
        self._parser = httptools.HttpResponseParser(self)
        self._answer: asyncio.Future[bytes] | None = None
        self._sink: Sink | None = None
        self._opened: Callable[[], None] | None = None
        self._body: list[bytes] = []

    def send(
        self, request: bytes, sink: Sink | None, opened: Callable[[], None] | None
    ) -> asyncio.Future[bytes]:
        self._answer, self._sink = asyncio.get_running_loop().create_future(), sink
        self.answered, self._retry_after, self._opened = False, None, opened
        self.transport.write(request)
        return self._answer

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        try:
            self._parser.feed_data(_BUFFER[:nbytes])
        except httptools.HttpParserCallbackError as error:
            self._end(error.__context__ or error)
        except httptools.HttpParserError as error:
            self._end(Unreachable(f"the answer is not HTTP: {error}"))
        if self._sink_error:
            self._end(self._sink_error)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(Unreachable("the connection was closed"))
        del self._parser  # which refers back to this

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"retry-after":
            self._retry_after = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self.accepted = self._parser.get_status_code() < 300
        if self.accepted and self._opened:
            self._opened()

    def on_body(self, data: bytes) -> None:
        if self._sink and self.accepted:
            try:
                self._sink(data)
            except Exception as error:  # if the answer ends in this read, the connection is still good
                self._sink, self._sink_error = _discard, error
        else:
            self._body.append(data)

    def on_message_complete(self) -> None:
        body, self._body = b"".join(self._body), []
        code, self.answered = self._parser.get_status_code(), True
        self._end(self._sink_error or (body if self.accepted else parse_error(body, code, self._retry_after)))
        if not self._parser.should_keep_alive():
            self.transport.close()

    def _end(self, outcome: bytes | BaseException) -> None:
        answer, self._answer, self._sink, self.accepted = self._answer, None, None, False
        self._sink_error = self._opened = None
        if answer is not None and not answer.done():
            if isinstance(outcome, bytes):
                answer.set_result(outcome)
            else:
                answer.set_exception(outcome)


def _discard(data: bytes) -> None:
    pass
