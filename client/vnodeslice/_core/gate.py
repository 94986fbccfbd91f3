"""The gate, through which all work and every gated write must pass (safety rules 3 and 4).

A tenure is one epoch of one slice in this member's hands. Its stage never goes back:

    OPENING ── barrier passed ──► OPEN ── closed ──► DRAINING ── all work over ──► RELEASED
       └───────────────────── closed ──────────────────┘
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum

from vnodeslice._core.lease import Lease
from vnodeslice._core.meter import Meter, Usage
from vnodeslice._core.ranges import Range, RangeMap

MAX_WRITE_SECONDS = 10.0
MIN_WRITE_SECONDS = 0.05


class NotOwned(Exception):
    """This member may not work on the key now. The message says why."""


class Stage(Enum):
    OPENING = "opening"
    OPEN = "open"
    DRAINING = "draining"
    RELEASED = "released"


@dataclass(eq=False, slots=True)
class Tenure:
    slice: str
    range: Range
    epoch: int
    paused_since: float  # when work on it stopped, so far as this member can tell
    stage: Stage = Stage.OPENING
    closed_at: float = math.inf
    why_closed: str = ""
    revoked: bool = False  # running work may not finish
    debts: int = 0  # queued deletes, which are still to run before the release
    holds: "dict[Hold, None]" = field(default_factory=dict)
    writes: "dict[Write, None]" = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Hold:
    """One piece of running work."""

    tenure: Tenure
    usage: Usage
    on_revoke: Callable[[], object] | None = None
    why_over: str = ""


@dataclass(eq=False, slots=True)
class Write:
    """A write in flight or of unknown outcome. `timeout` is for the client and for the server alike."""

    tenure: Tenure
    timeout: float
    settled_at: float


class Gate:
    """Only `check` and `overdue` may be called from other threads."""

    def __init__(self) -> None:
        self.lease = Lease(0)
        self.drain_timeout = 30.0
        self.cancel_all_at = math.inf  # set while leaving
        self.blocked = ""  # why no work at all is admitted, the lease aside
        self.tenures: RangeMap[Tenure] = RangeMap()
        self.meter = Meter()
        self._draining: dict[Tenure, None] = {}
        self._holds: dict[Hold, None] = {}

    # The safety rules.

    def in_time(self, now: float) -> bool:
        """Rule 4: work stops early enough to have ended by the deadline."""
        return now < self.lease.stop_at

    def overdue(self, now: float) -> bool:
        """Rule 4: work that outlasts the deadline must end the process."""
        return bool(self._holds) and now >= self.lease.deadline

    def work_has_ended(self, tenure: Tenure) -> bool:
        """Rule 3: no release while work runs, cancelled or not."""
        return not tenure.holds

    def writes_have_settled(self, tenure: Tenure, now: float) -> bool:
        """Rule 3: no release while a write may still land."""
        return all(now >= write.settled_at for write in tenure.writes)

    def write_timeout(self, tenure: Tenure, now: float) -> float:
        """Rule 3: half of the time left, since a request may take one timeout to arrive and one to run."""
        end = min(self.lease.deadline, self._cancel_at(tenure), now + self.drain_timeout)
        return min(MAX_WRITE_SECONDS, (end - now) / 2)

    # Work.

    @property
    def working(self) -> bool:
        return bool(self._holds)

    def admits(self, now: float) -> bool:
        return not self.blocked and self.in_time(now)

    def refusal(self, point: int, now: float, *, last_call: bool = False) -> str:
        """Why no work may begin at that point, or "". A last call is for a draining tenure's debts."""
        tenure = self.tenures.at(point)
        if tenure is None:
            return "its slice is not this member's"
        if tenure.stage is Stage.OPENING:
            return f"slice {tenure.slice} is waiting at the freshness barrier"
        if tenure.stage is not Stage.OPEN and (not last_call or tenure.revoked):
            return f"slice {tenure.slice} is closed: {tenure.why_closed}"
        if not self.in_time(now):
            return "the lease has not been renewed in time"
        return self.blocked

    def hold(self, point: int, now: float, *, last_call: bool = False, timed: bool = True) -> Hold:
        why = self.refusal(point, now, last_call=last_call)
        tenure = self.tenures.at(point)
        if why or tenure is None:
            raise NotOwned(why)
        hold = Hold(tenure, self.meter.begin(tenure.slice, now, timed=timed))
        tenure.holds[hold] = self._holds[hold] = None
        return hold

    def check(self, hold: Hold, now: float) -> None:
        if hold.why_over:
            raise NotOwned(hold.why_over)
        if not self.in_time(now):
            raise NotOwned("the lease has not been renewed in time")
        if now >= self._cancel_at(hold.tenure):
            raise NotOwned(f"slice {hold.tenure.slice} has run out of time to drain")

    def revoke(self, hold: Hold, why: str) -> None:
        """Tell work to stop. It counts as running until `end`."""
        if not hold.why_over:
            hold.why_over = why
            if hold.on_revoke is not None:
                hold.on_revoke()

    def end(self, hold: Hold, now: float) -> None:
        self.meter.end(hold.usage, now)
        hold.why_over = hold.why_over or "the work that held it has ended"
        hold.on_revoke = None
        del hold.tenure.holds[hold], self._holds[hold]

    def begin_write(self, hold: Hold, now: float) -> Write:
        self.check(hold, now)
        tenure = hold.tenure
        timeout = self.write_timeout(tenure, now)
        if timeout < MIN_WRITE_SECONDS:
            raise NotOwned("too little time is left for a write")
        for settled in [write for write in tenure.writes if now >= write.settled_at]:
            del tenure.writes[settled]
        write = Write(tenure, timeout, settled_at=now + 2 * timeout)
        tenure.writes[write] = None
        return write

    def end_write(self, write: Write, now: float, *, outcome_known: bool) -> None:
        if outcome_known:
            write.tenure.writes.pop(write, None)
        else:
            write.settled_at = now + write.timeout

    # Tenures.

    def close(self, tenure: Tenure, now: float, why: str) -> None:
        tenure.stage = Stage.DRAINING
        tenure.closed_at = now
        tenure.why_closed = why
        self._draining[tenure] = None
        self.meter.close(tenure.slice)

    def revoke_tenure(self, tenure: Tenure, why: str) -> None:
        tenure.revoked = True
        for hold in list(tenure.holds):
            self.revoke(hold, why)

    def advance(self, now: float) -> list[Tenure]:
        """Cancel the work whose time is up, and return the tenures that are hereby released."""
        if not self.in_time(now):
            for hold in list(self._holds):
                self.revoke(hold, "the lease has not been renewed in time")
        released = []
        for tenure in list(self._draining):
            if now >= self._cancel_at(tenure):
                self.revoke_tenure(tenure, f"slice {tenure.slice} has run out of time to drain")
            owes = tenure.debts and not tenure.revoked
            if not owes and self.work_has_ended(tenure) and self.writes_have_settled(tenure, now):
                tenure.stage = Stage.RELEASED
                del self._draining[tenure]
                self.tenures.remove(tenure.range)
                released.append(tenure)
        return released

    def wake_at(self, now: float) -> float:
        """When `advance` next has something to do, unless something else happens first."""
        times = [self.lease.stop_at]
        for tenure in self._draining:
            times.append(self._cancel_at(tenure))
            times.extend(write.settled_at for write in tenure.writes)
        return min((time for time in times if time > now), default=math.inf)

    def _cancel_at(self, tenure: Tenure) -> float:
        return min(tenure.closed_at + self.drain_timeout, self.cancel_all_at)
