"""The member's log: what it holds, and why it waits, without a line for every slice or every retry."""

import logging
import math
from collections import Counter
from collections.abc import Callable

from vnodeslice import _clock
from vnodeslice._core.gate import Stage, Tenure
from vnodeslice._core.membership import Membership

log = logging.getLogger("vnodeslice")

_REPEAT_SECONDS = 30.0
_SUMMARY_SECONDS = 1.0
_SLOW_BARRIER_SECONDS = 5.0


class Complaint:
    """A lasting trouble. It is logged when it begins, changes or ends, and now and then in between."""

    def __init__(self) -> None:
        self.text = ""
        self._said_at = -math.inf

    def say(self, text: str) -> None:
        now = _clock.now()
        if now - self._said_at >= (_REPEAT_SECONDS if text == self.text else _SUMMARY_SECONDS):
            log.warning("%s", text)
            self._said_at = now
        self.text = text

    def clear(self, relief: str = "") -> None:
        if self.text and relief:
            log.info("%s", relief)
        self.text = ""
        self._said_at = -math.inf


class Narrator:
    """A listener of the membership."""

    def __init__(self, membership: Membership, laggards: Callable[[Tenure], list[str]]) -> None:
        self._membership = membership
        self._laggards = laggards
        self._news: Counter[str] = Counter()
        self._summed_up_at = -math.inf
        self._lease = Complaint()
        self._barrier = Complaint()
        self._idle = Complaint()
        self._idle_since = math.inf

    def opened(self, tenure: Tenure, now: float) -> None:
        self._news["opened"] += 1
        log.debug("Opened slice %s with token %d", tenure.slice, tenure.epoch)

    def closed(self, tenure: Tenure, now: float) -> None:
        self._news[f"closed because {tenure.why_closed}"] += 1
        log.debug("Closed slice %s: %s", tenure.slice, tenure.why_closed)

    def released(self, tenure: Tenure, now: float) -> None:
        log.debug("Released slice %s", tenure.slice)

    def tell(self, now: float) -> None:
        if now - self._summed_up_at < _SUMMARY_SECONDS:
            return
        self._summed_up_at = now
        membership = self._membership
        if self._news:
            count = sum(tenure.stage is Stage.OPEN for tenure in membership.tenures.values())
            news = ", ".join(f"{number} {what}" for what, number in self._news.items())
            log.info("Working on %d of %d slices (%s)", count, membership.spec.slices, news)
            self._news.clear()
        if membership.uid and not membership.gate.in_time(now):
            self._lease.say("Work is paused: the lease has not been renewed in time")
        else:
            self._lease.clear("Work resumes: the lease is renewed" if membership.uid else "")
        slow = membership.longest_at_barrier(since=now - _SLOW_BARRIER_SECONDS)
        if slow is not None:
            self._barrier.say(f"Slices are waiting for the caches of {', '.join(self._laggards(slow))}")
        else:
            self._barrier.clear()
        idle = membership.uid and not membership.shown and not membership.leaving
        self._idle_since = min(self._idle_since, now) if idle else math.inf
        if now - self._idle_since < _SLOW_BARRIER_SECONDS + 5 * membership.spec.settle_seconds:
            self._idle.clear()
        elif not self._idle.text:
            self._idle.say(
                "Waiting for slices: the ring has given this member none. It may be paused, or have more "
                "members than slices; or this member's weight is 0, or it is backed off"
            )
