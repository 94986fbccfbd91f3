"""What a generator process measures. Times come from the monotonic clock, which all processes share."""

from collections import Counter, defaultdict
from typing import Literal, NamedTuple

from msgspec import Struct

STARTUP = "startup"
WATCH = "watch"


class SliceEvent(NamedTuple):
    """A member opened or closed a slice, or crashed. For a crash, `time` is when its lease was to expire."""

    slice: str
    epoch: int
    kind: Literal["opened", "closed", "crashed"]
    time: float


class Observations(Struct):
    durations: dict[str, list[float]]
    """The keys are STARTUP, WATCH, or the verb and resource of a request."""
    failures: dict[str, int]
    """The number of failed attempts, by request and cause."""
    slice_events: list[SliceEvent]
    leases_lost: int


class LatencyRecorder:
    def __init__(self) -> None:
        self.durations: defaultdict[str, list[float]] = defaultdict(list)
        self.failures: Counter[str] = Counter()
        self.slice_events: list[SliceEvent] = []
        self.lost: set[str] = set()
        self.refusal = ""
        """The first error response that a retry would not change. It ends the run."""
        self._unfinished: dict[object, tuple[str, float]] = {}

    def begin(self, what: str, due: float) -> object:
        token = object()
        self._unfinished[token] = (what, due)
        return token

    def end(self, token: object, now: float) -> None:
        if begun := self._unfinished.pop(token, None):
            self.durations[begun[0]].append(now - begun[1])

    def forget(self, token: object) -> None:
        """Drop a measurement that the scenario itself interrupted."""
        self._unfinished.pop(token, None)

    def unfinished(self, due_before: float) -> int:
        return sum(due < due_before for _, due in self._unfinished.values())

    def take(self, now: float) -> Observations:
        """Unfinished operations count with their age. Otherwise a hung server would look fast."""
        for what, due in self._unfinished.values():
            self.durations[what].append(now - due)
        taken = Observations(dict(self.durations), dict(self.failures), self.slice_events, len(self.lost))
        self.durations, self.failures, self.slice_events, self.lost = defaultdict(list), Counter(), [], set()
        return taken
