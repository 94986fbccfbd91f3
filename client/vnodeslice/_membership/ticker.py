"""Runs a member's periodic steps, and its background tasks, on the event loop."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from vnodeslice import _clock

T = TypeVar("T")
Step = Callable[[float], float | None]
"""A step is told the time, and may return the time by which it wants to run again."""


class Ticker:
    """A tick runs all steps in order. Only `call_soon` and `on_loop` may be called from other threads."""

    def __init__(self, period: float = _clock.TICK_SECONDS) -> None:
        self.period = period
        self.steps: list[Step] = []
        self.loop: asyncio.AbstractEventLoop | None = None
        self.stopped = False
        self._tasks: set[asyncio.Task[Any]] = set()
        self._ticked = asyncio.Event()
        self._timer: asyncio.Handle | None = None
        self._woken = False

    def start(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.wake()

    async def close(self) -> None:
        self.stop()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def stop(self) -> None:
        self.stopped = True
        if self._timer is not None:
            self._timer.cancel()
        self._ticked.set()

    def wake(self) -> None:
        """Tick soon. All calls in one iteration of the event loop cause one tick."""
        if self.loop is not None and not self._woken and not self.stopped:
            self._woken = True
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self.loop.call_soon(self._tick, self.loop)

    def on_loop(self) -> bool:
        try:
            return asyncio.get_running_loop() is self.loop
        except RuntimeError:
            return False

    def call_soon(self, call: Callable[[], object]) -> None:
        """Call it on the member's event loop, or at once if this is that loop or there is none yet."""
        if self.loop is None or self.on_loop():
            call()
        elif not self.stopped:
            self.loop.call_soon_threadsafe(call)

    def spawn(self, job: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that is cancelled when the member ends."""
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until the condition holds after a tick, or until the ticker has stopped."""
        while not condition() and not self.stopped:
            await self._ticked.wait()

    def _tick(self, loop: asyncio.AbstractEventLoop) -> None:
        self._woken = False
        self._timer = loop.call_later(self.period, self.wake)
        now = _clock.now()
        wanted = [time for step in self.steps if (time := step(now)) is not None]
        if not self._woken and wanted and min(wanted) < now + self.period:
            self._timer.cancel()
            self._timer = loop.call_later(max(0.001, min(wanted) - _clock.now()), self.wake)
        self._ticked.set()
        self._ticked.clear()
