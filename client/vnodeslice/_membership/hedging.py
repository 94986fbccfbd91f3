"""When a request that has no answer yet is sent again beside the first attempt, which is called hedging.

The replica on a lost node stays a ready endpoint for most of a minute, and swallows its share of the
requests. To get past it takes many attempts, but many attempts would also feed an overload. The answers tell
the two apart: with a lost replica some attempt is answered promptly and the others never, and under overload
they are all answered late. So only the first kind of hedge is refunded.
"""

import math
from collections.abc import Callable

from vnodeslice._membership.lease import Lease

MAX_HEDGES = 16  # If each attempt is lost with a chance of a half, all 17 are lost once in 131,072 calls.
MAX_TOKENS = 2 * MAX_HEDGES  # The call that waits for an etcd election is slow, and another must follow it.
_TOKENS_PER_PROMPT_ANSWER = 0.25
_PROMPT_FRACTION = 1 / 16
_GAPS_IN_TIME_LEFT = 4
_LONGEST_GAP_FRACTION = 1 / 8
_LAST_ANSWER_FRACTION = 0.03  # The last hedge leaves this much time for its answer.
_LEASES_TO_REMEMBER_A_LOSS = 6
_SLOW_CALLS_IN_OVERLOAD = 2
_REQUEST_FRACTION_IF_PROMPT = 1 / 40
_REQUEST_FRACTION_IF_SLOW = 1 / 4
_MIN_REQUEST_SECONDS = 0.25
_MIN_JOIN_SECONDS = 1.0
_JOIN_GAP_GROWTH = 2


def prompt_seconds(lease_duration: float) -> float:
    """An answer within this time is prompt. An attempt that takes longer is hedged."""
    return lease_duration * _PROMPT_FRACTION


class HedgeBudget:
    """Each hedge costs a token, and only prompt answers earn tokens."""

    def __init__(self) -> None:
        self.tokens = float(MAX_TOKENS)

    def add(self, tokens: float) -> None:
        self.tokens = min(MAX_TOKENS, max(0.0, self.tokens + tokens))


class HedgedCall:
    """The attempts to get one answer. The caller leaves each attempt running when it sends the next."""

    def __init__(
        self,
        budget: HedgeBudget,
        prompt: float,
        now: float,
        *,
        growth: float = 1,
        on_answer: Callable[[float], None] = lambda seconds: None,
    ) -> None:
        self._budget = budget
        self._prompt = prompt
        self._growth = growth  # Each gap between hedges is this many times the one before.
        self.last_sent_at = now
        self._hedges = 0
        self._refused = self._refunded = False
        self._on_answer = on_answer

    def may_hedge(self, limit: int = MAX_HEDGES) -> bool:
        return not self._refused and self._hedges < limit and self._budget.tokens >= 1

    def hedge_at(self) -> float:
        """When to send the next hedge, for a request that has no deadline."""
        return self.last_sent_at + self._prompt * self._growth**self._hedges if self.may_hedge() else math.inf

    def sent(self, now: float, *, hedge: bool) -> None:
        self.last_sent_at = now
        if hedge:
            self._hedges += 1
            self._budget.add(-1)

    def refused(self) -> None:
        """The server has said or shown that it is overloaded."""
        self._refused = True

    def is_prompt(self, seconds: float) -> bool:
        return seconds <= self._prompt and not self._refused

    def answered(self, seconds: float) -> None:
        """The first answer has come, so many seconds after its own attempt was sent."""
        self._on_answer(seconds)
        if self.is_prompt(seconds):
            self._refunded = True
            self._budget.add(self._hedges + _TOKENS_PER_PROMPT_ANSWER)

    def answered_again(self) -> None:
        """Another attempt was only slow, and not lost, so a server has done the work twice."""
        if self._refunded:
            self._budget.add(-1)


