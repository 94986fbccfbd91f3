"""When a member sends a heartbeat, what the heartbeat reports, and what its answer means.

This part of the state machine is an object of its own, because the client runs it on a separate thread.
"""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from vnodeslice._api.kinds import (
    HeartbeatSpec,
    HeartbeatStatus,
    LoadReport,
    MemberHealth,
    MemberReference,
    Report,
)
from vnodeslice._kube.backoff import backoff, retry_after
from vnodeslice._kube.errors import ApiError
from vnodeslice._membership.lease import RENEW_FRACTION, Lease

MAX_REPORTS = 128  # Each report costs an etcd transaction, and the heartbeat's answer waits for them.
_REPEAT_SECONDS = 1.0
_REPEAT_FAILED_SECONDS = 0.25
_SUSPENDED_POLL_SECONDS = 0.1
# However long the lease is, a problem is reported this often. Its end is repeated too, since the server
# stores at most one report in 15 s.
_HEALTH_SECONDS = 8.0
_REPEAT_RECOVERY_SECONDS = 30.0
HEALTHY = MemberHealth()


@dataclass(frozen=True)
class Reports:
    """Everything that the member currently has to tell the server."""

    ready: tuple[Report, ...] = ()
    released: tuple[Report, ...] = ()
    stopped: bool = False
    load: LoadReport | None = None  # A load report is sent only once, as the next one replaces a lost one.
    load_at: float = -math.inf  # This makes a load report differ from an earlier one with the same figures.


@dataclass(frozen=True)
class Attempt:
    """One heartbeat request."""

    spec: HeartbeatSpec
    sent_at: float
    timeout: float


@dataclass(frozen=True)
class Renewed:
    uid: str
    status: HeartbeatStatus
    after_outage: bool


@dataclass(frozen=True)
class Gone:
    """The registration no longer exists, so no further heartbeat is sent for it."""

    uid: str


class HeartbeatScheduler:
    """Schedules the heartbeats of one registration, one at a time. A report repeats until it is withdrawn."""

    def __init__(
        self,
        member: MemberReference,
        lease: Lease,
        rng: Random,
        health: Callable[[float], MemberHealth] = lambda now: HEALTHY,
    ) -> None:
        self.member = member
        self.lease = lease
        self.failures = 0
        self.renew_at = -math.inf
        self._rng = rng
        self._due: dict[tuple[bool, Report], float] = {}  # The flag in the key says whether it is a release.
        self._stopped = False
        self._load: LoadReport | None = None
        self._load_sent: LoadReport | None = None
        self._not_before = -math.inf
        self._without_reports = False
        self._health = health
        self._health_sent_at = self._unhealthy_at = -math.inf

    def set_reports(self, reports: Reports) -> None:
        wanted = [(True, r) for r in reports.released] + [(False, r) for r in reports.ready]
        self._due = {key: self._due.get(key, -math.inf) for key in wanted}
        self._stopped = reports.stopped
        self._load = None if reports.load is self._load_sent else reports.load

    def due_at(self) -> float:
        if self._stopped or self._load is not None:
            return self._not_before
        return max(self._not_before, min(self.renew_at, min(self._due.values(), default=math.inf)))

    def poll(self, now: float, *, suspended: bool) -> Attempt | float:
        """Return the heartbeat to send now, or else the time at which to poll again."""
        if self._health(now) != HEALTHY:
            self._unhealthy_at = now
        due_at = self.due_at()
        if now < self._unhealthy_at + _REPEAT_RECOVERY_SECONDS:
            due_at = min(due_at, max(self._not_before, self._health_sent_at + _HEALTH_SECONDS))
        if now < due_at:
            return due_at
        return now + _SUSPENDED_POLL_SECONDS if suspended else self.begin(now)

    def begin(self, now: float) -> Attempt:
        timeout = min(20.0, max(1.0, self.lease.duration / 3))
        if self._stopped:
            return Attempt(HeartbeatSpec(member=self.member, stopped=True), now, max(timeout, 5.0))
        if self._without_reports:
            return Attempt(HeartbeatSpec(member=self.member), now, timeout)
        chosen = heapq.nsmallest(MAX_REPORTS, self._due, key=self._due.__getitem__)
        for key in chosen:
            self._due[key] = now + _REPEAT_SECONDS
        load, self._load = self._load, None
        self._load_sent = load or self._load_sent
        spec = HeartbeatSpec(
            member=self.member,
            ready=[report for is_release, report in chosen if not is_release],
            released=[report for is_release, report in chosen if is_release],
            load=load,
            health=self._health(now),
        )
        self._health_sent_at = now
        return Attempt(spec, now, timeout)

    def finish(
        self, attempt: Attempt, outcome: HeartbeatStatus | Exception, now: float
    ) -> Renewed | Gone | None:
        """Take the answer or the error of an attempt, and return what to pass to the state machine."""
        if isinstance(outcome, ApiError) and outcome.code == 410:
            return Gone(self.member.uid)
        if isinstance(outcome, Exception):
            self._schedule_retry(attempt, outcome, now)
            return None
        if attempt.spec.stopped:
            return Gone(self.member.uid)
        lease = self.lease
        after_outage = self.failures > 0 and now - lease.sent_at > lease.duration / 2
        lease.renewed(attempt.sent_at, outcome.lease_duration_seconds or lease.duration)
        self.failures = 0
        self._without_reports = False
        self.renew_at = attempt.sent_at + lease.duration * RENEW_FRACTION * self._rng.uniform(0.9, 1.0)
        return Renewed(self.member.uid, outcome, after_outage)

    def _schedule_retry(self, attempt: Attempt, error: Exception, now: float) -> None:
        self.failures += 1
        affordable = self.lease.duration / 8  # A longer wait would put the lease at risk.
        delay = backoff(self.failures, self._rng, first=0.05, most=min(2.0, affordable))
        self._not_before = now + max(delay, retry_after(error, most=affordable))
        self.renew_at = now
        # The reports may be what failed or took too long. They must not cost the member its lease.
        spec = attempt.spec
        self._without_reports = bool(
            spec.ready or spec.released or spec.load or (spec.health or HEALTHY) != HEALTHY
        )
        for key, due in self._due.items():
            self._due[key] = min(due, now + _REPEAT_FAILED_SECONDS)
