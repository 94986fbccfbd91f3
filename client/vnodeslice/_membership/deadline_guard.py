"""Ends the process if the users' code still runs at the deadline; see safety rule 4.

Only code that has really begun counts, so nothing that merely waits in one of our queues can cause an exit.
On Linux a kernel timer does the exit, and needs no GIL. A thread stands by in case that timer's thread cannot
be started, and on other systems. The exit itself logs nothing, since a log handler can block: another thread
names the keys and stacks beforehand.
"""

import logging
import math
import os
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from vnodeslice import _clock
from vnodeslice._membership.gate import Gate
from vnodeslice._membership.kernel_timer import KernelTimer
from vnodeslice._membership.running_work import RunningWork, describe
from vnodeslice._membership.stack_timers import StackTimers

log = logging.getLogger("vnodeslice")

EXIT_OVERDUE = 70
USE_KERNEL_TIMERS = sys.platform == "linux"

# These are fractions of the time between telling work to stop and the exit.
_WARN_AFTER = 0.2
_DUMP_STACKS_AFTER = 0.75
_STARVED_SECONDS = 0.25


class DeadlineGuard:
    """Any thread may call `begin`, `end` and `update`."""

    def __init__(self, gate: Gate) -> None:
        self.more_work_follows = False
        """Reconciles are starting back to back, so the timers stay set. Call `update` on clearing this."""
        self._gate = gate
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._running: dict[RunningWork, None] = {}
        self._exit_timer: KernelTimer | None = None
        self._stacks: StackTimers | None = None
        self._armed_for = math.inf
        self._warned_for = math.inf
        self._stopped = threading.Event()
        gate.on_shut_down = self.update

    def start(self) -> None:
        self._pid = os.getpid()
        if USE_KERNEL_TIMERS:
            try:
                self._exit_timer = KernelTimer.exiting(EXIT_OVERDUE)
                self._stacks = StackTimers()
                self._stacks.add_this_thread()  # This is the event loop's thread.
            except OSError as error:
                log.error(
                    "Cannot create a kernel timer, so the exit at the deadline needs the GIL: %s", error
                )
        for name, step in (("deadline", self._exit_if_overdue), ("overdue-work", self._warn_if_overdue)):
            threading.Thread(
                target=self._repeat, args=(step,), name=f"vnodeslice-{name}", daemon=True
            ).start()

    def stop_if_idle(self) -> None:
        """If work still runs, as after a repeated cancellation, the guard stays on."""
        if not self._gate.working:
            self._stopped.set()
            with self._lock:
                if self._exit_timer is not None and self._stacks is not None:
                    self._exit_timer.delete()
                    self._stacks.close()
                self._exit_timer = self._stacks = None

    def begin(self, work: RunningWork) -> None:
        """Call `end` afterwards, even if this raises."""
        self._running[work] = None
        self.update()
        if work.task is None:
            self._with_stacks(StackTimers.add_this_thread)

    def end(self, work: RunningWork) -> None:
        del self._running[work]
        if work.task is None:
            self._with_stacks(StackTimers.remove_this_thread)
        if not self.more_work_follows:
            self.update()

    def update(self) -> None:
        """Set the timers. Call this after each renewal of the lease."""
        if os.getpid() != self._pid:  # In a forked child the timers' ids mean nothing.
            return
        with self._lock:
            exit_at = self._gate.exit_at if self._running else math.inf
            if self._exit_timer is not None and self._stacks is not None and exit_at != self._armed_for:
                self._exit_timer.set(exit_at)
                self._stacks.set(self._part_way(_DUMP_STACKS_AFTER) if exit_at < math.inf else math.inf)
                self._armed_for = exit_at

    def blocking_key(self) -> str:
        """The key whose work is running on the event loop at this moment, or ""."""
        return next((work.key for work in list(self._running) if work.occupies_loop), "")

    def _with_stacks(self, call: Callable[[StackTimers], None]) -> None:
        if os.getpid() == self._pid:
            with self._lock:
                if self._stacks is not None:
                    call(self._stacks)

    def _part_way(self, fraction: float) -> float:
        gate = self._gate
        told_at = gate.lease.stop_at if gate.lease.deadline <= gate.give_up_at else gate.cancel_all_at
        return told_at + fraction * (gate.exit_at - told_at)

    def _repeat(self, step: Callable[[float, float], float]) -> None:
        """Call a step with the time and with how late it is. The step returns when to call it again."""
        due = _clock.now()
        while not self._stopped.is_set():
            now = _clock.now()
            wanted = step(now, now - due)
            due = wanted if now < wanted < now + _clock.TICK_SECONDS else now + _clock.TICK_SECONDS
            self._stopped.wait(due - now)

    def _exit_if_overdue(self, now: float, late: float) -> float:
        if self._running and now >= self._gate.exit_at:
            end_process()
        return self._gate.exit_at

    def _warn_if_overdue(self, now: float, late: float) -> float:
        """A thread that has to queue for the GIL warns early, as it may not get another turn."""
        exit_at, warn_at = self._gate.exit_at, self._part_way(-1 if late > _STARVED_SECONDS else _WARN_AFTER)
        if now >= warn_at and exit_at != self._warned_for and (running := list(self._running)):
            self._warned_for = exit_at
            cause = (
                "the shutdown timeout ends" if exit_at == self._gate.give_up_at else "its lease may expire"
            )
            log.critical(
                "Work has not stopped. Unless it does within %.1f s, when %s, the process exits with status "
                "%d. Handlers must let cancellation through, and plain functions must call check() every so "
                "often. %s",
                *(max(0.0, exit_at - now), cause, EXIT_OVERDUE, describe(running)),
            )
            with self._lock:
                if self._stacks is not None and self._armed_for == exit_at:
                    self._stacks.set(math.inf)
        return warn_at


def end_process() -> NoReturn:
    os._exit(EXIT_OVERDUE)
