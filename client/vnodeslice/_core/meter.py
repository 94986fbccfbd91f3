"""Measures what each slice costs, for rings that balance by load. It decides nothing about ownership."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass

from vnodeslice._api.kinds import MAX_COST, MAX_LISTED_SLICES, LoadReport, SliceReport

FIRST_SIGHT_SECONDS = 5.0
"""A new owner reconciles every object once. Were that counted, each move would be a reason for the next."""
_WINDOW_SECONDS = 15.0
"""The first report's too: a plan made from a glimpse of periodic work would soon need correcting."""
_MIN_SLICE_WINDOW_SECONDS = 5.0
_REPLICA_LAG_SECONDS = 0.25


@dataclass(eq=False, slots=True)
class _Account:
    epoch: int
    since: float
    cost: float = 0.0


@dataclass(eq=False, slots=True)
class Usage:
    """Of one piece of running work. Its own thread may charge it."""

    account: _Account | None
    timed: bool
    since: float
    charged: float | None = None
    collected: float = 0.0

    def charge(self, cost: float) -> None:
        self.charged = (self.charged or 0.0) + cost


class Meter:
    def __init__(self) -> None:
        self.workers = 0
        self.due_at = math.inf
        self._accounts: dict[str, _Account] = {}
        self._running: dict[Usage, None] = {}
        self._since = -math.inf
        self._busy = 0.0

    def open(self, name: str, epoch: int, now: float) -> None:
        self._accounts[name] = _Account(epoch, now + FIRST_SIGHT_SECONDS)

    def close(self, name: str) -> None:
        self._accounts.pop(name, None)

    def begin(self, name: str, now: float, *, timed: bool) -> Usage:
        usage = Usage(self._accounts.get(name), timed, now)
        self._running[usage] = None
        return usage

    def end(self, usage: Usage, now: float) -> None:
        self._collect(usage, now)
        del self._running[usage]

    def ask(self, after_seconds: int | None, now: float) -> None:
        """What a heartbeat's answer says: when the server will next take a report, if it wants any."""
        if after_seconds is None:
            self.due_at = math.inf
            self._since = -math.inf
            return
        if self._since == -math.inf:
            self._begin_window(now)
        self.due_at = max(now + after_seconds + _REPLICA_LAG_SECONDS, self._since + _WINDOW_SECONDS)

    def report(self, now: float, count_objects: Callable[[str], int]) -> LoadReport:
        """The rates since the last report. Call it at `due_at`."""
        for usage in self._running:
            self._collect(usage, now)
        slices = [
            SliceReport(
                slice=name,
                epoch=account.epoch,
                cost=_rate(account.cost, now - account.since),
                objects=count_objects(name),
            )
            for name, account in self._accounts.items()
            if now - account.since >= _MIN_SLICE_WINDOW_SECONDS
        ]
        listed = heapq.nlargest(MAX_LISTED_SLICES, slices, key=lambda each: (each.cost, each.objects))
        report = LoadReport(
            cost=_rate(sum(each.cost for each in slices), 1),
            objects=sum(each.objects for each in slices),
            busy=_rate(self._busy, now - self._since),
            workers=self.workers or 1,
            slices=listed,
        )
        self._begin_window(now)
        self.due_at = math.inf
        return report

    def _begin_window(self, now: float) -> None:
        for usage in self._running:
            self._collect(usage, now)
        self._since, self._busy = now, 0.0
        for account in self._accounts.values():
            account.since, account.cost = max(account.since, now), 0.0

    def _collect(self, usage: Usage, now: float) -> None:
        account, charged = usage.account, usage.charged
        if usage.timed:
            self._busy += now - usage.since
        if account is not None and now > account.since:
            if charged is not None:
                account.cost += charged - usage.collected
            elif usage.timed:
                account.cost += now - max(usage.since, account.since)
        usage.since, usage.collected = now, charged or 0.0


def _rate(amount: float, seconds: float) -> float:
    return min(MAX_COST, round(amount / seconds, 6))
