"""An HTTP/1.1 client for the load generator, which shares its machine with the server that it measures.

It implements the client library's Transport. aiohttp would cost the generator twice the CPU for a request.
"""

import asyncio
import copy
import ctypes
import random
import resource
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self, cast
from urllib.parse import urlencode, urlsplit

import httptools

from vnodeslice._kube.connection import JSON, Lines, Params, transport_errors
from vnodeslice._kube.credentials import Credentials
from vnodeslice._kube.errors import Unreachable, parse_error
from vnodeslice_server.transport.loop_rate_limiter import LoopRateLimiter

_MAX_IDLE_CONNECTIONS = 64
_CONNECTS_PER_ITERATION = 32
"""This process could not finish thousands of TLS handshakes in time, although separate real members could."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LOOPBACK, _IP_BIND_ADDRESS_NO_PORT = "127.0.0.1", 24
_BUFFER = memoryview(bytearray(1 << 20))
"""All connections read into this buffer. Otherwise uvloop allocates 256 KiB for each read."""


def allow_many_files() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (1 << 16 if most == resource.RLIM_INFINITY else most, most))


def keep_buffers_off_the_heap() -> None:
    """Keep uvloop's 256 KiB TLS buffers in mappings of their own, where untouched pages cost no memory.

    After the first such buffer is freed, glibc would otherwise put the next ones on its heap, on pages that
    are already resident.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 256 << 10)
        # Setting the first threshold also stops this one from adapting.
        mallopt(_M_TRIM_THRESHOLD, 4 << 20)


async def _connect_from_anywhere_on_loopback(port: int) -> socket.socket:
    """Use several source addresses, because Linux is slow to find a free port once 14,000 are in use."""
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


class HttpClient:
    """With several ports, each new connection goes to one of them at random, as through a Service."""

    def __init__(self, credentials: Credentials, ports: Sequence[int] = ()) -> None:
        self._credentials = credentials
        self._url = url = urlsplit(credentials.server)
        self._ports = list(ports) or [url.port or (443 if url.scheme == "https" else 80)]
        self._idle: list[_Connection] = []
        self._connects = LoopRateLimiter(_CONNECTS_PER_ITERATION)
        self._authorization: tuple[tuple[str, str], ...] = ()

    def with_token(self, token: str) -> Self:
        """Return a client for another user, which shares this client's idle connections."""
        other = copy.copy(self)
        other._authorization = (("Authorization", f"Bearer {token}"),)
        return other

    def with_own_connections(self) -> Self:
        other = copy.copy(self)
        other._idle = []
        return other

    def close_idle_connections(self) -> None:
        while self._idle:
            self._idle.pop().transport.abort()

    async def request(
        self,
        method: str,
        path: str,
        *,
        params: Params | None = None,
        body: bytes | None = None,
        accept: str = JSON,
        timeout: float,
    ) -> bytes:
        with transport_errors(f"{method} {path}", timeout):
            async with asyncio.timeout(timeout):
                connection = await self._open(self._encode(method, path, params, body or b"", accept))
                try:
                    return await connection.read_all()
                finally:
                    self._release(connection)

    @asynccontextmanager
    async def stream(
        self, path: str, *, params: Params | None = None, accept: str = JSON, read_timeout: float
    ) -> AsyncIterator[Lines]:
        with transport_errors(f"GET {path}", read_timeout):
            async with asyncio.timeout(read_timeout):
                connection = await self._open(self._encode("GET", path, params, b"", accept))
        try:
            yield Lines(connection.read, f"GET {path}", read_timeout)
        finally:
            self._release(connection)

    def _encode(self, method: str, path: str, params: Params | None, body: bytes, accept: str) -> bytes:
        target = f"{self._url.path.rstrip('/')}{path}{'?' + urlencode(params) if params else ''}"
        head = f"{method} {target} HTTP/1.1\r\nHost: {self._url.netloc}\r\n"
        head += f"User-Agent: vnodeslice-load\r\nAccept: {accept}\r\n"
        for name, value in self._authorization or self._credentials.access().headers:
            head += f"{name}: {value}\r\n"
        if body:
            media_type = "application/merge-patch+json" if method == "PATCH" else JSON
            head += f"Content-Type: {media_type}\r\nContent-Length: {len(body)}\r\n"
        return f"{head}\r\n".encode() + body

    async def _open(self, request: bytes) -> "_Connection":
        """Send a request, and return its connection once a successful response has begun."""
        while self._idle and self._idle[-1].transport.is_closing():
            self._idle.pop()
        connection = self._idle.pop() if self._idle else await self._connect()
        try:
            if (code := await connection.send(request)) >= 300:
                raise parse_error(await connection.read_all(), code, connection.retry_after)
        except BaseException:
            self._release(connection)
            raise
        return connection

    def _release(self, connection: "_Connection") -> None:
        if connection.complete and len(self._idle) < _MAX_IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.transport.abort()

    async def _connect(self) -> "_Connection":
        access, host, failure = self._credentials.access(), self._url.hostname, OSError()
        tls: dict[str, Any] = {}
        if self._url.scheme == "https":
            tls = {"ssl": access.tls, "server_hostname": access.server_name or host}
        for port in random.sample(self._ports, len(self._ports)):
            await self._connects.acquire()
            try:
                address: dict[str, Any] = {"host": host, "port": port}
                if host == _LOOPBACK and sys.platform == "linux":
                    address = {"sock": await _connect_from_anywhere_on_loopback(port)}
                _, connection = await asyncio.get_running_loop().create_connection(
                    _Connection, **address, **tls
                )
            except OSError as error:
                failure = error
            else:
                return connection
        raise Unreachable(f"cannot connect: {failure!r}")


class _Connection(asyncio.BufferedProtocol):
    """Carries one request at a time. httptools calls the `on_` methods."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.complete = False
        self.retry_after: str | None = None
        self._parser = httptools.HttpResponseParser(self)
        self._status = 0
        self._chunks: list[bytes] = []
        self._broken_because = ""
        self._progress = asyncio.Event()

    async def send(self, request: bytes) -> int:
        """Return the response's status code."""
        self.complete, self.retry_after, self._status, self._chunks = False, None, 0, []
        self.transport.write(request)
        while not self._status:
            await self._wait()
        return self._status

    async def read(self) -> bytes:
        """Return the part of the body that has arrived, or nothing at its end."""
        while not self._chunks and not self.complete:
            await self._wait()
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)

    async def read_all(self) -> bytes:
        while not self.complete:
            await self._wait()
        return await self.read()

    async def _wait(self) -> None:
        if self._broken_because:
            raise Unreachable(self._broken_because)
        self._progress.clear()
        await self._progress.wait()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        try:
            self._parser.feed_data(_BUFFER[:nbytes])
        except httptools.HttpParserError as error:
            self._broken_because = f"the response is not HTTP: {error}"
        self._progress.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._broken_because = "the connection was closed"
        self._progress.set()
        del self._parser  # The parser refers back to this object, which would make a reference cycle.

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"retry-after":
            self.retry_after = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        self._chunks.append(data)

    def on_message_complete(self) -> None:
        self.complete = True
        if not self._parser.should_keep_alive():
            self.transport.close()
