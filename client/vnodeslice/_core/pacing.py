"""How long a member's two watches on the ring's API last, and how soon they come back once broken.

A replica that goes takes thousands of connections along. If all came back at once, heartbeats would wait
behind the watches' handshakes. So in a large ring the heartbeats go first, then the watches of slices, and
then those of registrations. Such a ring has long leases, and so has said that it can wait.
"""

from random import Random
from typing import NamedTuple

from vnodeslice._api.kinds import RingSpec

_PROMPT_LEASE_SECONDS = 10
_SLICES_PER_SECOND = 200
_OWN_WATCH_SECONDS = 300.0


class Pace(NamedTuple):
    seconds: float
    longest_rest: float = 0.0

    def rest(self, failures: int, rng: Random) -> float:
        """Before a watch that has broken, or ended early, is resumed. Only its first wait is long."""
        return self.longest_rest * (rng.uniform(0.5, 1) if failures <= 1 else rng.uniform(0, 0.25))


def slices_pace(spec: RingSpec, lease: float) -> Pace:
    """A dead watch must be noticed before a slice that drains unseen gets its member evicted.

    One that fails for the warm timeout stops the heartbeats, so it gets several attempts in that time.
    """
    rest = min(_slack(spec, lease), spec.warm_timeout_seconds) / 2
    return Pace(max(10.0, (spec.drain_timeout_seconds + lease) / 2), rest)


def registration_pace(spec: RingSpec, lease: float) -> Pace:
    """It is not urgent: a heartbeat's answer tells the same."""
    return Pace(_OWN_WATCH_SECONDS, 1.5 * _slack(spec, lease))


def ended_early(lasted: float, asked: float) -> bool:
    """As a replica ends its watches when it shuts down. A timeout is asked for in whole seconds."""
    return lasted < asked - 2.0


def _slack(spec: RingSpec, lease: float) -> float:
    """The slices stand for the ring's size, since a member's count of its peers may be long out of date."""
    return min(max(0, lease - _PROMPT_LEASE_SECONDS), spec.slices / _SLICES_PER_SECOND)
