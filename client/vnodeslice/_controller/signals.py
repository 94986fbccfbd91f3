"""SIGTERM and SIGINT, shared by all the controllers that a process serves."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_callbacks: list[Callable[[str, bool], None]] = []
_previous: dict[int, Any] = {}
_received = 0


@contextmanager
def on_termination(callback: Callable[[str, bool], None]) -> Iterator[None]:
    """Call back on the event loop, with the signal's name and whether it is a repeat.

    Off the main thread, do nothing.
    """
    global _received  # noqa: PLW0603 - signal handlers belong to the process
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    loop = asyncio.get_running_loop()
    if not _callbacks:
        _received = 0
        for number in _SIGNALS:
            _previous[number] = signal.getsignal(number)
            loop.add_signal_handler(number, _handle, number)
    _callbacks.append(callback)
    try:
        yield
    finally:
        _callbacks.remove(callback)
        if not _callbacks:
            for number in _SIGNALS:
                loop.remove_signal_handler(number)
                if (previous := _previous.pop(number)) is not None:
                    signal.signal(number, previous)


def _handle(number: signal.Signals) -> None:
    global _received  # noqa: PLW0603
    _received += 1
    for callback in list(_callbacks):
        callback(number.name, _received > 1)


os.register_at_fork(after_in_child=_callbacks.clear)
