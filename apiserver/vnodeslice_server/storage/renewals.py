"""Renews all leases on one stream to etcd, and finds another stream when that one stops answering.

A renewal hangs if its etcd member is lost, or has forwarded it to a leader that is lost, and every later one
hangs behind it. Waiting out a timeout at each member in turn would take longer than a ring's members have. So
the stream is kept, while new streams each try one renewal, and the first stream to answer gets them all.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple

from vnodeslice_server.storage.errors import Unavailable
from vnodeslice_server.storage.grpc_stream import GrpcStream, StreamEnded

_TICK_SECONDS = 0.1
"""Silence is counted in ticks, so that a slow event loop does not look like a lost etcd."""
_TICKS_TO_HEDGE = 4
_TICKS_BETWEEN_HEDGES = 2
_TIMEOUT_SECONDS = 4.5


class _Renewal(NamedTuple):
    lease: int
    asked_at: float
    result: asyncio.Future[int]


class _Stream(NamedTuple):
    """etcd answers a stream's requests in their order."""

    address: str
    grpc: GrpcStream
    unanswered: deque[_Renewal]


class Renewals:
    """A renewal is never answered by a request that was sent before it was asked for (see safety rule 4)."""

    def __init__(
        self,
        addresses: Callable[[], Sequence[str]],
        connect: Callable[[str], GrpcStream],
        request: Callable[[int], Any],
        metadata: Sequence[tuple[str, str]],
        on_moved: Callable[[str], None],
    ) -> None:
        """`on_moved` is given the address of a member that has answered in place of another."""
        self._addresses, self._connect, self._request = addresses, connect, request
        self._metadata, self._on_moved = metadata, on_moved
        self._waiting: dict[_Renewal, None] = {}
        self._streams: dict[asyncio.Task[None], _Stream] = {}
        self._current: _Stream | None = None
        self._to_try: deque[str] = deque()
        self._errors: list[tuple[str, str]] = []
        """The address and the error of each stream that has failed since the last answer."""
        self._silent_ticks = 0
        self._opened_at = -math.inf
        self._timer: asyncio.TimerHandle | None = None

    async def renew(self, lease: int) -> int:
        loop = asyncio.get_running_loop()
        renewal = _Renewal(lease, loop.time(), loop.create_future())
        self._waiting[renewal] = None
        if self._current is not None:
            self._send(self._current, renewal)
        # Each stream costs a TLS handshake, and an etcd without a leader ends it at once.
        elif not self._streams and loop.time() >= self._opened_at + _TICK_SECONDS:
            self._open()
        self._timer = self._timer or loop.call_later(_TICK_SECONDS, self._tick)
        try:
            return await renewal.result
        finally:
            self._waiting.pop(renewal, None)

    def reconnect(self) -> None:
        """End every stream. The renewals that are waiting are sent again on a new one."""
        for task in list(self._streams):
            self._end(task)
        self._to_try.clear()

    def close(self) -> None:
        self.reconnect()
        self._fail(list(self._waiting), "the connection to etcd was closed")

    def _tick(self) -> None:
        loop = asyncio.get_running_loop()
        too_old = loop.time() - _TIMEOUT_SECONDS
        # Ending a stream also bounds the renewals that it holds for callers who have gone.
        for task, stream in list(self._streams.items()):
            if stream.unanswered and stream.unanswered[0].asked_at <= too_old:
                self._end(task)
        if self._waiting and next(iter(self._waiting)).asked_at <= too_old:
            late = [renewal for renewal in self._waiting if renewal.asked_at <= too_old]
            self._fail(late, "etcd did not answer a lease renewal in time")
        self._timer = loop.call_later(_TICK_SECONDS, self._tick) if self._waiting else None
        self._silent_ticks = self._silent_ticks + 1 if self._waiting else 0
        hedge = self._silent_ticks >= _TICKS_TO_HEDGE and self._silent_ticks % _TICKS_BETWEEN_HEDGES == 0
        if self._waiting and (hedge or not self._streams):
            self._open()

    def _open(self) -> None:
        if not self._to_try:
            silent = self._current.address if self._current else ""
            self._to_try.extend(sorted(self._addresses(), key=lambda address: address == silent))
        address = self._to_try.popleft()
        stream = _Stream(address, self._connect(address), deque())
        self._send(stream, next(reversed(self._waiting)))
        self._streams[asyncio.create_task(self._read(stream))] = stream
        self._opened_at = asyncio.get_running_loop().time()

    def _send(self, stream: _Stream, renewal: _Renewal) -> None:
        stream.unanswered.append(renewal)
        stream.grpc.send(self._request(renewal.lease))

    async def _read(self, stream: _Stream) -> None:
        task, why = asyncio.current_task(), "it answered the lease renewals out of order"
        try:
            async with aclosing(stream.grpc.responses(self._metadata)) as responses:
                async for response in responses:
                    expected = stream.unanswered[0].lease if stream.unanswered else None
                    if task not in self._streams or expected != response.ID:
                        break
                    self._answered(stream, max(response.TTL, 0))
        except StreamEnded as error:
            why = str(error)
        if task in self._streams:
            self._forget(task)
            self._errors.append((stream.address, why))
            addresses = set(self._addresses())
            if len(self._errors) > len(addresses) and addresses <= {each for each, _ in self._errors}:
                self._fail(list(self._waiting), f"etcd at {stream.address}: {why}")

    def _answered(self, stream: _Stream, seconds: int) -> None:
        renewal = stream.unanswered.popleft()
        self._waiting.pop(renewal, None)
        if not renewal.result.done():
            renewal.result.set_result(seconds)
        self._silent_ticks = 0
        self._errors.clear()
        self._to_try.clear()
        for task in [task for task, other in self._streams.items() if other is not stream]:
            self._end(task)
        if stream is not self._current:
            self._current = stream
            for waiting in self._waiting:
                self._send(stream, waiting)
            self._on_moved(stream.address)

    def _fail(self, renewals: list[_Renewal], why: str) -> None:
        self._errors.clear()
        for renewal in renewals:
            del self._waiting[renewal]
            if not renewal.result.done():
                renewal.result.set_exception(Unavailable(why))

    def _end(self, task: asyncio.Task[None]) -> None:
        self._forget(task)
        task.cancel()

    def _forget(self, task: asyncio.Task[None]) -> None:
        if self._streams.pop(task) is self._current:
            self._current = None
