"""How many warm slices a target calls for at a time.

A slice's work pauses from its `ready` until it opens here, and the server moves slices one write at a time.
Called for all at once, each would wait for all the others; while it is not called for, its owner works on.
"""

import math
from collections.abc import Callable, Collection
from enum import Enum
from itertools import islice
from typing import NamedTuple

MOST_SECONDS = 8.0  # a leaving owner waits for 10


class Way(Enum):
    """How far a slice that was called for has come."""

    CALLED = "called"
    DRAINING = "draining"
    AT_BARRIER = "at the barrier"
    OVER = "over"  # it is open, or not coming


class _Pace(NamedTuple):
    least: int  # slices in a batch
    batches: int  # the most that a plan is cut into
    patience: float  # seconds to wait for a batch that stands still, which one slow handler may cause


_BY_WATCH = _Pace(least=4, batches=32, patience=0.1)
_BY_LIST = _Pace(least=32, batches=4, patience=0.3)  # on a quiet resource, each batch costs a metadata list


class Intake:
    def __init__(self) -> None:
        self.called: dict[str, None] = {}
        self.wake_at = math.inf
        self._batch: dict[str, Way] = {}
        self._moved_at = -math.inf
        self._plan = 0
        self._all_at = math.inf  # when to stop pacing this plan

    @property
    def at_barrier(self) -> bool:
        return Way.AT_BARRIER in self._batch.values()

    @property
    def coming(self) -> bool:
        """Whether some of the latest batch are still to be granted."""
        return any(way in (Way.CALLED, Way.DRAINING) for way in self._batch.values())

    def advance(
        self,
        now: float,
        warming: Collection[str],
        *,
        is_warm: Callable[[str], bool],
        way: Callable[[str], Way],
        proofs_need_lists: bool,
        warm_timeout: float,
    ) -> None:
        pace = _BY_LIST if proofs_need_lists else _BY_WATCH
        if (batch := {name: way(name) for name in self._batch}) != self._batch:
            self._batch, self._moved_at = batch, now
        if len(warming) == len(self.called):
            self._plan, self._all_at, self.wake_at = 0, math.inf, math.inf
            return
        self._plan = max(self._plan, len(warming))
        if now >= self._next_at(pace):
            size = max(pace.least, math.ceil(self._plan / pace.batches)) if now < self._all_at else None
            waiting = (name for name in warming if name not in self.called and is_warm(name))
            self._batch, self._moved_at = dict.fromkeys(islice(waiting, size), Way.CALLED), now
            self.called.update(dict.fromkeys(self._batch))
            if size is None or not self._batch:
                self._all_at = math.inf
            elif self._all_at == math.inf:
                self._all_at = now + min(MOST_SECONDS, warm_timeout / 4)
        self.wake_at = self._next_at(pace)

    def _next_at(self, pace: _Pace) -> float:
        """While slices wait at the barrier, more would only wait behind them."""
        if self.at_barrier:
            return self._all_at if self._all_at < math.inf else self._moved_at + pace.patience
        return min(self._all_at, self._moved_at + pace.patience) if self.coming else -math.inf
