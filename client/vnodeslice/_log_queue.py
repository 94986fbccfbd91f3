"""A bounded queue in front of standard output or standard error, and the thread that empties it.

The queue holds bytes and not log records. So filters and formatters still run on the thread that logs, and a
blocked write holds no lock of a handler or of a stream, which Python's exit would need.
"""

import logging
import os
import select
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress

log = logging.getLogger("vnodeslice")

STDOUT, STDERR = 1, 2
MAX_LINES = 50_000
MAX_BYTES = 8 << 20

_NAMES = {STDOUT: "standard output", STDERR: "standard error"}
_WRITE_BYTES = 64 << 10
_MAX_WAIT_SECONDS = 0.1
_MAX_WAIT_FRACTION = 0.1
_BLOCKED_SECONDS = 1.0
_MAX_DRAIN_SECONDS = 5.0


class LogQueue:
    """One queue serves one pipe, file or terminal, which both descriptors may refer to."""

    def __init__(self) -> None:
        self.dropped: Counter[int] = Counter()
        """The number of lines that were dropped, by file descriptor."""
        self._reset(may_end_at_once=False)
        self._start()
        os.register_at_fork(after_in_child=lambda: self._reset(may_end_at_once=True))

    def _reset(self, *, may_end_at_once: bool) -> None:
        """A forked child leaves the queued lines to its parent. It usually ends without calling `drain`."""
        self._may_end_at_once = may_end_at_once
        self._lock = threading.RLock()  # A signal handler or a finalizer may log in the middle of `put`.
        self._filled, self._emptied = threading.Condition(self._lock), threading.Condition(self._lock)
        self._thread: threading.Thread | None = None
        self._entries: deque[tuple[int, bytes]] = deque()
        self._writing = STDERR, b""
        self._lines = self._bytes = self._queued_count = self._written_count = 0
        self._idle, self._full = True, False
        self._unreported: Counter[int] = Counter()
        self._progressed_at = self._waited_at = time.monotonic()
        self._wait_left = _MAX_WAIT_SECONDS

    def put(self, fd: int, data: bytes, *, wait: bool) -> None:
        """Queue the data or drop it. With `wait`, give the thread a moment to write it.

        That moment saves the line that comes just before a crash, or before a call that keeps the GIL.
        """
        if sys.is_finalizing():  # The thread can no longer run, and may have ended with the lock held.
            with suppress(OSError):
                if select.select([], [fd], [], 0)[1]:
                    os.write(fd, data[: select.PIPE_BUF])
            return
        with self._lock:
            self._start()
            if not self._admit(fd, data) or threading.current_thread() is self._thread:
                return
            number = self._queued_count
            if self._may_end_at_once:
                self._wait(lambda: self._written_count >= number, _BLOCKED_SECONDS, _MAX_DRAIN_SECONDS)
            elif wait:
                self._wait_briefly(lambda: self._written_count >= number)

    def drain(self) -> bool:
        """Call this at the exit. It waits while the reader reads, and returns whether all was written."""
        with self._lock:
            self._may_end_at_once = True
            drained = self._wait(lambda: self._idle, _BLOCKED_SECONDS, _MAX_DRAIN_SECONDS)
            if not drained:
                for fd, data in (self._writing, *self._entries):
                    self._drop(fd, data)
        self._report()
        return drained

    def _start(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="vnodeslice-log", daemon=True)
            self._thread.start()

    def _admit(self, fd: int, data: bytes) -> bool:
        """A full queue takes nothing until it is half empty, so that the log has few gaps."""
        if not self._full and (self._lines >= MAX_LINES or self._bytes >= MAX_BYTES):
            self._full = True
            last_fd, last = self._entries[-1]
            if not last.endswith(b"\n"):
                self._append(last_fd, b"\n")
        if self._full:
            self._drop(fd, data)
        else:
            self._append(fd, data)
        return not self._full

    def _append(self, fd: int, data: bytes) -> None:
        self._entries.append((fd, data))
        self._count(data, 1)
        self._queued_count += 1
        if self._idle:
            self._idle, self._progressed_at = False, time.monotonic()
            self._filled.notify()

    def _count(self, data: bytes, sign: int) -> None:
        """One huge write counts as half of the queue, so that it does not cost the lines that follow it."""
        self._lines += sign * min(data.count(b"\n") or 1, MAX_LINES // 2)
        self._bytes += sign * min(len(data), MAX_BYTES // 2)

    def _drop(self, fd: int, data: bytes) -> None:
        lines = data.count(b"\n")
        self.dropped[fd] += lines
        self._unreported[fd] += lines

    def _wait_briefly(self, done: Callable[[], bool]) -> None:
        """A slow reader costs only a fraction of the time, and one that has stopped costs one wait."""
        began = time.monotonic()
        left = min(_MAX_WAIT_SECONDS, self._wait_left + (began - self._waited_at) * _MAX_WAIT_FRACTION)
        self._wait(done, _MAX_WAIT_SECONDS, left)
        self._waited_at = time.monotonic()
        self._wait_left = max(-_MAX_WAIT_SECONDS, left - (self._waited_at - began))

    def _wait(self, done: Callable[[], bool], without_progress: float, at_most: float) -> bool:
        end = time.monotonic() + at_most
        while not done():
            if (left := min(end, self._progressed_at + without_progress) - time.monotonic()) <= 0:
                return False
            self._emptied.wait(left)
        return True

    def _run(self) -> None:
        while True:
            with self._lock:
                while not self._entries:
                    self._idle = True
                    self._emptied.notify_all()
                    self._filled.wait_for(lambda: self._entries)
                count = self._take()
            fd, data = self._writing
            unwritten = self._write(fd, data)
            with self._lock:
                self._drop(fd, unwritten)
                self._writing = fd, b""
                self._written_count += count
                self._full &= self._lines > MAX_LINES // 2 or self._bytes > MAX_BYTES // 2
                self._emptied.notify_all()
            if not unwritten and not self._full:
                self._report()

    def _take(self) -> int:
        """Join the first entries for one write, because getting the GIL back after each would be slow."""
        fd, size, parts = self._entries[0][0], 0, []
        while self._entries and self._entries[0][0] == fd and size < _WRITE_BYTES:
            parts.append(data := self._entries.popleft()[1])
            self._count(data, -1)
            size += len(data)
        self._writing = fd, b"".join(parts)
        return len(parts)

    def _write(self, fd: int, data: bytes) -> bytes:
        """Return what could not be written, because the pipe is closed or the disk is full."""
        rest = memoryview(data)
        with suppress(OSError):
            while rest:
                try:
                    rest = rest[os.write(fd, rest[: 2 * _WRITE_BYTES]) :]
                except BlockingIOError:  # Any process that shares the pipe can make it non-blocking.
                    select.select([], [fd], [])
                self._progressed_at = time.monotonic()
        return bytes(rest)

    def _report(self) -> None:
        for fd, name in _NAMES.items():
            if lines := self._unreported.pop(fd, 0):
                with suppress(Exception):  # A user's filter or handler must not end the thread.
                    log.error("Dropped %d lines, because %s was blocked or could not be written", lines, name)
