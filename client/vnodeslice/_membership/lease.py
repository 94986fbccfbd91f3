"""How long a member may work after a successful heartbeat.

The times are fractions of the lease duration, counted from the moment when the heartbeat was *sent*:

    0          0.25 to 0.45    0.7                  0.9              1
    sent ───── next heartbeat ─ work is cancelled ── deadline ─────── etcd may expire the lease
"""

import math

RENEW_FRACTION = 0.25
STOP_FRACTION = 0.7
DEADLINE_FRACTION = 0.9  # The rest is the margin for clocks that run at different rates.
_LATEST_RENEW_FRACTION = 0.45
_SECONDS_TO_RENEW = 3.0  # A late heartbeat still leaves this much time, which outlasts an etcd election.


def renewal_interval(duration: float, wanted: float = 0.0) -> float:
    """A server with many members wants them to renew later, which leaves less time to outlast an outage."""
    latest = min(duration * _LATEST_RENEW_FRACTION, duration * STOP_FRACTION - _SECONDS_TO_RENEW)
    return max(duration * RENEW_FRACTION, min(wanted, latest))


class Lease:
    """One thread renews the lease, and any thread may read it, because its times only ever grow."""

    def __init__(self, duration: float) -> None:
        self.duration = duration
        self.sent_at = -math.inf
        self.stop_at = -math.inf
        self.deadline = -math.inf

    def renewed(self, sent_at: float, duration: float) -> None:
        """Count from when the request was sent, since etcd may have renewed at any moment after that."""
        self.duration = duration
        self.sent_at = max(self.sent_at, sent_at)
        self.deadline = max(self.deadline, sent_at + duration * DEADLINE_FRACTION)
        self.stop_at = max(self.stop_at, sent_at + duration * STOP_FRACTION)
