"""Builds responses: one document with its Warning headers, or a body that is streamed in chunks."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Iterable

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from vnodeslice_server.endpoints.negotiation import JSON
from vnodeslice_server.machinery import yaml_dialect
from vnodeslice_server.machinery.errors import StatusError

CHUNK_BYTES = 32 << 10
_GZIP_ABOVE_BYTES = 128 << 10
_MAX_WARNING_BYTES = 4 << 10


def status_response(error: StatusError) -> Response:
    response = respond(msgspec.json.encode(error.status()), JSON, error.code, error.warnings)
    if error.retry_after_seconds:
        response.headers["Retry-After"] = str(error.retry_after_seconds)
    return response


def respond(document: bytes, media_type: str, code: int = 200, warnings: Iterable[str] = ()) -> Response:
    """Respond with a JSON document, which is converted if the media type is YAML."""
    body = document + b"\n" if media_type == JSON else yaml_dialect.dump(msgspec.json.decode(document))
    response = Response(body, code, media_type=media_type)
    remaining = _MAX_WARNING_BYTES
    for warning in warnings:
        text = warning.encode("ascii", "backslashreplace").replace(b"\\", b"\\\\").replace(b'"', b'\\"')
        if (remaining := remaining - len(text)) < 0:
            break
        response.raw_headers.append((b"warning", b'299 - "%s"' % bytes(b for b in text if 32 <= b < 127)))
    return response


class ChunkedResponse(Response):
    """Streams a body in chunks, and lets other requests run between them. A long body is compressed."""

    def __init__(self, parts: AsyncIterator[bytes], media_type: str) -> None:
        self._parts = parts
        self.raw_headers = [(b"content-type", media_type.encode())]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        chunk, more = await self._next_chunk(_GZIP_ABOVE_BYTES)
        compressor = None
        if not more:
            self.raw_headers.append((b"content-length", b"%d" % len(chunk)))
        elif "gzip" in Headers(scope=scope).get("accept-encoding", ""):
            compressor = zlib.compressobj(1, wbits=31)
            self.raw_headers += [(b"content-encoding", b"gzip"), (b"vary", b"Accept-Encoding")]
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        disconnect = asyncio.create_task(disconnected(receive))
        try:
            while not disconnect.done():
                if compressor:
                    chunk = compressor.compress(chunk) + (b"" if more else compressor.flush())
                await send({"type": "http.response.body", "body": chunk, "more_body": more})
                if not more:
                    return
                await asyncio.sleep(0)
                chunk, more = await self._next_chunk(CHUNK_BYTES)
        finally:
            disconnect.cancel()

    async def _next_chunk(self, size: int) -> tuple[bytes, bool]:
        parts = []
        async for part in self._parts:
            parts.append(part)
            if (size := size - len(part)) < 0:
                return b"".join(parts), True
        return b"".join(parts), False


async def disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
