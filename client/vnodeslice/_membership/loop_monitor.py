"""Logs when the member's event loop is blocked, with the stack of its thread, and when it runs again."""

import logging
import math
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath

from vnodeslice import _clock
from vnodeslice._membership import deadline_guard
from vnodeslice._membership.stack_timers import StackTimers

log = logging.getLogger("vnodeslice")

BLOCKED_SECONDS = 3.0
_GIL_HELD_SECONDS = 5.0
_REPEAT_SECONDS = 30.0
_MAX_FRAMES = 20


class LoopMonitor:
    """The event loop calls `tick`, at least every `_clock.TICK_SECONDS`. A thread notices if it does not."""

    def __init__(self, blocking_key: Callable[[], str]) -> None:
        self.blocked_seconds = 0.0
        """The total length of the blocks that have ended."""
        self._blocking_key = blocking_key
        self._loop_thread = 0
        self._ticked_at = math.inf

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enter this on the event loop."""
        self._loop_thread, self._ticked_at = threading.get_ident(), _clock.now()
        stopped, stack_timer = threading.Event(), None
        if deadline_guard.USE_KERNEL_TIMERS:
            stack_timer = StackTimers()
            stack_timer.add_this_thread()
        threading.Thread(
            target=self._watch, args=(stopped, stack_timer), name="vnodeslice-loop-monitor", daemon=True
        ).start()
        try:
            yield
        finally:
            stopped.set()

    def tick(self, now: float) -> None:
        seconds, self._ticked_at = now - self._ticked_at, now
        if seconds >= BLOCKED_SECONDS:
            self.blocked_seconds += seconds
            log.warning("The event loop runs again, after %.0f s", seconds)

    def culprit(self) -> str:
        """Say what the event loop is doing, as the end of a sentence. Any thread may call this."""
        places = [f", in {name} at {PurePath(file).name}:{line}" for file, line, name in self._stack()]
        return self._by_key() + "".join(places[-1:])

    def _watch(self, stopped: threading.Event, stack_timer: StackTimers | None) -> None:
        logged_for, logged_at = None, 0.0
        while not stopped.is_set():
            now, since = _clock.now(), self._ticked_at
            if now - since >= BLOCKED_SECONDS and (since != logged_for or now - logged_at >= _REPEAT_SECONDS):
                logged_for, logged_at = since, now
                self._log_stack(now - since)
            if stack_timer is not None:
                # This expires only if C code keeps the GIL, so that this thread cannot log anything.
                stack_timer.set(_clock.now() + _GIL_HELD_SECONDS)
            stopped.wait(_clock.TICK_SECONDS)
        if stack_timer is not None:
            stack_timer.close()

    def _log_stack(self, seconds: float) -> None:
        stack = "".join(f'\n  File "{file}", line {line}, in {name}' for file, line, name in self._stack())
        log.error(
            "The event loop is blocked, so no key is served. It has been for %.0f s%s. Its thread is at:%s",
            *(seconds, self._by_key(), stack),
        )

    def _by_key(self) -> str:
        return f", by the work on {key!r}" if (key := self._blocking_key()) else ""

    def _stack(self) -> list[tuple[str, int, str]]:
        """This thread holds the GIL, so the other thread's frames are safe to read."""
        innermost = sys._current_frames().get(self._loop_thread)
        frames = list(traceback.walk_stack(innermost))[:_MAX_FRAMES] if innermost else []
        return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in reversed(frames)]
