"""Stands in for a Service whose endpoints stay ready, as that of a lost node does for most of a minute."""

import asyncio
import contextlib
import random
import ssl
from collections import Counter

from tests.support.links import HOST
from vnodeslice._api.kinds import GROUP, VERSION

_API_SERVICE = f"apiservice/{VERSION}.{GROUP}"


class Router:
    """While this is entered, kube-apiserver reaches the replicas on `ports` through it.

    It chooses a replica at random for each connection, as kube-proxy does. With `per_request` it chooses for
    each request, as kube-apiserver does under `--enable-aggregator-routing`. It has to end TLS for that.
    """

    def __init__(self, sandbox, ports, *, per_request):
        self.chosen = Counter()  # This counts the requests for each port.
        self._sandbox, self._ports, self._per_request = sandbox, ports, per_request
        self._connections = set()
        pki = sandbox.pki
        self._serving = ssl.create_default_context(
            ssl.Purpose.CLIENT_AUTH, cafile=pki.front_proxy_ca.certificate
        )
        self._serving.verify_mode = ssl.CERT_REQUIRED
        self._serving.load_cert_chain(pki.serving.certificate, pki.serving.key)
        self._calling = ssl.create_default_context(cafile=pki.serving_ca.certificate)
        self._calling.load_cert_chain(pki.front_proxy_client.certificate, pki.front_proxy_client.key)

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, HOST, 0, ssl=self._serving)
        await self._route_to(self._server.sockets[0].getsockname()[1])
        return self

    async def __aexit__(self, *_):
        try:
            await self._route_to(self._sandbox.process("balancer").port)
        finally:
            self._server.close()
            for task in self._connections:
                task.cancel()
            await asyncio.gather(*self._connections, return_exceptions=True)

    async def _route_to(self, port):
        patch = f'{{"spec": {{"service": {{"port": {port}}}}}}}'
        await asyncio.to_thread(self._sandbox.kubectl, "patch", _API_SERVICE, "--type=merge", "-p", patch)

    async def _serve(self, from_client, to_client):
        """HTTP/1.1 takes turns, so a client that speaks after an answer has begun a new request."""
        backends, port, answered = {}, random.choice(self._ports), asyncio.Event()
        answered.set()
        self._connections.add(task := asyncio.current_task())
        try:
            with contextlib.suppress(OSError, asyncio.CancelledError):
                while data := await from_client.read(1 << 16):
                    if answered.is_set():
                        answered.clear()
                        port = random.choice(self._ports) if self._per_request else port
                        self.chosen[port] += 1
                    if port not in backends:
                        queue = asyncio.Queue()
                        backends[port] = (
                            queue,
                            asyncio.create_task(self._relay(port, queue, to_client, answered)),
                        )
                    backends[port][0].put_nowait(data)
        finally:
            self._connections.remove(task)
            to_client.transport.abort()
            for _, relay in backends.values():
                relay.cancel()

    async def _relay(self, port, requests, to_client, answered):
        async def send():
            while True:
                to_replica.write(await requests.get())

        with contextlib.closing(to_client), contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            from_replica, to_replica = await asyncio.open_connection(HOST, port, ssl=self._calling)
            stack.callback(to_replica.transport.abort)
            stack.callback(asyncio.create_task(send()).cancel)
            while data := await from_replica.read(1 << 16):
                answered.set()
                to_client.write(data)
                await to_client.drain()
