"""A controller's work queue. It holds keys of open slices only, and hands each out through the gate."""

import heapq
import itertools
import math
from collections import OrderedDict
from dataclasses import dataclass
from random import Random

from vnodeslice._core.backoff import backoff
from vnodeslice._core.gate import Gate, Hold, Stage, Tenure

FIRST_RETRY_SECONDS = 0.05
MAX_RETRY_SECONDS = 300.0
_ROUTINE_TURN = 8  # every eighth key comes from the routine lane, so that it cannot starve

Lane = OrderedDict["Work", None]


@dataclass(eq=False, slots=True)
class Work:
    """All that is pending for one key. On a ring sharded by UID, each uid of a name has its own."""

    key: str
    point: int
    tenure: Tenure
    lane: Lane | None = None
    hold: Hold | None = None  # while it runs
    again: bool = False  # it was added while it ran
    deleted: bool = False  # its deletion has not been handled yet
    owed: bool = False  # it counts among its tenure's debts
    due: float = math.inf
    due_routinely: bool = False
    failures: int = 0
    error: str = ""


class WorkQueue:
    """A listener of the membership. Changes overtake the routine sweep of a slice that has just opened."""

    def __init__(self, gate: Gate, rng: Random, *, resync: float | None = None) -> None:
        self._gate = gate
        self._rng = rng
        self._resync = resync
        self._works: dict[Tenure, dict[tuple[str, int], Work]] = {}
        self._urgent: Lane = OrderedDict()
        self._routine: Lane = OrderedDict()
        self._timers: list[tuple[float, int, Work]] = []  # stale once the work's `due` differs
        self._order = itertools.count()
        self._turn = 0
        self.delayed = 0
        self.running = 0

    @property
    def depth(self) -> int:
        return len(self._urgent) + len(self._routine)

    def find(self, key: str, point: int) -> Work | None:
        tenure = self._gate.tenures.at(point)
        return self._works.get(tenure, {}).get((key, point)) if tenure is not None else None

    def add(self, key: str, point: int, *, routine: bool = False, deleted: bool | None = None) -> None:
        """Repeats collapse. A key of a slice that is not open is left to that slice's next opening."""
        tenure = self._gate.tenures.at(point)
        if tenure is None or tenure.stage is not Stage.OPEN:
            return
        works = self._works.setdefault(tenure, {})
        work = works.get((key, point))
        if work is None:
            work = works[key, point] = Work(key, point, tenure)
        if deleted is not None:
            work.deleted = deleted
        if work.hold is not None:
            work.again = True
        else:
            self._line_up(work, routine=routine)

    def take(self, now: float) -> tuple[Work, Hold] | None:
        """The next key to run, already through the gate. Answer with `done`, `failed` or `interrupted`."""
        if not self._gate.admits(now):
            return None
        while self._timers and self._timers[0][0] <= now:
            due, _, work = heapq.heappop(self._timers)
            if work.due == due:
                self._line_up(work, routine=work.due_routinely)
        while self._urgent or self._routine:
            self._turn += 1
            routine_turn = self._routine and self._turn % _ROUTINE_TURN == 0
            work, _ = (self._routine if routine_turn or not self._urgent else self._urgent).popitem(
                last=False
            )
            work.lane = None
            last_call = work.owed
            self._pay(work)
            if not work.tenure.revoked:
                work.hold = self._gate.hold(work.point, now, last_call=last_call)
                self.running += 1
                return work, work.hold
        return None

    def wake_at(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    def done(
        self, work: Work, now: float, *, exists: bool, after: float | None = None, error: str = ""
    ) -> None:
        """It succeeded or, with an `error`, failed in a way that no retry would mend."""
        work.failures = 0
        work.error = error if exists else ""
        work.deleted = work.deleted and work.again
        resync = math.inf
        if self._resync is not None and exists:
            resync = self._resync * self._rng.uniform(0.9, 1.1)
        if after is not None and after < resync:
            self._finish(work, now, now + after, routine=False)
        else:
            self._finish(work, now, now + resync, routine=True)

    def failed(self, work: Work, now: float, error: str, retry_after: float | None = None) -> float:
        """Returns the delay before the next attempt."""
        work.failures += 1
        work.error = error
        delay = backoff(work.failures, self._rng, first=FIRST_RETRY_SECONDS, most=MAX_RETRY_SECONDS)
        delay = max(delay, min(retry_after or 0.0, MAX_RETRY_SECONDS))
        self._finish(work, now, now + delay, routine=False)
        return delay

    def interrupted(self, work: Work, now: float) -> None:
        """The gate stopped it. If its slice stays, it runs again as soon as the gate allows."""
        self._finish(work, now, now + FIRST_RETRY_SECONDS, routine=False)

    def opened(self, tenure: Tenure, now: float) -> None:
        """The informers report the slice's keys."""

    def closed(self, tenure: Tenure, now: float) -> None:
        """The next owner lists every object, but cannot know of these deletes: they get a last attempt."""
        for work in list(self._works.get(tenure, {}).values()):
            self._unschedule(work)
            work.again = work.again and work.deleted
            if work.deleted and not tenure.revoked and (work.hold is None or work.again):
                work.owed = True
                tenure.debts += 1
                if work.hold is None:
                    self._line_up_first(work)

    def released(self, tenure: Tenure, now: float) -> None:
        for work in self._works.pop(tenure, {}).values():
            self._unschedule(work)

    def _finish(self, work: Work, now: float, due: float, *, routine: bool) -> None:
        if work.hold is not None:
            self._gate.end(work.hold, now)
        work.hold = None
        self.running -= 1
        again, work.again = work.again, False
        if work.tenure.stage is not Stage.OPEN:
            if work.owed:
                self._line_up_first(work)
        elif again:
            self._line_up(work, routine=False)
        elif due < math.inf:
            self._set_timer(work, due, routine)
        elif not work.error:
            works = self._works[work.tenure]
            del works[work.key, work.point]
            if not works:
                del self._works[work.tenure]  # a dict never gives its memory back

    def _line_up(self, work: Work, *, routine: bool) -> None:
        if work.lane is self._urgent or (routine and work.lane is self._routine):
            return
        self._unschedule(work)
        work.lane = self._routine if routine else self._urgent
        work.lane[work] = None

    def _line_up_first(self, work: Work) -> None:
        self._line_up(work, routine=False)
        self._urgent.move_to_end(work, last=False)

    def _set_timer(self, work: Work, due: float, routine: bool) -> None:
        if len(self._timers) > 2 * self.delayed + 64:
            live = {timer[2]: timer for timer in self._timers if timer[2].due == timer[0]}
            self._timers = sorted(live.values())
        work.due, work.due_routinely = due, routine
        self.delayed += 1
        heapq.heappush(self._timers, (due, next(self._order), work))

    def _unschedule(self, work: Work) -> None:
        if work.lane is not None:
            del work.lane[work]
            work.lane = None
        if work.due < math.inf:
            work.due = math.inf
            self.delayed -= 1

    def _pay(self, work: Work) -> None:
        if work.owed:
            work.owed = False
            work.tenure.debts -= 1
