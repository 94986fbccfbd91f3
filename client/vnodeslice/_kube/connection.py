"""Requests and watch streams to one API server, on one event loop."""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from typing import Protocol, Self

import aiohttp
from yarl import URL

from vnodeslice._kube import tls
from vnodeslice._kube.access import Access
from vnodeslice._kube.credentials import Credentials
from vnodeslice._kube.errors import Unreachable, parse_error, printable
from vnodeslice._kube.lines import LineSplitter

JSON = "application/json"
Params = Mapping[str, str | int]


class LineStream(Protocol):
    async def batch(self) -> list[bytes]: ...


class Transport(Protocol):
    """Requests to one API server. They raise ApiError or Unreachable."""

    async def request(
        self,
        method: str,
        path: str,
        *,
        params: Params | None = None,
        body: bytes | None = None,
        accept: str = JSON,
        timeout: float,
    ) -> bytes: ...

    def stream(
        self, path: str, *, params: Params | None = None, accept: str = JSON, read_timeout: float
    ) -> AbstractAsyncContextManager[LineStream]: ...


class Lines:
    """The lines of a response. Reading raises Unreachable if it breaks, goes silent or is cut off."""

    def __init__(self, read: Callable[[], Awaitable[bytes]], what: str, read_timeout: float) -> None:
        self._read = read
        self._what = what
        self._read_timeout = read_timeout
        self._splitter = LineSplitter()

    async def batch(self) -> list[bytes]:
        """Wait for at least one line and return all that have arrived, or return none at the end."""
        with transport_errors(self._what, self._read_timeout):
            while True:
                async with asyncio.timeout(self._read_timeout):
                    chunk = await self._read()
                if not chunk:
                    self._splitter.finish()
                    return []
                if lines := self._splitter.feed(chunk):
                    return lines


class Connection:
    """The Transport on aiohttp. Paths must already be quoted. A write is sent again only after a 401."""

    _session: aiohttp.ClientSession

    def __init__(self, credentials: Credentials, *, user_agent: str = "vnodeslice") -> None:
        self.credentials = credentials
        self._user_agent = user_agent

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            # Every watch holds a connection, so a limit on the pool would starve requests.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=60),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": self._user_agent, "Accept-Encoding": "identity"},
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def request(
        self,
        method: str,
        path: str,
        *,
        params: Params | None = None,
        body: bytes | None = None,
        content_type: str = JSON,
        accept: str = JSON,
        timeout: float,
        warnings: list[str] | None = None,
    ) -> bytes:
        """Return the body of a 2xx response, and add to `warnings`. `timeout` bounds the whole call."""
        headers = [("Accept", accept)]
        if body is not None:
            headers.append(("Content-Type", content_type))
        with transport_errors(f"{method} {self.credentials.server}{path}", timeout):
            async with asyncio.timeout(timeout), await self._open(method, path, params, body, headers) as got:
                if warnings is not None:
                    warnings += got.headers.getall("Warning", ())
                return await got.read()

    @asynccontextmanager
    async def stream(
        self, path: str, *, params: Params | None = None, accept: str = JSON, read_timeout: float
    ) -> AsyncIterator[Lines]:
        """Send a GET whose response is read line by line. `read_timeout` bounds each wait for data."""
        what = f"GET {self.credentials.server}{path}"
        with transport_errors(what, read_timeout):
            async with asyncio.timeout(read_timeout):
                response = await self._open("GET", path, params, None, [("Accept", accept)])
        try:
            yield Lines(response.content.readany, what, read_timeout)
        finally:
            response.close()

    async def _open(
        self,
        method: str,
        path: str,
        params: Params | None,
        body: bytes | None,
        headers: list[tuple[str, str]],
    ) -> aiohttp.ClientResponse:
        async def send(access: Access) -> aiohttp.ClientResponse:
            return await self._session.request(
                method,
                URL(access.server + path, encoded=True),
                params=params,
                data=body,
                headers=[*headers, *access.headers],
                ssl=access.tls,
                server_hostname=access.server_name,
                proxy=access.proxy,
                allow_redirects=False,
                middlewares=(_only_once,) if method in ("DELETE", "PUT") else None,
            )

        access = self.credentials.access()
        response = await send(access)
        if response.status == 401:
            response.close()
            response = await send(await asyncio.wrap_future(self.credentials.replace(access)))
        if 200 <= response.status < 300:
            return response
        async with response:
            raise parse_error(await response.read(), response.status, response.headers.get("Retry-After"))


async def _only_once(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Stop aiohttp from resending a DELETE or PUT, which would hide the first request's outcome."""
    try:
        return await send(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientError(_describe(error)) from None


@contextmanager
def transport_errors(what: str, timeout: float) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise Unreachable(f"{what}: no answer within {timeout:.3g} s") from None
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
        raise Unreachable(printable(f"{what}: {_describe(error)}")) from None


def _describe(error: BaseException) -> str:
    """aiohttp's own messages hold the reprs of Python objects, and a proxy's URL with its password."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return _describe(error.certificate_error)
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        return f"cannot connect to the proxy {error.host}:{error.port}: {_describe(error.os_error)}"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return f"cannot resolve {error.host}: {error.strerror}"
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"cannot connect: {_describe(error.os_error)}"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered {error.status} {error.message}"
    if isinstance(error, aiohttp.ClientResponseError):
        return f"the answer is not valid HTTP: {' '.join(error.message.split())}"
    if isinstance(error, aiohttp.ServerDisconnectedError):
        return "the server closed the connection"
    if isinstance(error, aiohttp.ClientPayloadError):
        return "the answer was cut off or damaged"
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"the server's certificate is not trusted: {error.verify_message.rstrip('.')}. "
            "Check the cluster's certificate-authority and tls-server-name"
        )
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {tls.reason(error)}"
    if isinstance(error, aiohttp.ClientOSError) and error.__cause__ is not None:
        return _describe(error.__cause__)
    if isinstance(error, ConnectionError):
        return os.strerror(error.errno) if error.errno else "the server closed the connection"
    return str(error) or type(error).__name__
