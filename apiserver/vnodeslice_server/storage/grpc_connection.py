"""A gRPC connection on grpclib. This module knows nothing about etcd.

It adds what grpclib leaves to its caller: one connection attempt at a time with a backoff, a limit on
concurrent calls, and one error type that says whether the server may have received the request.

grpclib reports a broken connection by cancelling the task that is using it, and replaces any cancellation
that arrives at the same moment with its own error. So it may run only in a task that ends with the call.
"""

import asyncio
import contextlib
import ssl
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from grpclib.client import Channel
from grpclib.const import Cardinality
from grpclib.exceptions import GRPCError, StreamTerminatedError
from grpclib.health.v1.health_grpc import HealthStub
from grpclib.health.v1.health_pb2 import HealthCheckRequest
from grpclib.protocol import H2Protocol

_CONNECT_SECONDS = 5.0
_RECONNECT_SECONDS = 0.1
_MAX_CONCURRENT_CALLS = 200
"""etcd 3.4 allows 250. Beyond the server's limit, grpclib wakes every waiting call whenever one ends."""


class RpcFailed(Exception):
    def __init__(self, why: str, *, sent: bool, unusable: bool = False) -> None:
        super().__init__(why)
        self.sent = sent
        """If this is False, the server certainly did not receive the request."""
        self.unusable = unusable
        """Whether the connection is still open, although it failed to carry the call."""


class GrpcConnection:
    def __init__(self, address: str, tls: ssl.SSLContext) -> None:
        host, _, port = address.rpartition(":")
        self._channel = Channel(host.strip("[]"), int(port), ssl=tls)
        self._slots = asyncio.Semaphore(_MAX_CONCURRENT_CALLS)
        self._protocol: H2Protocol | None = None
        self._dialing: asyncio.Task[None] | None = None
        self._dial_at = 0.0
        self._dial_error = ""
        self._close_reason = ""

    @property
    def _connected(self) -> bool:
        return self._protocol is not None and not self._protocol.connection.is_closing()

    def close(self, why: str = "the connection was closed") -> None:
        self._close_reason = self._close_reason or why
        if self._dialing:
            self._dialing.cancel()
        self._channel.close()

    async def call(
        self, method: str, request: Any, response_type: Any, seconds: float, metadata: Mapping[str, str]
    ) -> Any:
        """Make a unary call, and return its response. Raises RpcFailed."""
        sent = False

        async def exchange() -> Any:
            nonlocal sent
            async with self._slots:
                await self._connect()
                kind = Cardinality.UNARY_UNARY, type(request), response_type
                async with self._channel.request(method, *kind, metadata=metadata) as stream:
                    await stream.send_request()
                    sent = True
                    await stream.send_message(request, end=True)
                    if (response := await stream.recv_message()) is None:
                        raise StreamTerminatedError("the server sent no response")
                    return response

        task = asyncio.create_task(exchange())
        try:
            async with asyncio.timeout(seconds):
                return await asyncio.shield(task)
        except Exception as error:  # On a broken connection, grpclib lets errors of many types through.
            unusable = self._connected and not isinstance(error, GRPCError)
            raise RpcFailed(self._describe(error), sent=sent, unusable=unusable) from None
        finally:
            task.cancel()

    async def stream(
        self, method: str, requests: asyncio.Queue[Any], types: tuple[Any, Any], metadata: Mapping[str, str]
    ) -> AsyncGenerator[Any]:
        """Send what is put in `requests`, and yield the responses until RpcFailed is raised.

        The stream takes over the connection, and closes it. Iterate in a task that ends with the stream.
        """

        async def send() -> None:
            with contextlib.suppress(Exception):  # The receiving side reports a broken stream.
                while True:
                    await stream.send_message(await requests.get())

        try:
            await self._connect()
            kind = Cardinality.STREAM_STREAM, *types
            async with self._channel.request(method, *kind, metadata=metadata) as stream:
                await stream.send_request()
                sender = asyncio.create_task(send())
                try:
                    async for response in stream:
                        yield response
                finally:
                    sender.cancel()
                # grpclib replaces this error with the server's own status, if that is a failure.
                raise StreamTerminatedError("the server ended the stream")
        except Exception as error:
            raise RpcFailed(self._describe(error), sent=True) from None
        finally:
            self.close()

    async def _connect(self) -> None:
        if self._connected:
            return
        if not self._dialing and not self._close_reason and time.monotonic() >= self._dial_at:
            self._dialing = asyncio.create_task(self._dial())
        if self._dialing:
            await asyncio.wait([self._dialing])
        if not self._connected:
            raise ConnectionError(self._dial_error or "the connection was lost")

    async def _dial(self) -> None:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                # With TLS 1.3 a server rejects our certificate only after the handshake. Any gRPC response
                # proves that it did not, so no write is sent on a connection that was never going to work.
                with contextlib.suppress(GRPCError):
                    await HealthStub(self._channel).Check(HealthCheckRequest())
                self._protocol, self._dial_error = await self._channel.__connect__(), ""
        except Exception as error:
            self._channel.close()
            self._dial_error = f"cannot connect: {self._describe(error)}"
            self._dial_at = time.monotonic() + _RECONNECT_SECONDS
        finally:
            self._dialing = None

    def _describe(self, error: Exception) -> str:
        if isinstance(error, GRPCError):
            return error.message or error.status.name
        if isinstance(error, TimeoutError):
            return "the request timed out"
        return self._close_reason or str(error) or type(error).__name__
