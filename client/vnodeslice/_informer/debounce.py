"""Waits for a pause in a burst of slice events, so that one list serves a whole rebalancing plan."""

import math


class Debounce:
    def __init__(self, quiet: float, most: float) -> None:
        self._quiet, self._most = quiet, most
        self._first = self.ends_at = -math.inf

    def note(self, now: float, *, first: bool) -> None:
        if first:
            self._first = now
        self.ends_at = min(now + self._quiet, self._first + self._most)

    def expect(self, now: float, *, more: bool) -> None:
        self.ends_at = self._first + self._most if more else min(self.ends_at, now)
