"""What a generator process sees. All times are of the monotonic clock, which the processes share."""

from collections import Counter, defaultdict
from typing import Literal, NamedTuple

from msgspec import Struct

STARTUP = "startup"
WATCH = "watch"


class SliceEvent(NamedTuple):
    """A member began or ended its work on a slice. After a crash, `time` is when its lease was due to end."""

    slice: str
    epoch: int
    what: Literal["opened", "closed", "crashed"]
    time: float


class Observations(Struct):
    durations: dict[str, list[float]]
    """By STARTUP, WATCH, or a call's verb and resource."""
    failures: dict[str, int]
    """Of attempts, by call and cause."""
    slice_events: list[SliceEvent]
    leases_lost: int


class LatencyRecorder:
    def __init__(self) -> None:
        self.durations: defaultdict[str, list[float]] = defaultdict(list)
        self.failures: Counter[str] = Counter()
        self.slice_events: list[SliceEvent] = []
        self.lost: set[str] = set()
        self._unfinished: dict[object, tuple[str, float]] = {}

    def begin(self, what: str, due: float) -> object:
        token = object()
        self._unfinished[token] = (what, due)
        return token

    def end(self, token: object, now: float) -> None:
        if begun := self._unfinished.pop(token, None):
            self.durations[begun[0]].append(now - begun[1])

    def forget(self, token: object) -> None:
        """For what the scenario itself cut short."""
        self._unfinished.pop(token, None)

    def unfinished(self, due_before: float) -> int:
        return sum(due < due_before for _, due in self._unfinished.values())

    def take(self, now: float) -> Observations:
        """What has not finished counts with its age, or a server that answers nothing would look fast."""
        for what, due in self._unfinished.values():
            self.durations[what].append(now - due)
        taken = Observations(dict(self.durations), dict(self.failures), self.slice_events, len(self.lost))
        self.durations, self.failures, self.slice_events, self.lost = defaultdict(list), Counter(), [], set()
        return taken
