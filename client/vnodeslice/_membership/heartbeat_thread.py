"""The thread that renews the lease. It has its own event loop and connections, so no handler delays it."""

import asyncio
import threading
from collections.abc import Callable
from typing import Self

from vnodeslice._kube.connection import Connection
from vnodeslice._kube.credentials import Credentials
from vnodeslice._membership.actions import HeartbeatAction, StopHeartbeats
from vnodeslice._membership.heartbeat_sender import HeartbeatSender
from vnodeslice._membership.heartbeats import Gone, Renewed


class HeartbeatThread:
    """`on_answer` is called on the member's event loop, and the other callbacks on the heartbeat thread."""

    def __init__(
        self,
        credentials: Credentials,
        namespace: str,
        why_suspend: Callable[[float], str],
        on_renewed: Callable[[], None],
        on_answer: Callable[[Renewed | Gone], None],
    ) -> None:
        self._connection, self._for_hedges = Connection(credentials), Connection(credentials)
        self._sender = HeartbeatSender(
            self._connection, self._for_hedges, namespace, why_suspend, self._pass_on
        )
        self._on_renewed = on_renewed
        self._on_answer = on_answer
        self._member_loop = asyncio.get_running_loop()
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="vnodeslice-heartbeats", daemon=True)

    async def __aenter__(self) -> Self:
        self._thread.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        while self._thread.is_alive():
            await asyncio.sleep(0.005)

    def perform(self, action: HeartbeatAction) -> None:
        self._loop.call_soon_threadsafe(self._sender.perform, action)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        async with self._connection, self._for_hedges:
            await self._closing.wait()
            self._sender.perform(StopHeartbeats())

    def _pass_on(self, answer: Renewed | Gone) -> None:
        self._on_renewed()
        try:
            self._member_loop.call_soon_threadsafe(self._on_answer, answer)
        except RuntimeError:  # The member's event loop was closed while the member was running.
            self._sender.perform(StopHeartbeats())
