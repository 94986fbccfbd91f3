"""Keeps a child that a handler forks, as `multiprocessing` does, from disturbing its parent.

The child inherits the event loop's signal handlers and the socket through which they wake the loop. A SIGTERM
for the child would otherwise reach the parent's loop, and would not end the child.
"""

import concurrent.futures.thread
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

_DEFAULTS: dict[int, Any] = {signal.SIGTERM: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}

_members: list[None] = []  # This has one item for each member that is running.
_forking = threading.local()


@contextmanager
def detaching_children() -> Iterator[None]:
    _members.append(None)
    try:
        yield
    finally:
        del _members[-1:]


def end_child(error: BaseException | None) -> NoReturn:
    """End a forked child that returns or raises out of a handler. It would go on as a copy of the member."""
    code = error.code if isinstance(error, SystemExit) else error
    try:
        if error is not None and not isinstance(code, int | None):
            traceback.print_exception(error)
        sys.stdout.flush()
    finally:
        os._exit(code if isinstance(code, int) else int(code is not None))


def _block_signals() -> None:
    """A signal for the child can arrive before the child has run any code, so it must wait until then."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _DEFAULTS) if _members else None


def _unblock_signals() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _detach_child() -> None:
    if _members:
        _members.clear()
        # Python 3.11 has the child join its parent's pool threads, itself included, and so exit with 1.
        getattr(concurrent.futures.thread, "_threads_queues", {}).clear()
        signal.set_wakeup_fd(-1)
        for number, default in _DEFAULTS.items():
            if (getattr(signal.getsignal(number), "__module__", None) or "").startswith(
                ("asyncio", "uvloop")
            ):
                signal.signal(number, default)
    _unblock_signals()


os.register_at_fork(before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_detach_child)
