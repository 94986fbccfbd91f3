"""`balanceBy: Count`: gives each member its weighted share of the slices, with the fewest possible moves."""

import heapq
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, islice

from vnodeslice._api.kinds import RingSpec
from vnodeslice_server.balancer.plan.allocation import Allocation, Move, UnsettledSlices
from vnodeslice_server.balancer.plan.phases import MemberEntry, SliceEntry
from vnodeslice_server.balancer.plan.shares import Demand, shares
from vnodeslice_server.balancer.plan.view import RingView


class ByCount(Allocation):
    def __init__(self, view: RingView, spec: RingSpec, unsettled: UnsettledSlices, now: float) -> None:
        super().__init__(view, spec, unsettled, now)
        count, pinned = self._counts.get, self._pin_counts.get
        demand = cache(Demand)  # Most members have equal demands, so they can share one tuple.
        demands = [
            demand(view.weights[uid], count(uid, 0), pinned(uid, 0), self._limit(uid))
            for uid in self._eligible
        ]
        quotas = dict(zip(self._eligible, shares(self._total, demands), strict=True))
        self._deficit = {uid: gap for uid, quota in quotas.items() if (gap := quota - count(uid, 0)) > 0}
        self._surplus = {uid: gap for uid in view.weights if (gap := count(uid, 0) - quotas.get(uid, 0)) > 0}
        self._deficit_heap = [(-gap, order, uid) for order, (uid, gap) in enumerate(self._deficit.items())]
        heapq.heapify(self._deficit_heap)
        self._by_identity = {self._eligible[uid].obj.spec.identity: uid for uid in self._deficit}

    @property
    def balanced(self) -> bool:
        return not self._misplaced and not (self._deficit and self._surplus)

    def assign(self, vslices: list[SliceEntry]) -> Iterator[tuple[SliceEntry, MemberEntry | None]]:
        remaining = []
        for vslice in vslices:
            if member := self._pins.get(vslice.obj.spec.index) or self._pick_former_owner(vslice):
                self._misplaced.pop(vslice.obj.spec.index, None)
                yield vslice, member
            else:
                remaining.append(vslice)
        for vslice in remaining:
            yield vslice, self._pick_largest_deficit()

    def rebalance(self) -> Iterator[Move]:
        yield from self._moves_to_pins()
        if not self._deficit:
            return
        surplus, chosen = dict(self._surplus), set()
        for uid in surplus:
            for vslice in self._movable(uid, busy_too=False):
                if not surplus[uid]:
                    break
                if member := self._pick_former_owner(vslice):
                    surplus[uid] -= 1
                    chosen.add(vslice.key)
                    yield vslice, member
        for uid, count in surplus.items():
            others = (each for each in self._movable(uid, busy_too=True) if each.key not in chosen)
            for vslice in islice(others, count):
                if member := self._pick_largest_deficit():
                    yield vslice, member

    def _limit(self, uid: str) -> int:
        if uid in self._excluded:
            return min(self._capacity(uid), self._counts[uid])
        return self._capacity(uid) if self._unsettled.testers else self._max_slices

    def _movable(self, uid: str, *, busy_too: bool) -> Iterable[SliceEntry]:
        """The slices that a member could give up: those that it is still warming, then its newest.

        Busy slices come last, and take turns.
        """
        warming, active = self._unsettled.warming.get(uid, {}), self._view.active_slices.get(uid, {})
        busy = self._view.busy
        vslices = chain(
            warming.values(),
            (vslice for index, vslice in reversed(active.items()) if index not in busy),
            (active[index] for index in busy if index in active) if busy_too else (),
        )
        return (vslice for vslice in vslices if vslice.obj.spec.index not in self._pins)

    def _pick_former_owner(self, vslice: SliceEntry) -> MemberEntry | None:
        status = vslice.obj.status
        if status.owner and status.owner.uid in self._deficit:
            return self._pick(status.owner.uid)  # The slice is Warming, and can stay with its owner.
        for identity in (status.owner.identity if status.owner else "", status.last_identity):
            if (uid := self._by_identity.get(identity)) in self._deficit:
                return self._pick(uid)
        return None

    def _pick_largest_deficit(self) -> MemberEntry | None:
        while self._deficit_heap:
            gap, order, uid = self._deficit_heap[0]
            if uid not in self._deficit:
                heapq.heappop(self._deficit_heap)
            elif -gap != self._deficit[uid]:
                heapq.heapreplace(self._deficit_heap, (-self._deficit[uid], order, uid))
            else:
                return self._pick(uid)
        return None

    def _pick(self, uid: str) -> MemberEntry:
        """Count one more slice toward the member's share, and return the member."""
        self._deficit[uid] -= 1
        if not self._deficit[uid]:
            del self._deficit[uid]
        return self._eligible[uid]
