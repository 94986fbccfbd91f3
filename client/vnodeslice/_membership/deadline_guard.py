"""The thread that ends the process if work outlasts the deadline; see safety rule 4.

The thread does nothing else, and does not even log: whatever blocks heartbeats may block a log handler too.
"""

import logging
import os
import threading
from typing import NoReturn

from vnodeslice import _clock
from vnodeslice._membership.gate import Gate

log = logging.getLogger("vnodeslice")

EXIT_OVERDUE = 70


class DeadlineGuard:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="vnodeslice-deadline", daemon=True).start()

    def stop_if_idle(self) -> None:
        """If work still runs, as after a repeated cancellation, the guard stays on."""
        if not self._gate.working:
            self._stopped.set()

    def _run(self) -> None:
        gate = self._gate
        while not self._stopped.is_set():
            now = _clock.now()
            if gate.must_exit(now):
                end_process()
            ahead = [at - now for at in (gate.lease.deadline, gate.give_up_at) if at > now]
            self._stopped.wait(min([_clock.TICK_SECONDS, *ahead]))


def end_process() -> NoReturn:
    message = (
        "Ending the process: a handler is still running, and its slice may soon be another member's. "
        "Handlers must let cancellation through, and plain functions must call check() every so often"
    )
    # The message is logged from another thread, because the stuck handler may hold the logger's lock.
    logger = threading.Thread(target=log.critical, args=(message,), daemon=True)
    try:
        logger.start()
        logger.join(0.1)
    finally:
        os._exit(EXIT_OVERDUE)
