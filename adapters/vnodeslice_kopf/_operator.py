"""The life of a sharded operator: it joins the ring after kopf has started, and leaves before kopf stops."""

import asyncio
import logging
import signal
import threading
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from vnodeslice import ConfigurationError, Member, Resource
from vnodeslice_kopf._writes import MAX_WRITES

log = logging.getLogger("vnodeslice.kopf")


class ShardedOperator:
    def __init__(self, member: Member, every_replica: Iterable[str]) -> None:
        if not isinstance(member, Member):
            raise TypeError(f"member must be a Member, not {member!r}")
        if isinstance(every_replica, str):
            raise TypeError(f"every_replica must be a list, such as [{every_replica!r}]")
        self.member = member
        self.every_replica = {Resource(name).name for name in every_replica}
        self.write_turns = asyncio.Semaphore(MAX_WRITES)
        self.working = asyncio.Event()  # No event is processed before this is set.
        self.indexed: Any = None  # kopf turns this on once its watches have started and filled the indexes.
        self.watching = asyncio.Event()  # This is set with `indexed`.
        self._task: asyncio.Task[None] | None = None
        self._error: Exception | None = None

    def fail(self, error: Exception) -> None:
        """Hand the objects over, and end the operator with this error."""
        if self._error is None and self._task is not None and not self._task.cancelling():
            self._error = error
            self._task.cancel()

    def start(
        self,
        prepared: Callable[[], Awaitable[None]],
        exists_for_kopf: Callable[[str], Awaitable[bool]],
        stop: Callable[[], Awaitable[object]] | None,
    ) -> asyncio.Task[None]:
        """Return a root task for kopf, which stops its other tasks and cleans up when this one ends."""

        async def serve() -> None:
            try:
                await self._serve(prepared, exists_for_kopf)
            finally:
                if self._error is not None:
                    raise self._error

        task = self._task = asyncio.create_task(serve(), name="vnodeslice member")

        def leave(why: str) -> None:
            log.info("The operator hands its objects over and stops, because %s", why)
            task.cancel()  # The member leaves gracefully, or at once if this is repeated.

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, leave, f"it received {number.name}")
        if stop is not None:
            waiter = asyncio.ensure_future(stop())
            waiter.add_done_callback(lambda _: None if waiter.cancelled() else leave("its stop flag is set"))
            task.add_done_callback(lambda _: waiter.cancel())
        return task

    async def _serve(
        self, prepared: Callable[[], Awaitable[None]], exists_for_kopf: Callable[[str], Awaitable[bool]]
    ) -> None:
        await prepared()
        async with self.member as member:
            members = f"/apis/loadbalance.k8s.io/v1/namespaces/{member.namespace}/members"
            while not member.leaving and not await exists_for_kopf(f"{members}/{(name := member.name)}"):
                if name == member.name and not member.leaving:
                    raise ConfigurationError(
                        f"kopf cannot find the Member {member.namespace}/{name}, so it has logged in to "
                        "another cluster than the ring's. Choose the cluster for both with KUBECONFIG"
                    )
            self.working.set()
            await member.wait()
