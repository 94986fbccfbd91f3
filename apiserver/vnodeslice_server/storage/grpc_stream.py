"""A bidirectional gRPC stream on grpclib, with a connection of its own. This module knows nothing about etcd.

Streams do not use grpc.aio, because it takes two turns of the event loop for each message. On a busy loop
that is only a few dozen messages a second.
"""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from grpclib.client import Channel, StreamStreamMethod
from grpclib.config import Configuration
from grpclib.exceptions import GRPCError, StreamTerminatedError

_CONNECT_SECONDS = 5.0
_CONFIGURATION = Configuration(http2_stream_window_size=1 << 20)
"""The window bounds the responses that are buffered, which are all handled in one turn of the event loop."""


class StreamEnded(Exception):
    """The stream has ended, for any reason."""


class GrpcStream:
    def __init__(self, address: str, tls: ssl.SSLContext, method: str, request: Any, response: Any) -> None:
        """`request` and `response` are the method's message types."""
        host, _, port = address.rpartition(":")
        self._channel = Channel(host.strip("[]"), int(port), ssl=tls, config=_CONFIGURATION)
        self._method = StreamStreamMethod(self._channel, method, request, response)
        self._requests: asyncio.Queue[Any] = asyncio.Queue()
        self._close_reason = ""

    def send(self, request: Any) -> None:
        """Queue a request. This never waits, so the caller must bound the number of unanswered requests."""
        self._requests.put_nowait(request)

    def close(self, why: str) -> None:
        self._close_reason = self._close_reason or why
        self._channel.close()

    async def responses(self, metadata: Sequence[tuple[str, str]] = ()) -> AsyncGenerator[Any]:
        """Connect, and yield responses until StreamEnded is raised.

        Iterate in a task that ends with the stream. grpclib reports a broken connection by cancelling that
        task, and replaces a real cancellation that arrives at the same moment with its own error.
        """

        async def send_requests() -> None:
            with contextlib.suppress(Exception):  # The receiving side reports a broken stream.
                while True:
                    await stream.send_message(await self._requests.get())

        try:
            async with self._method.open(metadata=metadata) as stream:
                async with asyncio.timeout(_CONNECT_SECONDS):
                    await stream.send_request()
                sender = asyncio.create_task(send_requests())
                try:
                    while not self._close_reason and (response := await stream.recv_message()) is not None:
                        yield response
                finally:
                    sender.cancel()
                # grpclib replaces this error with the server's own status, if that is a failure.
                raise StreamTerminatedError("the server ended the stream")
        except GRPCError as error:
            raise StreamEnded(error.message or error.status.name) from None
        except Exception as error:  # On a broken connection, grpclib lets errors of many types through.
            raise StreamEnded(self._close_reason or str(error) or type(error).__name__) from None
        finally:
            self._channel.close()
