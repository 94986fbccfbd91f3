"""How long a member's watches last, and how soon they reconnect.

When a server replica goes away, thousands of connections break. If all of them came back at once, heartbeats
would wait behind the TLS handshakes of watches. So in a large ring the heartbeats reconnect first, and then
the slice watches. Only a ring with long leases delays its watches in this way.
"""

import math

from vnodeslice._api.kinds import RingSpec
from vnodeslice._informer.watch_timing import WatchTiming
from vnodeslice._membership.lease import renewal_interval

_SHORT_LEASE_SECONDS = 10
_SLICES_PER_SECOND = 200
_LONG_WATCH_SECONDS = 300.0


def silence_seconds(spec: RingSpec, lease: float) -> float:
    """A dead slice watch must be noticed before the member is evicted for not releasing a draining slice."""
    return max(10.0, (spec.drain_timeout_seconds + lease) / 2)


def slice_watch_timing(spec: RingSpec, lease: float, *, bookmarks: bool = True) -> WatchTiming:
    """Without regular bookmarks, only the end of a watch shows that it was alive.

    A member must learn of a move well within the warm timeout. A server that sends bookmarks also names the
    last change in the answer to a heartbeat, which ends the delay. If those come often, it can be long.
    """
    if bookmarks and renewal_interval(lease, math.inf) <= spec.warm_timeout_seconds / 2:
        delay = _long_delay(spec, lease)
    else:
        delay = min(_slack(spec, lease), spec.warm_timeout_seconds) / 2
    return WatchTiming(_LONG_WATCH_SECONDS if bookmarks else silence_seconds(spec, lease), delay)


def member_watch_timing(spec: RingSpec, lease: float) -> WatchTiming:
    """Only a server of version 0.1.0 needs this watch. It is not urgent, as heartbeats tell the phase too."""
    return WatchTiming(_LONG_WATCH_SECONDS, _long_delay(spec, lease))


def _long_delay(spec: RingSpec, lease: float) -> float:
    return 1.5 * _slack(spec, lease)


def _slack(spec: RingSpec, lease: float) -> float:
    """The number of slices stands for the ring's size, since the count of members may be long out of date."""
    return min(max(0, lease - _SHORT_LEASE_SECONDS), spec.slices / _SLICES_PER_SECOND)
