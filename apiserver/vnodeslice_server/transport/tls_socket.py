"""One accepted TLS connection, on a non-blocking socket of the ssl module.

The event loops' own TLS sets 256 KiB aside for each connection, and runs every handshake as soon as it can.
"""

import asyncio
import contextlib
import socket
import ssl
import sys

from vnodeslice_server.transport.rate_limiter import LoopRateLimiter

_RECORD_BYTES = 16 << 10
"""The most that a TLS record holds. OpenSSL keeps nothing back from a read of this size."""
_MAX_UNREAD_BYTES = 128 << 10
_CLOSE_SECONDS = 5.0
_ESTABLISHED = b"\x01"


class Channel:
    """One task shakes hands and then reads. Any may write, close or abort."""

    def __init__(self, accepted: socket.socket) -> None:
        accepted.setblocking(False)
        self.closing = False
        self._socket, self._file = accepted, accepted.fileno()
        self._loop = asyncio.get_running_loop()
        self._unread, self._unsent = bytearray(), bytearray()
        self._waiters: list[asyncio.Future[None]] = []
        self._give_up: asyncio.TimerHandle | None = None

    @property
    def closed(self) -> bool:
        return self._file < 0

    async def hello(self) -> None:
        """Wait for the client's first bytes. Raises OSError."""
        await self._ready(writing=False)

    async def shake_hands(self, context: ssl.SSLContext, turnstile: LoopRateLimiter) -> ssl.SSLSocket:
        """Raises OSError."""
        self._require_client()
        secure = self._socket = context.wrap_socket(
            self._socket, server_side=True, do_handshake_on_connect=False
        )
        while True:
            try:
                secure.do_handshake()
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
                writing = isinstance(error, ssl.SSLWantWriteError)
            else:
                self._loop.add_reader(self._file, self._receive)
                return secure
            await self._ready(writing=writing)
            await turnstile.acquire()
            self._require_client()

    async def read(self, most: int) -> bytes:
        """Nothing only in the end."""
        while not self._unread and not self.closing:
            await self._changed()
        if self.closing:
            return b""
        paused = len(self._unread) >= _MAX_UNREAD_BYTES
        data = bytes(self._unread[:most])
        del self._unread[:most]
        if paused and len(self._unread) < _MAX_UNREAD_BYTES:
            self._loop.add_reader(self._file, self._receive)
        return data

    def write(self, data: bytes) -> bool:
        """Whether all of it has been sent. If not, `drain` before writing more."""
        if self.closing:
            return False
        if self._unsent:
            self._unsent += data
        elif (sent := self._send(data)) < len(data) and not self.closed:
            self._unsent += memoryview(data)[sent:]
            self._loop.add_writer(self._file, self._send_more)
        return not (self._unsent or self.closed)

    async def drain(self) -> None:
        while self._unsent and not self.closing:
            await self._changed()
        if self.closing:
            raise ConnectionResetError

    def close(self) -> None:
        """Send what is left and wait for the peer to hang up, since a reset could lose it the response."""
        if not self.closing:
            self.closing = True
            self._give_up = self._loop.call_later(_CLOSE_SECONDS, self.abort)
            self._loop.remove_reader(self._file)
            if not self._unsent:
                self._say_goodbye()
            self._wake()

    async def wait_closed(self) -> None:
        while not self.closed:
            await self._changed()

    def abort(self) -> None:
        if self.closed:
            return
        self._loop.remove_reader(self._file)
        self._loop.remove_writer(self._file)
        self.closing, self._file, self._unsent = True, -1, bytearray()
        self._socket.close()
        if self._give_up:
            self._give_up.cancel()
            self._give_up = None
        self._wake()

    async def _ready(self, *, writing: bool) -> None:
        loop = self._loop
        add, remove = (
            (loop.add_writer, loop.remove_writer) if writing else (loop.add_reader, loop.remove_reader)
        )
        if not self.closed:
            add(self._file, self._wake)
            await self._changed()
        if self.closed:
            raise ConnectionAbortedError
        remove(self._file)

    def _require_client(self) -> None:
        """One that has tired of waiting has left its messages behind, which are dear to answer."""
        if self.closed:
            raise ConnectionAbortedError
        if sys.platform == "linux":
            state = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)
            if state != _ESTABLISHED:
                raise ConnectionResetError

    def _receive(self) -> None:
        try:
            data = self._socket.recv(_RECORD_BYTES)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError, BlockingIOError):
            return
        except OSError:
            data = b""
        # uvloop stops polling a socket that was reset, even if there is more to read before the error.
        if not data or self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.abort()
        elif not self.closing:
            self._unread += data
            if len(self._unread) >= _MAX_UNREAD_BYTES:
                self._loop.remove_reader(self._file)
            self._wake()

    def _send(self, data: bytes | bytearray) -> int:
        """OpenSSL is to be offered the rest again, from the same byte."""
        sent = 0
        try:
            while sent < len(data):
                sent += self._socket.send(data[sent : sent + _RECORD_BYTES])
        except ssl.SSLWantWriteError:
            pass
        except OSError:
            self.abort()
        return sent

    def _send_more(self) -> None:
        sent = self._send(self._unsent)
        del self._unsent[:sent]
        if not self._unsent and not self.closed:
            self._loop.remove_writer(self._file)
            if self.closing:
                self._say_goodbye()
            self._wake()

    def _say_goodbye(self) -> None:
        if isinstance(self._socket, ssl.SSLSocket):
            with contextlib.suppress(OSError):  # it has sent its alert, and would wait for the peer's
                self._socket.unwrap()
        try:
            self._socket.shutdown(socket.SHUT_WR)  # from here on, reads bypass TLS
        except OSError:
            self.abort()
        else:
            self._loop.add_reader(self._file, self._receive)

    def _changed(self) -> asyncio.Future[None]:
        self._waiters.append(self._loop.create_future())
        return self._waiters[-1]

    def _wake(self) -> None:
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(None)
