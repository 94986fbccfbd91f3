"""How long a member's two watches on the ring's API last, and how soon they come back once broken.

A replica that goes takes thousands of connections along. If all came back at once, heartbeats would wait
behind the watches' handshakes. So in a large ring the heartbeats go first, then the watches of slices, and
then those of registrations. Such a ring has long leases, and so has said that it can wait.
"""

import math
from random import Random
from typing import NamedTuple

from vnodeslice._api.kinds import RingSpec

_PROMPT_LEASE_SECONDS = 10
_SLICES_PER_SECOND = 200
_SOUND_SECONDS = 10.0
_OWN_WATCH_SECONDS = 300.0


class Pace(NamedTuple):
    seconds: float
    longest_rest: float = 0.0


class Rests:
    """Of one watch. One that has rested gets no other long rest until it has been open for a while."""

    def __init__(self, pace: Pace, rng: Random) -> None:
        self._longest, self._rng = pace.longest_rest, rng
        self._rested = False
        self._opened_at = math.inf

    def opened(self, now: float) -> None:
        self._opened_at = min(self._opened_at, now)

    def after(self, began: float, asked: float, now: float) -> float:
        """How long to wait, now that an attempt has ended which was to last for `asked` seconds.

        One that went silent waits no longer, as it may have missed much. A timeout is in whole seconds.
        """
        rested = self._rested and now - self._opened_at < _SOUND_SECONDS
        self._opened_at, self._rested = math.inf, now - began < asked - 2.0
        if not self._rested:
            return 0.0
        return self._longest * (self._rng.uniform(0, 0.25) if rested else self._rng.uniform(0.5, 1))


def slices_pace(spec: RingSpec, lease: float) -> Pace:
    """A dead watch must be noticed before a slice that drains unseen gets its member evicted.

    One that fails for the warm timeout stops the heartbeats, so it gets several attempts in that time.
    """
    rest = min(_slack(spec, lease), spec.warm_timeout_seconds) / 2
    return Pace(max(10.0, (spec.drain_timeout_seconds + lease) / 2), rest)


def registration_pace(spec: RingSpec, lease: float) -> Pace:
    """It is not urgent: a heartbeat's answer tells the same."""
    return Pace(_OWN_WATCH_SECONDS, 1.5 * _slack(spec, lease))


def _slack(spec: RingSpec, lease: float) -> float:
    """The slices stand for the ring's size, since a member's count of its peers may be long out of date."""
    return min(max(0, lease - _PROMPT_LEASE_SECONDS), spec.slices / _SLICES_PER_SECOND)
