"""When the owner of a slice that is draining only for balance stops admitting work, so that it can move.

Such a slice is released only at a moment when none of its work runs. To get one, the owner pauses admission
briefly. If some work outlasts the pause, the other keys are served again until that work has ended, and the
next pause may be twice as long. No pause begins while work runs that is already older than a pause would be.
"""

import math
from collections.abc import Hashable, Mapping

FIRST_PAUSE_SECONDS = 0.5
MAX_PAUSE_SECONDS = 8.0


class DeferredMove:
    def __init__(self) -> None:
        self.pause_ends_at = math.inf
        self._pause_seconds = FIRST_PAUSE_SECONDS
        self.waiting_for: list[Hashable] = []  # No pause begins until this work has ended.
        self.blocked = False
        """Some of that work will not stop early, so there is no use yet in asking other work to stop."""

    @property
    def paused(self) -> bool:
        return self.pause_ends_at < math.inf

    def update(self, running: Mapping[Hashable, float], now: float) -> None:
        """`running` gives the time at which each of the slice's holds began."""
        if now >= self.pause_ends_at:
            self._wait_for(list(running))
        self.waiting_for = [work for work in self.waiting_for if work in running]
        if self.paused or self.waiting_for:
            return
        if slow := [work for work, began in running.items() if now - began > self._pause_seconds]:
            self._wait_for(slow)
        else:
            self.pause_ends_at = now + self._pause_seconds

    def _wait_for(self, work: list[Hashable]) -> None:
        self.pause_ends_at, self.waiting_for = math.inf, work
        self._pause_seconds = min(2 * self._pause_seconds, MAX_PAUSE_SECONDS)
