"""How long a watch lasts, and how long it waits before it reconnects."""

import math
from collections.abc import Callable
from random import Random
from typing import NamedTuple

_STABLE_SECONDS = 10.0
_FIRST_SHARES, _LATER_SHARES = (1 / 3, 1.0), (0.0, 0.25)
RECONNECT_POLL_SECONDS = 1.0


class WatchTiming(NamedTuple):
    timeout_seconds: float
    max_reconnect_delay: float = 0.0
    relist: bool = False  # Whether a watch that ends is followed by a new list instead of being resumed.
    may_reconnect: Callable[[float], bool] = lambda now: True  # A watch that has ended waits for this.


class ReconnectDelay:
    """Spreads out the reconnection of broken watches.

    After one long delay, a watch gets only short delays until it has been open for 10 s again.
    """

    def __init__(self, timing: WatchTiming, rng: Random) -> None:
        self._longest, self._rng = timing.max_reconnect_delay, rng
        self._delayed = False
        self._opened_at = math.inf

    def opened(self, now: float) -> None:
        self._opened_at = min(self._opened_at, now)

    def after(self, began: float, timeout: float, now: float) -> float:
        """Return how long to wait after a watch request that began at `began` and has just ended.

        A watch that reached its timeout reconnects at once. So does one that went silent, because it may
        have missed many events. The 2 s of tolerance allow for the timeout being sent in whole seconds.
        """
        recently_delayed = self._delayed and now - self._opened_at < _STABLE_SECONDS
        self._opened_at, self._delayed = math.inf, now - began < timeout - 2.0
        if not self._delayed:
            return 0.0
        least, most = _LATER_SHARES if recently_delayed else _FIRST_SHARES
        return self._longest * self._rng.uniform(least, most)
