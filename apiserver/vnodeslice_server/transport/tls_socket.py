"""One accepted TLS connection, on a non-blocking socket of the ssl module.

uvloop's own TLS needs more memory for each connection, and memory is what limits the watches of a replica.
benchmarks/transport.py compares the two.
"""

import asyncio
import contextlib
import socket
import ssl
import sys

from vnodeslice_server.transport.connection_limits import ConnectionLimits
from vnodeslice_server.transport.loop_rate_limiter import LoopRateLimiter

_RECORD_BYTES = 16 << 10
"""The largest TLS record. After a read of this size, OpenSSL has no decrypted data left in its buffer."""
_MAX_UNREAD_BYTES = 128 << 10
_CLOSE_SECONDS = 5.0
_TCP_ESTABLISHED = b"\x01"


class TlsSocket:
    """One task performs the handshake and then reads. Any task may write, close or abort."""

    def __init__(self, accepted: socket.socket, limits: "ConnectionLimits[TlsSocket]") -> None:
        accepted.setblocking(False)
        self._loop = asyncio.get_running_loop()
        self.socket, self._fd, self._limits = accepted, accepted.fileno(), limits
        self.closing = False
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._unread, self._unsent = bytearray(), bytearray()
        self._send_blocked = False
        self._waiters: list[asyncio.Future[None]] = []
        self._close_timer: asyncio.TimerHandle | None = None

    async def wait_for_client_hello(self) -> bytes:
        """Return its first bytes, which stay unread."""
        await self._wait_until_ready(writing=False)
        return self.socket.recv(_RECORD_BYTES, socket.MSG_PEEK)

    async def handshake(self, context: ssl.SSLContext, limiter: LoopRateLimiter) -> ssl.SSLSocket:
        """Each step after the first waits at the limiter. Raises OSError if the handshake fails."""
        self._require_connected()
        secure = self.socket = context.wrap_socket(
            self.socket, server_side=True, do_handshake_on_connect=False
        )
        while True:
            try:
                secure.do_handshake()
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
                writing = isinstance(error, ssl.SSLWantWriteError)
            else:
                self._loop.add_reader(self._fd, self._receive)
                return secure
            await self._wait_until_ready(writing=writing)
            await limiter.acquire()
            self._require_connected()

    async def read(self, max_bytes: int) -> bytes:
        """Return no bytes only if the connection is closing."""
        while not self._unread and not self.closing:
            await self._changed()
        if self.closing:
            return b""
        paused = len(self._unread) >= _MAX_UNREAD_BYTES
        data = bytes(self._unread[:max_bytes])
        del self._unread[:max_bytes]
        if paused and len(self._unread) < _MAX_UNREAD_BYTES:
            self._loop.add_reader(self._fd, self._receive)
        return data

    def write(self, data: bytes) -> None:
        """Small writes are sent together in the loop's next iteration, since each send is expensive."""
        if self.closing or not data:
            return
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent += data
        if len(self._unsent) >= _RECORD_BYTES:
            self._flush()

    async def drain(self) -> None:
        """Wait while the kernel's buffer is full, so that no more is buffered for a stalled client."""
        while self._send_blocked and not self.closing:
            await self._changed()
        if self.closing:
            raise ConnectionResetError

    def close(self) -> None:
        """Send what is left, and wait for the client to disconnect. A reset could lose the response."""
        if not self.closing:
            self.closing = True
            self._close_timer = self._loop.call_later(_CLOSE_SECONDS, self.abort)
            self._loop.remove_reader(self._fd)
            if not self._unsent:
                self._shut_down_writing()
            self._wake()

    async def wait_closed(self) -> None:
        while not self.closed.done():
            await self._changed()

    def abort(self) -> None:
        if self.closed.done():
            return
        self._loop.remove_reader(self._fd)
        self._loop.remove_writer(self._fd)
        self.closing, self._unsent = True, bytearray()
        self.closed.set_result(None)
        self.socket.close()
        if self._close_timer:
            self._close_timer.cancel()
            self._close_timer = None
        self._wake()

    async def _wait_until_ready(self, *, writing: bool) -> None:
        loop = self._loop
        add, remove = (
            (loop.add_writer, loop.remove_writer) if writing else (loop.add_reader, loop.remove_reader)
        )
        if not self.closing:
            add(self._fd, self._wake)
            await self._changed()
        if self.closing:
            raise ConnectionAbortedError
        remove(self._fd)

    def _require_connected(self) -> None:
        """Skip a client that has already disconnected: answering its handshake is expensive."""
        if self.closing:
            raise ConnectionAbortedError
        if sys.platform == "linux":
            state = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)
            if state != _TCP_ESTABLISHED:
                raise ConnectionResetError

    def _receive(self) -> None:
        try:
            data = self.socket.recv(_RECORD_BYTES)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError, BlockingIOError):
            return
        except OSError:
            data = b""
        # uvloop stops polling a socket that was reset, even if there is more to read before the error.
        if not data or self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.abort()
        elif not self.closing:
            self._unread += data
            if len(self._unread) >= _MAX_UNREAD_BYTES:
                self._loop.remove_reader(self._fd)
            self._wake()

    def _flush(self) -> None:
        if not self._unsent:
            return
        try:
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent[:_RECORD_BYTES])]
        except ssl.SSLWantWriteError:  # OpenSSL must be offered the same bytes again.
            self._set_send_blocked(True)
        except OSError:
            self.abort()
        else:
            self._set_send_blocked(False)
            if self.closing:
                self._shut_down_writing()

    def _set_send_blocked(self, blocked: bool) -> None:
        if blocked and not self._send_blocked:
            self._loop.add_writer(self._fd, self._flush)
            self._limits.start_timeout(self, "slow-reader")
        elif self._send_blocked and not blocked:
            self._loop.remove_writer(self._fd)
            self._limits.cancel_timeout(self, "slow-reader")
            self._wake()
        self._send_blocked = blocked

    def _shut_down_writing(self) -> None:
        if isinstance(self.socket, ssl.SSLSocket):
            # unwrap() sends close_notify, and then raises because the client's has not arrived.
            with contextlib.suppress(OSError):
                self.socket.unwrap()
        try:
            self.socket.shutdown(socket.SHUT_WR)  # After this call, reads bypass TLS.
        except OSError:
            self.abort()
        else:
            self._loop.add_reader(self._fd, self._receive)

    def _changed(self) -> asyncio.Future[None]:
        self._waiters.append(self._loop.create_future())
        return self._waiters[-1]

    def _wake(self) -> None:
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(None)
