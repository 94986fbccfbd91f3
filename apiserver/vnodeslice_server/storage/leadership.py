"""Whether the end of a lease shows that it has run out. Pure.

Only etcd's leader keeps leases' time. One that was frozen and deposed wakes believing that it still leads,
and may have the new leader revoke leases that have long been renewed there (etcd#15247). etcd 3.4.31 and
3.5.13 made that rarer, but 3.5.16 still does it. So every election casts a doubt, which lasts until each
member of etcd has been seen in the new term, and so knows that it does not lead.
"""

import math
from collections.abc import Collection, Mapping

IN_FLIGHT_SECONDS = 10.0
"""For revocations that a deposed leader had already begun. With our election timeout it gives up in 7.5 s."""


class Leadership:
    def __init__(self) -> None:
        self.doubt_until = math.inf
        """No lease is revoked early after this time, in the term that was last seen."""
        self._agreed: int | None = None

    @property
    def agreed(self) -> bool:
        return self._agreed is not None

    def saw(self, term: int) -> None:
        """The raft term of an answer from etcd, before anything else in that answer is used."""
        if term != self._agreed:
            self._agreed, self.doubt_until = None, math.inf

    def surveyed(self, members: Collection[int], terms: Mapping[int, int], now: float) -> None:
        """`members` are all of etcd's, by id, and `terms` are those of the ones that answered."""
        if terms.keys() == set(members) and len(set(terms.values())) == 1:
            self._agreed = next(iter(terms.values()))
            self.doubt_until = now + IN_FLIGHT_SECONDS if len(members) > 1 else -math.inf
