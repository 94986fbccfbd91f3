"""How long a member may work, and when it sends which heartbeat.

A lease's time, from the moment its last successful heartbeat was *sent*:

    0          0.25            0.7                  0.9              1
    sent ───── next heartbeat ─ work is cancelled ── deadline ─────── etcd may expire it
"""

import heapq
import math
from dataclasses import dataclass
from random import Random

from vnodeslice._api.kinds import LoadReport, Report
from vnodeslice._core.backoff import backoff

RENEW_FRACTION = 0.25
STOP_FRACTION = 0.7
DEADLINE_FRACTION = 0.9  # the rest is the margin, for clocks that run at different rates

MAX_REPORTS = 128  # each is an etcd transaction, and the renewal's answer waits for them
_REPEAT_SECONDS = 1.0
_REPEAT_FAILED_SECONDS = 0.25


class Lease:
    """One thread renews it and any may read it: each time only grows."""

    def __init__(self, duration: float) -> None:
        self.duration = duration
        self.sent_at = -math.inf
        self.stop_at = -math.inf
        self.deadline = -math.inf

    def renewed(self, sent_at: float, duration: float) -> None:
        """Count from the sending, since etcd may have renewed at any moment after it (rule 4)."""
        self.duration = duration
        self.sent_at = max(self.sent_at, sent_at)
        self.deadline = max(self.deadline, sent_at + duration * DEADLINE_FRACTION)
        self.stop_at = max(self.stop_at, sent_at + duration * STOP_FRACTION)


@dataclass(frozen=True)
class Reports:
    ready: tuple[Report, ...] = ()
    released: tuple[Report, ...] = ()
    stopped: bool = False
    load: LoadReport | None = None  # sent once: the next makes up for one that is lost
    load_at: float = -math.inf  # so that a report with the same figures as the last is still news


@dataclass(frozen=True)
class Beat:
    sent_at: float
    timeout: float
    reports: Reports


class Pacer:
    """Schedules one registration's heartbeats, one at a time. A report repeats until it is withdrawn."""

    def __init__(self, lease: Lease, rng: Random) -> None:
        self.lease = lease
        self.failures = 0
        self._rng = rng
        self._due: dict[tuple[bool, Report], float] = {}  # by (is a release, report)
        self._stopped = False
        self._load: LoadReport | None = None
        self._load_sent: LoadReport | None = None
        self._renew_at = -math.inf
        self._not_before = -math.inf
        self._bare = False

    def set_reports(self, reports: Reports) -> None:
        wanted = [(True, r) for r in reports.released] + [(False, r) for r in reports.ready]
        self._due = {key: self._due.get(key, -math.inf) for key in wanted}
        self._stopped = reports.stopped
        self._load = None if reports.load is self._load_sent else reports.load

    def due_at(self) -> float:
        if self._stopped or self._load is not None:
            return self._not_before
        return max(self._not_before, min(self._renew_at, min(self._due.values(), default=math.inf)))

    def begin(self, now: float) -> Beat:
        timeout = min(20.0, max(1.0, self.lease.duration / 3))
        if self._stopped:
            return Beat(now, max(timeout, 5.0), Reports(stopped=True))
        chosen = [] if self._bare else heapq.nsmallest(MAX_REPORTS, self._due, key=self._due.__getitem__)
        for key in chosen:
            self._due[key] = now + _REPEAT_SECONDS
        ready = tuple(report for released, report in chosen if not released)
        load = None if self._bare else self._load
        if load is not None:
            self._load, self._load_sent = None, load
        releases = tuple(report for released, report in chosen if released)
        return Beat(now, timeout, Reports(ready, releases, load=load))

    def succeeded(self, beat: Beat, duration: float) -> None:
        self.lease.renewed(beat.sent_at, duration)
        self.failures = 0
        self._bare = False
        self._renew_at = beat.sent_at + duration * RENEW_FRACTION * self._rng.uniform(0.9, 1.0)

    def failed(self, beat: Beat, now: float, retry_after: float | None = None) -> None:
        self.failures += 1
        most = min(2.0, self.lease.duration / 8)
        delay = backoff(self.failures, self._rng, first=0.05, most=most)
        # A Retry-After is honoured only so far as the lease can afford it.
        self._not_before = now + max(delay, min(retry_after or 0.0, self.lease.duration / 8))
        self._renew_at = now
        # Reports may be what failed, or what took too long; they must not cost the lease.
        self._bare = bool(beat.reports.ready or beat.reports.released or beat.reports.load)
        for key, due in self._due.items():
            self._due[key] = min(due, now + _REPEAT_FAILED_SECONDS)