class HeartbeatHedging:
    """Hedges heartbeats as late as it can, because after a stall all members would hedge at once."""

    def __init__(self, lease: Lease) -> None:
        self.budget = HedgeBudget()
        self.server_limit = MAX_HEDGES
        self._lease = lease
        self._slow_calls = 0  # So many in a row were answered late, or timed out.
        self._lost_at = -math.inf  # At this time a hedge was answered promptly, and no other attempt was.

    @property
    def overloaded(self) -> bool:
        """An etcd election delays one call. A server with few members can afford their hedges in any case."""
        return self._slow_calls >= _SLOW_CALLS_IN_OVERLOAD and self.server_limit < MAX_HEDGES

    def registered(self, seconds: float) -> None:
        """The registration took this long. Until the server has named its limit, that is all there is."""
        if seconds > prompt_seconds(self._lease.duration):
            self.server_limit, self._slow_calls = 1, 1

    def timed_out(self) -> None:
        self._slow_calls += 1

    def new_call(self, now: float) -> HedgedCall:
        return HedgedCall(self.budget, prompt_seconds(self._lease.duration), now)

    def hedge_at(self, call: HedgedCall) -> float:
        duration, stop_at, last = self._lease.duration, self._lease.stop_at, call.last_sent_at
        if self.overloaded or not call.may_hedge(self.limit(last)):
            return math.inf
        time_left = stop_at - duration * _LAST_ANSWER_FRACTION - last
        if time_left <= 0:
            return call.hedge_at()
        gaps = min(_GAPS_IN_TIME_LEFT, self.limit(last) + 1)
        return last + min(time_left / gaps, duration * _LONGEST_GAP_FRACTION)

    def limit(self, now: float) -> int:
        """A server with many members allows few hedges, until a member has seen that attempts get lost."""
        replica_is_lost = now < self._lost_at + self._lease.duration * _LEASES_TO_REMEMBER_A_LOSS
        return MAX_HEDGES if replica_is_lost else min(MAX_HEDGES, self.server_limit)

    def answered(self, call: HedgedCall, sent_at: float, now: float, *, by_hedge: bool) -> None:
        call.answered(now - sent_at)
        self._slow_calls = 0 if call.is_prompt(now - sent_at) else self._slow_calls + 1
        if self._slow_calls:
            self._lost_at = -math.inf
        elif by_hedge:
            self._lost_at = now

    def answered_again(self, call: HedgedCall) -> None:
        call.answered_again()
        self._lost_at = -math.inf


class RequestHedging:
    """Hedges a member's other requests, and the opening of its watches, from a budget of their own.

    Heartbeats show whether the server is busy, as it is when thousands of watches reconnect.
    """

    def __init__(self) -> None:
        self.budget = HedgeBudget()
        self.last_answer_seconds = 0.0
        self._prompt_until: float | None = None
        self._prompt_fraction = _REQUEST_FRACTION_IF_PROMPT

    def heartbeat_answered(
        self, sent_at: float, lease_duration: float, *, prompt: bool, limit: int = 0
    ) -> None:
        """The fewer hedges the server allows a heartbeat, the later other requests are hedged."""
        slowdown = max(1.0, MAX_HEDGES / (limit or MAX_HEDGES))
        self._prompt_fraction = min(_REQUEST_FRACTION_IF_SLOW, _REQUEST_FRACTION_IF_PROMPT * slowdown)
        self._prompt_until = sent_at + lease_duration / 2 if prompt else -math.inf

    def timed_out(self) -> None:
        """Every attempt of a request went unanswered, which a lost replica seldom causes."""
        self.last_answer_seconds = math.inf

    def registration_ended(self) -> None:
        self._prompt_until = None

    def new_call(self, lease_duration: float, now: float) -> HedgedCall:
        if self._prompt_until is None:  # After an outage, every member registers at the same moment.
            gap = max(_MIN_JOIN_SECONDS, prompt_seconds(lease_duration))
            call = HedgedCall(self.budget, gap, now, growth=_JOIN_GAP_GROWTH, on_answer=self._answered)
            if self.last_answer_seconds > gap:
                call.refused()
            return call
        fraction = self._prompt_fraction if now < self._prompt_until else _REQUEST_FRACTION_IF_SLOW
        gap = max(_MIN_REQUEST_SECONDS, lease_duration * fraction)
        return HedgedCall(self.budget, gap, now, on_answer=self._answered)

    def _answered(self, seconds: float) -> None:
        self.last_answer_seconds = seconds
