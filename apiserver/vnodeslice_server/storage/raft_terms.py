"""Decides whether the end of an etcd lease proves that the lease ran out. See safety rule 7.

Only etcd's leader times leases. A leader that was frozen and deposed wakes up believing that it still leads,
and may make the new leader revoke leases that were renewed there (etcd#15247). etcd 3.4.31 and 3.5.13 made
that rarer, but 3.5.16 still does it. So after each election, lease expiries are in doubt until every etcd
member has been seen in the new raft term, which proves that the old leader knows that it was deposed.
"""

import math
from collections.abc import Collection, Mapping

IN_FLIGHT_SECONDS = 10.0
"""How long to allow for revocations that a deposed leader had already begun. With our election timeout,
etcd abandons them after 7.5 s."""


class RaftTermTracker:
    def __init__(self) -> None:
        self.doubt_until = math.inf
        """Unless there is another election, etcd revokes no lease early after this time."""
        self._agreed_term: int | None = None

    @property
    def agreed(self) -> bool:
        """Whether every etcd member has been seen in the latest term."""
        return self._agreed_term is not None

    def observe(self, term: int) -> None:
        """Record the raft term of an etcd response. Call this before using anything else in the response."""
        if term != self._agreed_term:
            self._agreed_term, self.doubt_until = None, math.inf

    def record_poll(self, members: Collection[int], terms: Mapping[int, int], now: float) -> None:
        """`members` has the id of every etcd member, and `terms` has the term of each one that answered."""
        if terms.keys() == set(members) and len(set(terms.values())) == 1:
            self._agreed_term = next(iter(terms.values()))
            self.doubt_until = now + IN_FLIGHT_SECONDS if len(members) > 1 else -math.inf
