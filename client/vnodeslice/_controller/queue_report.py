"""The QueueReport class, through which a loop that is not a Controller shows its keys to the tools."""

import math
from collections.abc import Callable
from typing import Literal, get_args

from vnodeslice import _clock
from vnodeslice._arguments import check_integer, check_seconds, object_key
from vnodeslice._controller.cache_reader import ControllerCaches
from vnodeslice._kube.errors import printable
from vnodeslice._membership.reported_queue import ReportedQueue

State = Literal["queued", "running", "idle"]
Result = Literal["success", "requeue", "conflict", "error", "permanent_error", "interrupted"]
_STATES, _RESULTS = get_args(State), get_args(Result)
_MAX_ERROR_LENGTH = 1024


class OwnLoop:
    """What the health report and the health port read, as they do from a controller."""

    def __init__(self, caches: ControllerCaches, workers: int) -> None:
        self.name = caches.name
        self.caches = caches
        self.workers = workers
        self.queue = ReportedQueue(lambda key: caches.primary.of(key).store.cache.get(key) is not None)
        self.on_reconciled: Callable[[str, float], None] = lambda result, seconds: None


class QueueReport:
    """Made by `Member.report_queue`. It starts no work, and must be used on the member's event loop."""

    def __init__(self, loop: OwnLoop, remove: Callable[[OwnLoop], None]) -> None:
        self._loop = loop
        self._remove = remove

    def update(
        self, key: str, state: State, *, after: float | None = None, failures: int = 0, error: str = ""
    ) -> None:
        """Replace what is known about a key. It runs again in `after` seconds.

        `failures` counts its failures in a row, and an `error` without any is permanent.
        """
        if state not in _STATES:
            raise ValueError(f"state must be one of {', '.join(_STATES)}, not {state!r}")
        check_integer("failures", failures, 0, 2**63)
        if after is not None:
            check_seconds("after", after, zero=True)
        now, error = _clock.now(), printable(error[:_MAX_ERROR_LENGTH])
        due = math.inf if after is None else now + after
        self._loop.queue.update(object_key(key), state, due, failures, error, now)

    def record(self, result: Result, seconds: float) -> None:
        """Count one run in the metrics of reconciles."""
        if result not in _RESULTS:
            raise ValueError(f"result must be one of {', '.join(_RESULTS)}, not {result!r}")
        check_seconds("seconds", seconds, zero=True)
        self._loop.on_reconciled(result, seconds)

    def close(self) -> None:
        """Withdraw the keys and the workers."""
        self._remove(self._loop)
