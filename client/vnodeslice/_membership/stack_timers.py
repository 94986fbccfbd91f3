"""Has each thread that runs the users' code write its stack to stderr at a given time, without the GIL.

Each thread is interrupted by a signal of its own, and writes only its own stack. Reading the stack of another
thread while that one runs can crash the process.
"""

import faulthandler
import math
import os
import signal
import stat
import threading
from contextlib import suppress
from functools import cache

from vnodeslice._membership.kernel_timer import KernelTimer

_SIGNAL_BELOW_RTMAX = 3
_MAX_SPARE_TIMERS = 64
_APART_SECONDS = 0.002  # The threads take turns, so that their lines do not mix.


@cache
def _stderr() -> int:
    """A full pipe must not block the interrupted thread, so the pipe is opened again as non-blocking."""
    with suppress(OSError):
        if stat.S_ISFIFO(os.fstat(2).st_mode):
            return os.open("/proc/self/fd/2", os.O_WRONLY | os.O_NONBLOCK)
    return 2


class StackTimers:
    """Only one thread at a time may call it."""

    def __init__(self) -> None:
        self._signal = signal.SIGRTMAX - _SIGNAL_BELOW_RTMAX
        self._timers: dict[int, KernelTimer] = {}
        self._spare: dict[threading.Thread, KernelTimer] = {}  # Making a timer costs more than setting one.
        self._at = math.inf
        faulthandler.register(self._signal, file=_stderr(), all_threads=False)

    def add_this_thread(self) -> None:
        with suppress(OSError):  # The stacks are only a help, so work goes on if no timer is left.
            timer = self._spare.pop(threading.current_thread(), None)
            timer = self._timers[threading.get_ident()] = timer or KernelTimer.signalling_this_thread(
                self._signal
            )
            timer.set(self._at + _APART_SECONDS * (len(self._timers) - 1))

    def remove_this_thread(self) -> None:
        if (timer := self._timers.pop(threading.get_ident(), None)) is not None:
            timer.set(math.inf)
            self._spare[threading.current_thread()] = timer
            if len(self._spare) > _MAX_SPARE_TIMERS:
                self._spare.pop(next(iter(self._spare))).delete()

    def set(self, at: float) -> None:
        """Infinity disarms the timers."""
        self._at = at
        for index, timer in enumerate(self._timers.values()):
            timer.set(at + _APART_SECONDS * index)

    def close(self) -> None:
        for timer in (*self._timers.values(), *self._spare.values()):
            timer.delete()
        self._timers, self._spare = {}, {}
