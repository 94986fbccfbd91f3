"""How long a member's watches on its slices and its Member last, and how soon they reconnect.

When a server replica goes away, thousands of connections break. If all of them came back at once, heartbeats
would wait behind the TLS handshakes of watches. So in a large ring the heartbeats reconnect first, then the
slice watches, and then the Member watches. Only a ring with long leases delays its watches in this way.
"""

from vnodeslice._api.kinds import RingSpec
from vnodeslice._informer.watch_timing import WatchTiming

_SHORT_LEASE_SECONDS = 10
_SLICES_PER_SECOND = 200
_MEMBER_WATCH_SECONDS = 300.0


def slice_watch_timing(spec: RingSpec, lease: float) -> WatchTiming:
    """A dead slice watch must be noticed before the member is evicted for not releasing a draining slice.

    A watch that fails for the whole warm timeout suspends the heartbeats, so it is retried well before that.
    """
    delay = min(_slack(spec, lease), spec.warm_timeout_seconds) / 2
    return WatchTiming(max(10.0, (spec.drain_timeout_seconds + lease) / 2), delay)


def member_watch_timing(spec: RingSpec, lease: float) -> WatchTiming:
    """The Member watch is not urgent, because the answer to a heartbeat carries the same information."""
    return WatchTiming(_MEMBER_WATCH_SECONDS, 1.5 * _slack(spec, lease))


def _slack(spec: RingSpec, lease: float) -> float:
    """The number of slices stands for the ring's size, since the count of members may be long out of date."""
    return min(max(0, lease - _SHORT_LEASE_SECONDS), spec.slices / _SLICES_PER_SECOND)
