"""How many warm slices a target calls for at a time.

A slice's work pauses from its `ready` until it opens here, and the server moves slices one write at a time.
Called for all at once, each would wait for all the others; while it is not called for, its owner works on.
"""

import math
from collections.abc import Callable, Collection
from itertools import islice
from typing import NamedTuple


class _Pace(NamedTuple):
    least: int  # slices in a batch
    batches: int  # the most that a plan is cut into
    patience: float  # seconds to wait for a batch, which one slow handler may hold up


_BY_WATCH = _Pace(least=8, batches=16, patience=0.15)
_BY_LIST = _Pace(least=32, batches=3, patience=0.5)  # on a quiet resource, each batch costs a metadata list


class Intake:
    def __init__(self) -> None:
        self.called: dict[str, None] = {}
        self.wake_at = math.inf
        self._batch: list[str] = []
        self._plan = 0

    def advance(
        self,
        now: float,
        warming: Collection[str],
        *,
        is_warm: Callable[[str], bool],
        is_moving: Callable[[str], bool],
        proofs_need_lists: bool,
    ) -> None:
        self._plan = max(self._plan, len(warming)) if warming else 0
        if now < self.wake_at and any(map(is_moving, self._batch)):
            return
        pace = _BY_LIST if proofs_need_lists else _BY_WATCH
        waiting = (name for name in warming if name not in self.called and is_warm(name))
        self._batch = list(islice(waiting, max(pace.least, math.ceil(self._plan / pace.batches))))
        self.called.update(dict.fromkeys(self._batch))
        self.wake_at = now + pace.patience if self._batch else math.inf
