"""Linux timers that act while Python cannot run, because some thread holds the GIL.

A timer that sends SIGKILL would be simpler, but process 1 of a container ignores that signal when it comes
from inside. So the C library starts a thread at the timer's expiry, and that thread calls `_exit`.
"""

import ctypes
import math
import os
import threading
import time
from functools import cache
from typing import Self

_SIGEV_THREAD, _SIGEV_THREAD_ID = 2, 4
_TIMER_ABSTIME = 1

_Itimerspec = ctypes.c_long * 4  # These are the seconds and nanoseconds of the interval and of the expiry.


class _Target(ctypes.Union):
    _fields_ = (("function", ctypes.c_void_p), ("thread", ctypes.c_int))


class _Sigevent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("target", _Target),
        ("attributes", ctypes.c_void_p),
        ("padding", ctypes.c_char * 64),
    )


@cache
def _libc() -> ctypes.PyDLL:
    """A PyDLL keeps the GIL during a call. Getting it back could take seconds among busy threads."""
    return ctypes.PyDLL("librt.so.1", use_errno=True)


class KernelTimer:
    """A one-shot timer on the clock of `_clock.now`. A forked child does not inherit it.

    Only one thread at a time may call it.
    """

    def __init__(self, event: _Sigevent) -> None:
        self._id = ctypes.c_void_p()
        self._spec, self._settime = _Itimerspec(), _libc().timer_settime
        _check(_libc().timer_create(time.CLOCK_BOOTTIME, ctypes.byref(event), ctypes.byref(self._id)))

    @classmethod
    def exiting(cls, status: int) -> Self:
        function = ctypes.cast(_libc()["_exit"], ctypes.c_void_p)
        return cls(_Sigevent(value=status, notify=_SIGEV_THREAD, target=_Target(function=function)))

    @classmethod
    def signalling_this_thread(cls, number: int) -> Self:
        target = _Target(thread=threading.get_native_id())
        return cls(_Sigevent(signal=number, notify=_SIGEV_THREAD_ID, target=target))

    def set(self, at: float) -> None:
        """Expire at that time, or at once if it has passed. Infinity disarms the timer."""
        spec = self._spec
        spec[2], spec[3] = (0, 0) if at == math.inf else divmod(int(max(at, 1.0) * 1e9), 10**9)
        _check(self._settime(self._id, _TIMER_ABSTIME, spec, None))

    def delete(self) -> None:
        _check(_libc().timer_delete(self._id))


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
