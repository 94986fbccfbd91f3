"""Decides when a request may be parsed, so that heartbeats and probes get through an overload."""

import asyncio
import re
from collections.abc import Callable

from vnodeslice_server.transport.loop_rate_limiter import LoopRateLimiter

_HEARTBEATS_PER_ITERATION, _PROBES_PER_ITERATION, _OTHERS_PER_ITERATION = 48, 4, 16
_HEARTBEAT = re.compile(rb"POST [^ ]{0,256}/heartbeats[ ?]")
_PROBE = re.compile(rb"GET /(livez|readyz|healthz|apis/[^ /]{1,64}/v1)[ ?]")
"""The kubelet's probes and kube-apiserver's check of the APIService. If they fail, no heartbeat arrives."""
_BATCH_SECONDS, _BATCH_FROM_CONNECTIONS = 0.025, 1_000
"""A heartbeat that is served alone finds the CPU's caches cold, and costs more both here and in etcd."""


def is_heartbeat(first_bytes: bytes) -> bool:
    return bool(_HEARTBEAT.match(first_bytes))


class Batcher:
    """Holds callers for up to `seconds`, and then releases them all together."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._released: asyncio.Event | None = None

    async def wait(self) -> None:
        if self._released is None or self._released.is_set():
            self._released = asyncio.Event()
            asyncio.get_running_loop().call_later(self._seconds, self._released.set)
        await self._released.wait()


class RequestAdmission:
    """Queues requests by their first bytes. Flow control cannot do this, since it sees only parsed ones."""

    def __init__(self, count_connections: Callable[[], int]) -> None:
        self._count_connections = count_connections
        self._batcher = Batcher(_BATCH_SECONDS)
        self._heartbeats = LoopRateLimiter(_HEARTBEATS_PER_ITERATION)
        self._probes = LoopRateLimiter(_PROBES_PER_ITERATION)
        self._others = LoopRateLimiter(_OTHERS_PER_ITERATION, yields_to=self._heartbeats)

    async def admit(self, first_bytes: bytes) -> None:
        if not is_heartbeat(first_bytes):
            await (self._probes if _PROBE.match(first_bytes) else self._others).acquire()
            return
        if self._count_connections() >= _BATCH_FROM_CONNECTIONS:
            await self._batcher.wait()
        await self._heartbeats.acquire()
