"""How long a member's two watches on the ring's API last, and how soon they come back once broken."""

from typing import NamedTuple

from vnodeslice._api.kinds import RingSpec

_PROMPT_LEASE_SECONDS = 10
_OWN_WATCH_SECONDS = 300.0


class Pace(NamedTuple):
    seconds: float
    spread: float = 0.0
    """A broken watch waits a random time up to this.

    A replica that goes takes thousands of connections along. If all came back at once, heartbeats would wait
    behind the watches' handshakes. Rings of that size have long leases, and so have said that they can wait.
    """


def slices_pace(spec: RingSpec, lease: float) -> Pace:
    """A dead watch must be noticed before a slice that drains unseen gets its member evicted.

    One that fails for the warm timeout stops the heartbeats, so it gets several attempts in that time.
    """
    spread = min(max(0, lease - _PROMPT_LEASE_SECONDS) / 3, spec.warm_timeout_seconds / 4)
    return Pace(max(10.0, (spec.drain_timeout_seconds + lease) / 2), spread)


def registration_pace(lease: float) -> Pace:
    """It is not urgent: a heartbeat's answer tells the same."""
    return Pace(_OWN_WATCH_SECONDS, max(0, lease - _PROMPT_LEASE_SECONDS))


def ended_early(lasted: float, asked: float) -> bool:
    """As a replica ends its watches when it shuts down. A timeout is asked for in whole seconds."""
    return lasted < asked - 2.0
