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
from vnodeslice._kube.errors import ApiError, Unreachable, first_cause
from vnodeslice._membership.hedging import MAX_HEDGES, HeartbeatHedging, HedgedCall
from vnodeslice._membership.lease import Lease, renewal_interval

MAX_REPORTS = 128  # Each report costs an etcd transaction, and the heartbeat's answer waits for them.
_REPEAT_SECONDS = 1.0
_REPEAT_FAILED_SECONDS = 0.25
_SUSPENDED_POLL_SECONDS = 0.1
# However long the lease is, a problem is reported this often. Its end is repeated too, since the server
# stores at most one report in 15 s.
_HEALTH_SECONDS = 8.0
_REPEAT_RECOVERY_SECONDS = 30.0
_BARE_HEDGE_FRACTION = 0.25  # With less of the lease left before work stops, a hedge carries no reports.
_OUTAGE_FRACTION = 0.25
_LEASES_BETWEEN_RECONNECTS = 2
_INTERVALS_OF_PATIENCE = 5
_MAX_TIMEOUT_SECONDS = 50.0  # kube-apiserver ends any request after a minute.
HEALTHY = MemberHealth()


@dataclass(frozen=True)
class Reports:
    """Everything that the member currently has to tell the server."""

    ready: tuple[Report, ...] = ()
    released: tuple[Report, ...] = ()
    stopped: bool = False
    load: LoadReport | None = None  # A load report is sent only once, as the next one replaces a lost one.
    load_at: float = -math.inf  # This makes a load report differ from an earlier one with the same figures.
    wanted_at: float = -math.inf  # A heartbeat should be sent from this time on, even with nothing to report.


@dataclass(frozen=True, eq=False)
class Attempt:
    """One heartbeat request."""

    spec: HeartbeatSpec
    sent_at: float
    timeout: float
    call: HedgedCall
    is_hedge: bool


@dataclass(frozen=True)
class Renewed:
    uid: str
    status: HeartbeatStatus
    after_outage: bool
    sent_at: float = -math.inf
    prompt: bool = False


@dataclass(frozen=True)
class Gone:
    """The registration no longer exists, so no further heartbeat is sent for it."""

    uid: str
    why_deleted: str = ""  # This is the cause that the server names if the member was asked to leave.


