"""Queues a member's Kubernetes Events, counts repeats and limits their rate. It is told the time."""

import math
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from vnodeslice._controller.backend import ObjectId, RecordedEvent

K = TypeVar("K")
V = TypeVar("V")

MAX_QUEUED = 1000
MAX_REMEMBERED = 4096
BURST = 25
REFILL_SECONDS = 10.0
"""After a burst, an object gets one new Event this often. Repeats are counted regardless."""
REPEAT_SECONDS = 1.0
MAX_ATTEMPTS = 4


class Subject(NamedTuple):
    about: ObjectId
    uid: str
    event: RecordedEvent


@dataclass(eq=False, slots=True)
class Series:
    """One Event object, which stands for all equal calls."""

    subject: Subject
    first_at: float
    last_at: float
    count: int = 0
    name: str = ""
    created: bool = False
    not_before: float = -math.inf
    attempts: int = 0


class EventQueue:
    def __init__(self) -> None:
        self._series: OrderedDict[Subject, Series] = OrderedDict()
        self._refilled_at: OrderedDict[ObjectId, float] = OrderedDict()  # Each token bucket is full by then.
        self._queued: dict[Series, None] = {}

    def __len__(self) -> int:
        return len(self._queued)

    def add(self, subject: Subject, now: float) -> bool:
        """Return False if the Event was dropped."""
        series = self._series.get(subject)
        if series not in self._queued and len(self._queued) >= MAX_QUEUED:
            return False
        if series is None:
            refilled_at = max(now, self._refilled_at.get(subject.about, now))
            if refilled_at - now > (BURST - 1) * REFILL_SECONDS:
                return False
            _remember(self._refilled_at, subject.about, refilled_at + REFILL_SECONDS)
            series = Series(subject, now, now)
        _remember(self._series, subject, series)
        series.count, series.last_at, series.attempts = series.count + 1, now, 0
        self._queued[series] = None
        return True

    def take(self, now: float, *, flushing: bool = False) -> Series | None:
        series = next((each for each in self._queued if flushing or each.not_before <= now), None)
        if series is not None:
            del self._queued[series]
            series.attempts += 1
            series.not_before = now + REPEAT_SECONDS * series.attempts
        return series

    def retry(self, series: Series) -> None:
        if series.attempts < MAX_ATTEMPTS:
            self._queued[series] = None


def _remember(recent: OrderedDict[K, V], key: K, value: V) -> None:
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > MAX_REMEMBERED:
        recent.popitem(last=False)
