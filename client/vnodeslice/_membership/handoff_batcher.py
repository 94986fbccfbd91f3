"""How many warm slices a target reports as ready at a time.

Work on a slice pauses from the target's `ready` report until the target opens it, and the server moves slices
one write at a time. If all slices were reported at once, each would wait for all the others. Until a slice is
reported, its owner keeps working on it.
"""

import math
from collections.abc import Callable, Collection
from enum import Enum
from itertools import islice
from typing import NamedTuple

MAX_BATCHING_SECONDS = 8.0  # A leaving owner waits 10 s for its successors.


class Progress(Enum):
    """How far the handoff of a requested slice has come."""

    REQUESTED = "requested"
    DRAINING = "draining"
    AT_BARRIER = "at the barrier"
    DONE = "done"  # The slice is open, or it is no longer coming to this member.


class _Limits(NamedTuple):
    min_size: int
    max_batches: int
    stall_seconds: float  # The next batch starts after this long without progress, as with one slow handler.


_PROVEN_BY_WATCH = _Limits(min_size=4, max_batches=32, stall_seconds=0.1)
# On a quiet resource each batch costs a metadata list, so the batches are larger.
_PROVEN_BY_LIST = _Limits(min_size=32, max_batches=4, stall_seconds=0.3)


class HandoffBatcher:
    def __init__(self) -> None:
        self.requested: dict[str, None] = {}
        self.wake_at = math.inf
        self._batch: dict[str, Progress] = {}
        self._progressed_at = -math.inf
        self._plan_size = 0
        self._request_all_at = math.inf

    @property
    def at_barrier(self) -> bool:
        return Progress.AT_BARRIER in self._batch.values()

    @property
    def grants_pending(self) -> bool:
        """Whether some slices of the latest batch are still to be granted."""
        return any(each in (Progress.REQUESTED, Progress.DRAINING) for each in self._batch.values())

    def withdraw(self, name: str) -> None:
        self.requested.pop(name, None)

    def advance(
        self,
        now: float,
        warming: Collection[str],
        *,
        is_warm: Callable[[str], bool],
        progress: Callable[[str], Progress],
        proofs_need_lists: bool,
        warm_timeout: float,
    ) -> None:
        limits = _PROVEN_BY_LIST if proofs_need_lists else _PROVEN_BY_WATCH
        if (batch := {name: progress(name) for name in self._batch}) != self._batch:
            self._batch, self._progressed_at = batch, now
        if len(warming) == len(self.requested):
            self._plan_size, self._request_all_at, self.wake_at = 0, math.inf, math.inf
            return
        self._plan_size = max(self._plan_size, len(warming))
        if now >= self._next_batch_at(limits):
            size = None
            if now < self._request_all_at:
                size = max(limits.min_size, math.ceil(self._plan_size / limits.max_batches))
            waiting = (name for name in warming if name not in self.requested and is_warm(name))
            self._batch, self._progressed_at = dict.fromkeys(islice(waiting, size), Progress.REQUESTED), now
            self.requested.update(dict.fromkeys(self._batch))
            if size is None or not self._batch:
                self._request_all_at = math.inf
            elif self._request_all_at == math.inf:
                self._request_all_at = now + min(MAX_BATCHING_SECONDS, warm_timeout / 4)
        self.wake_at = self._next_batch_at(limits)

    def _next_batch_at(self, limits: _Limits) -> float:
        stalled_at = self._progressed_at + limits.stall_seconds
        if self.at_barrier:  # More slices would only wait behind those that are at the barrier.
            return self._request_all_at if self._request_all_at < math.inf else stalled_at
        return min(self._request_all_at, stalled_at) if self.grants_pending else -math.inf
