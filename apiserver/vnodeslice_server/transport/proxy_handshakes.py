"""Holds back those of kube-apiserver's TLS handshakes that it probably does not need. See ProxyPools."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from vnodeslice_server.transport.proxy_pools import ProxyPools

SERVICE_SUFFIX = b".svc"
"""kube-apiserver asks for the Service's name in its ClientHello. The kubelet's probes name no server."""
_AT_ONCE = 8
"""Without this limit, a backlog's handshakes would all have begun before the first was discarded."""
_MAX_TURN_SECONDS = 0.5
_PACE_SECONDS = 0.2
_POLL_SECONDS = 0.02


class _Queue:
    def __init__(self) -> None:
        self.head, self.running = asyncio.Lock(), asyncio.Semaphore(_AT_ONCE)


class ProxyHandshakes:
    """Each address has its own queue. The listener drops a connection that waits for too long."""

    def __init__(self, pools: ProxyPools) -> None:
        self._pools = pools
        self._queues: WeakValueDictionary[str, _Queue] = WeakValueDictionary()

    @asynccontextmanager
    async def turn(self, address: str) -> AsyncIterator[None]:
        loop, queue = asyncio.get_running_loop(), self._queues.setdefault(address, _Queue())
        async with queue.head:
            until = loop.time() + _PACE_SECONDS
            while loop.time() < until and self._pools.is_paced(address, loop.time()):
                await asyncio.sleep(_POLL_SECONDS)
            await queue.running.acquire()
        ended: asyncio.Future[None] = loop.create_future()
        ended.add_done_callback(lambda _: queue.running.release())
        timer = loop.call_later(_MAX_TURN_SECONDS, ended.cancel)
        try:
            yield
        finally:
            timer.cancel()
            ended.cancel()
