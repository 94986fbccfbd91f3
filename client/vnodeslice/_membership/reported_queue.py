"""The state of a queue that the user's own loop keeps, in the form in which a WorkQueue is reported."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from vnodeslice._membership.work_queue import is_failing


class KeyStatus(Protocol):
    key: str
    due: float
    failures: int
    error: str

    @property
    def state(self) -> str: ...


class QueueStatus(Protocol):
    """What the health report, the metrics and the page on one key read from a queue."""

    @property
    def depth(self) -> int: ...

    @property
    def delayed(self) -> int: ...

    @property
    def running(self) -> int: ...

    def longest_wait(self, now: float) -> float: ...

    def failing(self, now: float) -> Iterator[KeyStatus]: ...

    def find(self, key: str, point: int) -> KeyStatus | None: ...


@dataclass(slots=True)
class _Key:
    key: str
    state: str
    due: float
    failures: int
    error: str


class ReportedQueue:
    def __init__(self, is_ours: Callable[[str], bool]) -> None:
        self._is_ours = is_ours
        self._keys: dict[str, _Key] = {}
        self._queued_at: dict[str, float] = {}  # The oldest comes first.
        self._failing_since: dict[str, float] = {}

    @property
    def depth(self) -> int:
        return len(self._queued_at)

    @property
    def delayed(self) -> int:
        return sum(each.state in ("delayed", "retrying") for each in self._keys.values())

    @property
    def running(self) -> int:
        return sum(each.state == "running" for each in self._keys.values())

    def update(self, key: str, state: str, due: float, failures: int, error: str, now: float) -> None:
        for since, applies in ((self._queued_at, state == "queued"), (self._failing_since, bool(error))):
            if applies:
                since.setdefault(key, now)
            else:
                since.pop(key, None)
        if state == "idle" and (due < math.inf or failures):
            state = "retrying" if failures else "delayed"
        elif state == "idle" and error:
            state = "failed"
        if state == "idle":
            self._keys.pop(key, None)
        else:
            self._keys[key] = _Key(key, state, due, failures, error)

    def longest_wait(self, now: float) -> float:
        return now - next(iter(self._queued_at.values()), now)

    def failing(self, now: float) -> Iterator[KeyStatus]:
        for key, since in self._failing_since.items():
            if is_failing(self._keys[key].failures, now - since) and self._is_ours(key):
                yield self._keys[key]

    def find(self, key: str, point: int) -> KeyStatus | None:
        return self._keys.get(key)
