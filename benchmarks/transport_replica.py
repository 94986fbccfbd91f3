"""A server replica for benchmarks/transport.py, with one hand-written part replaced by the stock one.

Usage: transport_replica.py VARIANT [flags of `vnodeslice serve`]. Each SIGUSR1 prints the longest pause of
the event loop since the previous one. A pause is counted in CPU time, which other processes cannot lengthen.
"""

import asyncio
import contextlib
import pkgutil
import runpy
import signal
import socket
import ssl
import sys
import time

import uvloop

PROBE_SECONDS = 0.005


class UvloopTlsSocket:
    """The interface of TlsSocket, on uvloop's own TLS and asyncio's streams. It has no slow-reader limit."""

    def __init__(self, accepted: socket.socket, limits: object) -> None:
        self.socket, self.closing, self._writer = accepted, False, None
        self.closed = asyncio.get_running_loop().create_future()

    async def wait_for_client_hello(self) -> None:
        pass

    async def handshake(self, context: ssl.SSLContext, limiter: object) -> ssl.SSLObject:
        loop, self._reader = asyncio.get_running_loop(), asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(self._reader)
        transport, _ = await loop.connect_accepted_socket(lambda: protocol, self.socket, ssl=context)
        self._writer = asyncio.StreamWriter(transport, protocol, self._reader, loop)
        self.socket = transport.get_extra_info("socket")
        return transport.get_extra_info("ssl_object")

    async def read(self, max_bytes: int) -> bytes:
        with contextlib.suppress(OSError):
            if data := await self._reader.read(max_bytes):
                return data
        self.abort()
        return b""

    def abort(self) -> None:
        if not self.closing:
            self.closing = True
            self.closed.set_result(None)
            if self._writer:
                self._writer.transport.abort()

    def __getattr__(self, name: str) -> object:
        """The StreamWriter has `write`, `drain`, `close` and `wait_closed`."""
        return getattr(self._writer, name)


async def do_nothing(*_: object) -> None:
    pass


VARIANTS = {
    "baseline": {},
    "shipped": {},
    "uvloop-tls": {"listener.TlsSocket": UvloopTlsSocket},
    "automatic-gc": {"python_gc.collect": do_nothing},
    "no-rate-limits": {
        "loop_rate_limiter.LoopRateLimiter.acquire": do_nothing,
        "listener._ACCEPTS_PER_ITERATION": 4_096,
    },
    "no-batching": {"request_admission.Batcher.wait": do_nothing},
}
"""What each variant replaces in vnodeslice_server.transport."""


class PauseMeter:
    """The meter starts at its first report, so that it adds nothing to the CPU time of a heartbeat."""

    def __init__(self) -> None:
        self._longest: float | None = None

    def report(self) -> None:
        if self._longest is None:
            self._probe(None)
        print("longest-pause", self._longest or 0, flush=True)
        self._longest = 0

    def _probe(self, previous: float | None) -> None:
        now = time.thread_time()
        if previous is not None:
            self._longest = max(self._longest, now - previous)
        asyncio.get_running_loop().call_later(PROBE_SECONDS, self._probe, now)


async def with_pause_meter(server) -> None:
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, PauseMeter().report)
    await server


if __name__ == "__main__":
    for target, replacement in VARIANTS[sys.argv.pop(1)].items():
        owner, _, name = f"vnodeslice_server.transport.{target}".rpartition(".")
        getattr(pkgutil.resolve_name(owner), name)  # Fail if the target has been renamed.
        setattr(pkgutil.resolve_name(owner), name, replacement)
    run = uvloop.run
    uvloop.run = lambda server: run(with_pause_meter(server))
    runpy.run_module("vnodeslice_server", run_name="__main__")