class HeartbeatScheduler:
    """Schedules the heartbeats of one registration. A report repeats until it is withdrawn.

    One call is open at a time. It is a heartbeat, its retries and its hedges, and ends with their first
    success. Earlier attempts go on, so their answers can come in any order, and during later calls.
    """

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
        self.hedging = HeartbeatHedging(lease)
        self._rng = rng
        self._due: dict[tuple[bool, Report], float] = {}  # The flag in the key says whether it is a release.
        self._stopped = False
        self._load: LoadReport | None = None
        self._load_sent: LoadReport | None = None
        self._not_before = -math.inf
        self._wanted_interval = 1.0  # This is longer the more members the server has.
        self._without_reports = False
        self._health = health
        self._health_sent_at = self._unhealthy_at = -math.inf
        self._call: HedgedCall | None = None
        self._unanswered: list[Attempt] = []  # These are the open call's attempts that are in flight.
        self._needless: list[Attempt] = []
        self._last_sent_at = self._wanted_at = self._newest_answered = self._outage_noted_at = -math.inf
        self._lost_connection = self.gone = False

    def set_reports(self, reports: Reports) -> None:
        wanted = [(True, r) for r in reports.released] + [(False, r) for r in reports.ready]
        self._due = {key: self._due.get(key, -math.inf) for key in wanted}
        self._stopped, self._wanted_at = reports.stopped, reports.wanted_at
        self._load = None if reports.load is self._load_sent else reports.load

    def due_at(self) -> float:
        """When the next heartbeat is due that is not a hedge."""
        if self._awaits_answer:
            return math.inf
        if self._stopped or self._load is not None or self._wanted_at > self._last_sent_at:
            return self._not_before
        return max(self._not_before, min(self.renew_at, min(self._due.values(), default=math.inf)))

    def hedge_at(self) -> float:
        if not self._unanswered:
            return math.inf
        time = self.hedging.hedge_at(self._unanswered[0].call)
        # A hedge that is only for reports must leave enough of the budget for a renewal.
        return time if self.hedging.budget.tokens > MAX_HEDGES else max(time, self.renew_at)

    def poll(self, now: float, *, suspended: bool) -> Attempt | float:
        """Return a heartbeat to send now, or else the time at which to poll again."""
        if self.gone:
            return math.inf
        if self._health(now) != HEALTHY:
            self._unhealthy_at = now
        due_at = self.due_at()
        if now < self._unhealthy_at + _REPEAT_RECOVERY_SECONDS and not self._awaits_answer:
            due_at = min(due_at, max(self._not_before, self._health_sent_at + _HEALTH_SECONDS))
        if now < (next_at := min(due_at, self.hedge_at())):
            return next_at
        return now + _SUSPENDED_POLL_SECONDS if suspended else self.begin(now, hedge=now < due_at)

    def begin(self, now: float, *, hedge: bool = False) -> Attempt:
        call = self._call = self._call or self.hedging.new_call(now)
        call.sent(now, hedge=hedge)
        self._last_sent_at = now
        self._unanswered.append(Attempt(self._spec(now, hedge=hedge), now, self._timeout(), call, hedge))
        return self._unanswered[-1]

    def finish(
        self, attempt: Attempt, outcome: HeartbeatStatus | Exception, now: float
    ) -> Renewed | Gone | None:
        """Take the answer or the error of an attempt, and return what to pass to the state machine."""
        if self.gone:
            return None
        if _has_code(outcome, 410) or (attempt.spec.stopped and not isinstance(outcome, Exception)):
            self.gone = True
            return Gone(self.member.uid, first_cause(outcome))
        if isinstance(outcome, Exception):
            self._failed(attempt, outcome, now)
            return None
        lease, call, seconds = self.lease, attempt.call, now - attempt.sent_at
        overdue = now - lease.sent_at - renewal_interval(lease.duration, self._wanted_interval)
        after_outage = self.failures > 0 and overdue > lease.duration * _OUTAGE_FRACTION
        if call is self._call:
            self.hedging.answered(call, attempt.sent_at, now, by_hedge=attempt.is_hedge)
            self._needless += (each for each in self._unanswered if each.sent_at > attempt.sent_at)
            self._call, self._unanswered = None, []
            self.failures, self._without_reports = 0, False
        else:
            self.hedging.answered_again(call)
        if attempt.sent_at < self._newest_answered:  # A later attempt has overtaken it, so it is out of date.
            return None
        self._newest_answered = attempt.sent_at
        self.hedging.server_limit = outcome.max_hedges or MAX_HEDGES
        # An answer says nothing about the hedges that were sent after its own attempt.
        lease.renewed(attempt.sent_at, outcome.lease_duration_seconds or lease.duration)
        self._wanted_interval = outcome.interval_milliseconds / 1000
        interval = renewal_interval(lease.duration, self._wanted_interval)
        self.renew_at = attempt.sent_at + interval * self._rng.uniform(0.9, 1.0)
        # Whatever killed one connection may have killed those of the watches, even if a hedge got through.
        if (
            self._lost_connection
            and now >= self._outage_noted_at + lease.duration * _LEASES_BETWEEN_RECONNECTS
        ):
            after_outage = True
        if after_outage:
            self._lost_connection, self._outage_noted_at = False, now
        return Renewed(self.member.uid, outcome, after_outage, attempt.sent_at, call.is_prompt(seconds))

    def take_needless(self) -> list[Attempt]:
        """Return the attempts to cancel. They were sent after one that was only slow, and wait behind it."""
        taken, self._needless = self._needless, []
        return taken

    @property
    def _awaits_answer(self) -> bool:
        return any(not attempt.is_hedge for attempt in self._unanswered)

    def _timeout(self) -> float:
        """A timeout closes the connection, and a new one costs an overloaded server more than the answer.

        So the members of an overloaded server wait for so long that they all reconnect only at a low rate.
        """
        usual = min(20.0, max(5.0 if self._stopped else 1.0, self.lease.duration / 3))
        patient = min(_MAX_TIMEOUT_SECONDS, _INTERVALS_OF_PATIENCE * self._wanted_interval)
        return max(usual, patient) if self.hedging.overloaded else usual

    def _spec(self, now: float, *, hedge: bool) -> HeartbeatSpec:
        if self._stopped:
            return HeartbeatSpec(member=self.member, stopped=True)
        urgent = hedge and self.lease.stop_at - now < self.lease.duration * _BARE_HEDGE_FRACTION
        if self._without_reports or urgent:
            return HeartbeatSpec(member=self.member)
        chosen = heapq.nsmallest(MAX_REPORTS, self._due, key=self._due.__getitem__)
        for key in chosen:
            self._due[key] = now + _REPEAT_SECONDS
        load, self._load = self._load, None
        self._load_sent = load or self._load_sent
        self._health_sent_at = now
        return HeartbeatSpec(
            member=self.member,
            ready=[report for is_release, report in chosen if not is_release],
            released=[report for is_release, report in chosen if is_release],
            load=load or (self._unanswered[-1].spec.load if hedge else None),
            health=self._health(now),
        )

    def _failed(self, attempt: Attempt, error: Exception, now: float) -> None:
        if attempt.call is not self._call:
            self._lost_connection |= isinstance(error, Unreachable)
            return
        self._unanswered.remove(attempt)
        if _has_code(error, 429):
            attempt.call.refused()
        if not attempt.is_hedge:
            if now - attempt.sent_at >= 0.9 * attempt.timeout:
                self.hedging.timed_out()
            self._schedule_retry(attempt, error, now)

    def _schedule_retry(self, attempt: Attempt, error: Exception, now: float) -> None:
        self.failures += 1
        affordable = self.lease.duration / 8  # A longer wait would put the lease at risk.
        if now < self.lease.stop_at and not _has_code(error, 429):  # The retry may need time for hedges.
            affordable = min(affordable, max(affordable, self.lease.stop_at - now) / 4)
        elif now >= self.lease.deadline:  # Haste would no longer save the lease.
            affordable = max(affordable, min(2.0, self.lease.duration / 4))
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


def _has_code(outcome: object, code: int) -> bool:
    return isinstance(outcome, ApiError) and outcome.code == code
