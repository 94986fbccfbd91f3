"""Stands in for a Service in the sandbox: spreads TCP connections over the replicas that are ready.

Run as `python -m vnodeslice_tools._tcp_balancer PORT...`, with the listening socket as standard input.
"""

import asyncio
import contextlib
import functools
import itertools
import socket
import ssl
import sys
from typing import cast

import uvloop

_HOST = "127.0.0.1"
_PROBE_PERIOD_SECONDS = 1
_PROBE_TIMEOUT_SECONDS = 3
_CONNECT_TIMEOUT_SECONDS = 3


class _ProxySide(asyncio.Protocol):
    """One side of a proxied connection. It stops reading while the other side cannot write."""

    def __init__(self, other: asyncio.Transport) -> None:
        self._other = other

    def data_received(self, data: bytes) -> None:
        if not self._other.is_closing():
            self._other.write(data)

    def pause_writing(self) -> None:
        self._other.pause_reading()

    def resume_writing(self) -> None:
        self._other.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._other.close()


class _ClientSide(_ProxySide):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # In TLS the client speaks first, so the replica has sent nothing yet.
        if self._other.is_closing():
            transport.close()
        else:
            self._other.set_protocol(_ProxySide(cast(asyncio.Transport, transport)))


class _Balancer:
    def __init__(self, ports: list[int]) -> None:
        self._ports = ports
        self._ready: set[int] = set()
        self._round_robin = itertools.count()

    async def serve(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        async with asyncio.TaskGroup() as tasks:
            for port in self._ports:
                tasks.create_task(self._probe(port))
            while True:
                try:
                    client, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError as error:
                    print(f"cannot accept: {error}", flush=True)
                    await asyncio.sleep(0.1)
                else:
                    tasks.create_task(self._proxy(client))

    def _candidates(self) -> list[int]:
        """Return the ready replicas round-robin, then the others, which may have recovered since a probe."""
        ready = sorted(self._ready)
        first = next(self._round_robin) % len(ready) if ready else 0
        return ready[first:] + ready[:first] + [port for port in self._ports if port not in self._ready]

    async def _proxy(self, client: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        for port in self._candidates():
            try:
                async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
                    replica, _ = await loop.create_connection(asyncio.Protocol, _HOST, port)
            except OSError:
                continue
            try:
                await loop.connect_accepted_socket(functools.partial(_ClientSide, replica), client)
            except OSError:
                replica.close()
                break
            return
        client.close()

    async def _probe(self, port: int) -> None:
        # Like a kubelet probe, this sends no credentials and does not verify the certificate.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        while True:
            ready = False
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
                    reader, writer = await asyncio.open_connection(_HOST, port, ssl=context)
                    with contextlib.closing(writer):
                        writer.write(b"GET /readyz HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
                        ready = (await reader.read(4096)).startswith(b"HTTP/1.1 200")
            if ready != (port in self._ready):
                self._ready ^= {port}
                print(f"port {port} is {'ready' if ready else 'not ready'}", flush=True)
            await asyncio.sleep(_PROBE_PERIOD_SECONDS)


if __name__ == "__main__":
    uvloop.run(_Balancer([int(port) for port in sys.argv[1:]]).serve(socket.socket(fileno=0)))
