"""The clock for deadlines. It is monotonic, and keeps running while the machine is suspended."""

import time

# macOS has no CLOCK_BOOTTIME, but there CLOCK_MONOTONIC counts suspension.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)

# An event loop's timers ignore suspension, so code that guards a deadline never sleeps longer than this.
TICK_SECONDS = 0.5


def now() -> float:
    return time.clock_gettime(_CLOCK)
