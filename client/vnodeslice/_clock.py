"""The clock that deadlines go by: monotonic, and running on while the machine is suspended."""

import time

# macOS has no CLOCK_BOOTTIME, but there CLOCK_MONOTONIC counts suspension.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)

# Event loops' timers do not count suspension, so nothing that guards a deadline sleeps longer than this.
TICK_SECONDS = 0.5


def now() -> float:
    return time.clock_gettime(_CLOCK)
