"""`balanceBy: Count`: each member gets its share of the slices, by moving as few as the shares allow."""

import heapq
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, islice

from vnodeslice._api.kinds import RingSpec
from vnodeslice_server.balancer.allocation import Allocation, Move, Supply
from vnodeslice_server.balancer.phases import MemberEntry, SliceEntry
from vnodeslice_server.balancer.shares import Claim, shares
from vnodeslice_server.balancer.view import RingView


class ByCount(Allocation):
    def __init__(self, view: RingView, spec: RingSpec, supply: Supply, now: float) -> None:
        super().__init__(view, spec, supply, now)
        held, pinned, claim = self._held.get, self._pinned.get, cache(Claim)  # most claims are alike
        claims = [
            claim(view.weights[uid], held(uid, 0), pinned(uid, 0), self._most(uid)) for uid in self._takers
        ]
        quotas = dict(zip(self._takers, shares(spec.slices, claims), strict=True))
        self._wanting = {uid: gap for uid, quota in quotas.items() if (gap := quota - held(uid, 0)) > 0}
        self._surplus = {uid: gap for uid in view.weights if (gap := held(uid, 0) - quotas.get(uid, 0)) > 0}
        self._neediest = [(-gap, order, uid) for order, (uid, gap) in enumerate(self._wanting.items())]
        heapq.heapify(self._neediest)
        self._by_identity = {self._takers[uid].obj.spec.identity: uid for uid in self._wanting}

    @property
    def even(self) -> bool:
        return not self._misplaced and not (self._wanting and self._surplus)

    def house(self, pieces: list[SliceEntry]) -> Iterator[tuple[SliceEntry, MemberEntry | None]]:
        strangers = []
        for piece in pieces:
            if member := self._pins.get(piece.obj.spec.index) or self._former_owner(piece):
                self._misplaced.pop(piece.obj.spec.index, None)
                yield piece, member
            else:
                strangers.append(piece)
        for piece in strangers:
            yield piece, self._next_taker()

    def rebalance(self) -> Iterator[Move]:
        yield from self._moves_to_pins()
        if not self._wanting:
            return
        surplus, chosen = dict(self._surplus), set()
        for uid in surplus:
            for piece in self._spare(uid):
                if not surplus[uid]:
                    break
                if member := self._former_owner(piece):
                    surplus[uid] -= 1
                    chosen.add(piece.key)
                    yield piece, member
        for uid, count in surplus.items():
            for piece in islice((piece for piece in self._spare(uid) if piece.key not in chosen), count):
                if member := self._next_taker():
                    yield piece, member

    def _most(self, uid: str) -> int:
        return min(self._cap, self._held[uid]) if uid in self._barred else self._cap

    def _spare(self, uid: str) -> Iterable[SliceEntry]:
        """What a member could give up: first what it has not got yet, then what it got last."""
        warming, resting = self._supply.warming.get(uid, {}), self._view.resting.get(uid, {})
        pieces = chain(warming.values(), reversed(resting.values()))
        return (piece for piece in pieces if piece.obj.spec.index not in self._pins)

    def _former_owner(self, piece: SliceEntry) -> MemberEntry | None:
        status = piece.obj.status
        if status.owner and status.owner.uid in self._wanting:
            return self._give(status.owner.uid)  # it is Warming, and need not move after all
        for identity in (status.owner.identity if status.owner else "", status.last_identity):
            if (uid := self._by_identity.get(identity)) in self._wanting:
                return self._give(uid)
        return None

    def _next_taker(self) -> MemberEntry | None:
        while self._neediest:
            gap, order, uid = self._neediest[0]
            if uid not in self._wanting:
                heapq.heappop(self._neediest)
            elif -gap != self._wanting[uid]:
                heapq.heapreplace(self._neediest, (-self._wanting[uid], order, uid))
            else:
                return self._give(uid)
        return None

    def _give(self, uid: str) -> MemberEntry:
        self._wanting[uid] -= 1
        if not self._wanting[uid]:
            del self._wanting[uid]
        return self._takers[uid]
