"""Decides whether a new Member may register now, and otherwise when it should try again.

Every member is a lasting load, so a server that admits too many costs all of them their leases. The sign of
that is how long a trivial request to kube-apiserver takes beyond its minimum. That *delay* grows when either
this replica or kube-apiserver lacks CPU, and heartbeats wait for both. No client can forge it.
"""

import math
import statistics
from collections import Counter, deque
from typing import Literal, NamedTuple

Reason = Literal["full", "overloaded", "concurrency"]

FEW_MEMBERS = 100
"""A server with fewer members only limits bursts. A namespace with fewer is refused only in an overload."""
FULL_SECONDS = 0.05
OVERLOADED_SECONDS = 0.25
_STAYS_FULL_SECONDS = 5.0
_FIRST_GAP_SECONDS, _MAX_GAP_SECONDS, _GAP_GROWTH, _GAP_HALF_LIFE_SECONDS = 0.1, 25.0, 4, 30.0
_RECENT_SAMPLES, _SAMPLES_FOR_MINIMUM = 3, 600
_IN_FLIGHT_PER_NAMESPACE, _IN_FLIGHT = 4, 32
_RETRIES_PER_SECOND: dict[Reason, int] = {"full": 2, "overloaded": 25, "concurrency": 100}
_MAX_RETRY_SECONDS = 30


class Refusal(NamedTuple):
    reason: Reason
    retry_after_seconds: int


class Applicant(NamedTuple):
    namespace: str
    members_in_namespace: int
    members: int
    returning: bool
    """Whether its process has lost a lease. The server has carried that member before."""


class _Growth:
    """Each time that growth has filled the server, it grows more slowly. Otherwise every quiet moment would
    admit more members, until there were no quiet moments.
    """

    def __init__(self) -> None:
        self._gap, self._filled_at, self._filled_by = 0.0, 0.0, 0
        self._grew_at = -math.inf

    def filled(self, members: int, now: float) -> None:
        if members > self._filled_by or self._gap_at(now) < _FIRST_GAP_SECONDS / _GAP_GROWTH:
            self._gap = min(_MAX_GAP_SECONDS, max(_FIRST_GAP_SECONDS, _GAP_GROWTH * self._gap_at(now)))
            self._filled_at, self._filled_by = now, members

    def is_too_fast(self, members: int, now: float) -> bool:
        return members >= self._filled_by and now < self._grew_at + self._gap_at(now)

    def grew(self, now: float) -> None:
        self._grew_at = now

    def _gap_at(self, now: float) -> float:
        return self._gap * math.exp2(-max(0, now - self._filled_at) / _GAP_HALF_LIFE_SECONDS)


class MemberAdmission:
    def __init__(self) -> None:
        self.in_flight: Counter[str] = Counter()
        """The registrations that have been admitted and have not finished, by namespace."""
        self._round_trips: deque[float] = deque(maxlen=_SAMPLES_FOR_MINIMUM)
        self._recent: deque[float] = deque(maxlen=_RECENT_SAMPLES)
        self._probe_sent_at = math.inf
        self._full_until = -math.inf
        self._growth = _Growth()
        self._next_retry_at: dict[tuple[str, Reason], float] = {}

    def probe_sent(self, now: float) -> None:
        self._probe_sent_at = now

    def probe_ended(self, members: int, now: float) -> None:
        self._round_trips.append(now - self._probe_sent_at)
        self._recent.append(self._round_trips[-1] - min(self._round_trips))
        self._probe_sent_at = math.inf
        if self.delay(now) >= FULL_SECONDS:
            if not self.is_full(now):
                self._growth.filled(members, now)
            self._full_until = now + _STAYS_FULL_SECONDS
        self._next_retry_at = {key: time for key, time in self._next_retry_at.items() if time > now}

    def probes_paused(self) -> None:
        self._recent.clear()
        self._next_retry_at.clear()

    def delay(self, now: float) -> float:
        """One slow probe may be a garbage collection, so it counts only while it has no answer."""
        usual = statistics.median_low(self._recent) if len(self._recent) == _RECENT_SAMPLES else 0.0
        waiting = now - self._probe_sent_at - min(self._round_trips, default=0.0)
        return max(usual, waiting) if waiting >= OVERLOADED_SECONDS else usual

    def is_full(self, now: float) -> bool:
        return now < self._full_until

    def admit(self, applicant: Applicant, now: float) -> Refusal | None:
        """Without a refusal, the caller must call `finished` later."""
        reason = self._why_refused(applicant, now)
        if reason is None:
            self.in_flight[applicant.namespace] += 1
            self._growth.grew(now)
            return None
        # Each refusal names a later time than the last, so that those who wait are a small and steady load.
        key = applicant.namespace, reason
        after = max(now, self._next_retry_at.get(key, now)) + 1 / _RETRIES_PER_SECOND[reason]
        self._next_retry_at[key] = after = min(after, now + _MAX_RETRY_SECONDS)
        return Refusal(reason, max(1, round(after - now)))

    def finished(self, namespace: str) -> None:
        self.in_flight -= Counter([namespace])

    def _why_refused(self, applicant: Applicant, now: float) -> Reason | None:
        in_flight, own_in_flight = self.in_flight.total(), self.in_flight[applicant.namespace]
        if applicant.members < FEW_MEMBERS:
            return "concurrency" if in_flight >= _IN_FLIGHT else None
        large = applicant.members_in_namespace >= FEW_MEMBERS
        full = self.is_full(now) or self._growth.is_too_fast(applicant.members, now)
        if full and large and not applicant.returning:
            return "full"
        if self.delay(now) >= (FULL_SECONDS if large else OVERLOADED_SECONDS):
            return "overloaded"
        return "concurrency" if own_in_flight >= _IN_FLIGHT_PER_NAMESPACE or in_flight >= _IN_FLIGHT else None
