"""Puts a LogQueue behind the streams that the process logs to, for the rest of the process's life."""

import atexit
import io
import logging
import os
import sys
import threading
from contextlib import suppress
from typing import Any, TextIO

from vnodeslice._log_queue import STDERR, STDOUT, LogQueue

_lock = threading.Lock()
_queues: dict[int, LogQueue] = {}
_replacements: dict[TextIO, TextIO] = {}
"""This also keeps each original stream alive, since collecting it could close its file descriptor."""


class _QueuedFile(io.RawIOBase):
    def __init__(self, fd: int, name: str, wait: bool) -> None:
        self.name, self.mode = name, "wb"
        self._fd, self._queue, self._wait = fd, _queue_for(fd), wait

    def write(self, data: Any) -> int:
        if data := bytes(data):
            self._queue.put(self._fd, data, wait=self._wait)
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def isatty(self) -> bool:
        return os.isatty(self._fd)


def queued(stream: TextIO, *, wait: bool = True) -> TextIO:
    """Return a replacement for standard output or error that never blocks, or any other stream as it is."""
    if (fd := _standard_fd(stream)) is None:
        return stream
    with _lock:
        if stream not in _replacements:
            with suppress(OSError):
                stream.flush()
            file: Any = _QueuedFile(fd, stream.name, wait)
            _replacements[stream] = io.TextIOWrapper(file, stream.encoding, stream.errors, write_through=True)
        return _replacements[stream]


def queue_log_streams() -> None:
    """Queue `sys.stderr`, and each StreamHandler that writes to standard output or error.

    Warnings and uncaught exceptions go to `sys.stderr`. Standard output may carry data, which must not be
    dropped, so it is queued only if a handler logs to it.
    """
    sys.stderr = queued(sys.stderr)
    for logger in (logging.root, *list(logging.root.manager.loggerDict.values())):
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler):
                _queue_handler(handler)


def dropped_lines(fd: int) -> int:
    return _queues[fd].dropped[fd] if fd in _queues else 0


def _queue_handler(handler: "logging.StreamHandler[Any]") -> None:
    stream: Any = vars(handler).get("stream")  # In some handlers it is a property that cannot be set.
    if (replacement := queued(stream)) is not stream:
        handler.stream = replacement  # `setStream` would wait for the handler's lock.
        if stream is sys.stdout:
            sys.stdout = replacement


def _standard_fd(stream: TextIO) -> int | None:
    with suppress(OSError, ValueError):  # The stream is closed, or is not a file.
        if type(stream) is io.TextIOWrapper and not isinstance(stream.buffer, _QueuedFile):
            return fd if (fd := stream.fileno()) in (STDOUT, STDERR) else None
    return None


def _queue_for(fd: int) -> LogQueue:
    """After `2>&1` both descriptors share a queue. Two threads would write into each other's lines."""
    if fd not in _queues:
        shared = [queue for other, queue in _queues.items() if os.path.sameopenfile(fd, other)]
        _queues[fd] = shared[0] if shared else LogQueue()
    return _queues[fd]


@atexit.register
def _drain() -> None:
    """Standard output is first, so that standard error can say what it has lost."""
    for fd, queue in sorted(_queues.items()):
        if not queue.drain():
            # Python writes its last messages to the original streams, which would block the exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
