"""Chooses a member for each slice that needs one, moving as few as the shares allow."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

from vnodeslice._api.kinds import RingSpec
from vnodeslice_server.balancer.phases import MemberEntry, SliceEntry, may_receive
from vnodeslice_server.balancer.shares import Claim, shares
from vnodeslice_server.balancer.view import RingView

Move = tuple[SliceEntry, MemberEntry]


@dataclass
class Supply:
    """The slices that the planner may dispose of in this round, besides those at rest with Active members."""

    homeless: list[SliceEntry] = field(default_factory=list)
    """Without an owner, or with one that is leaving."""
    warming: dict[str, dict[int, SliceEntry]] = field(default_factory=dict)
    """By their target's uid and their index. They can still be sent elsewhere."""
    arriving: dict[int, str] = field(default_factory=dict)
    """By index, the uid of the member that each moving slice will end up with."""


class Allocation:
    """One round's shares, and how far each member is from its own."""

    def __init__(self, view: RingView, spec: RingSpec, supply: Supply, now: float) -> None:
        self._view = view
        self._supply = supply
        self._cap = spec.max_slices_per_member or spec.slices
        self._takers = {
            uid: member
            for uid, member in view.members.items()
            if may_receive(member) and member.obj.spec.weight
        }
        self.backed_off = {
            uid for uid, backoff in view.backoffs.items() if backoff.until > now
        } & self._takers.keys()
        # A member that may fail again is still better than nobody.
        self._barred = self.backed_off if len(self.backed_off) < len(self._takers) else set()
        self._held = Counter({uid: len(pieces) for uid, pieces in view.resting.items()})
        self._held.update(supply.arriving.values())
        self._pins: dict[int, MemberEntry] = {}
        self._misplaced: dict[int, SliceEntry] = {}
        pins = self._count_pins()
        claims = [
            Claim(member.obj.spec.weight, self._held[uid], pins[uid], self._most(uid))
            for uid, member in self._takers.items()
        ]
        quotas = dict(zip(self._takers, shares(spec.slices, claims), strict=True))
        self._wanting = {uid: gap for uid, quota in quotas.items() if (gap := quota - self._held[uid]) > 0}
        self._surplus = {
            uid: gap
            for uid, member in view.members.items()
            if (gap := self._held[uid] - quotas.get(uid, 0)) > 0 and may_receive(member)
        }
        self._neediest = [(-gap, order, uid) for order, (uid, gap) in enumerate(self._wanting.items())]
        heapq.heapify(self._neediest)
        self._by_identity = {self._takers[uid].obj.spec.identity: uid for uid in self._wanting}

    @property
    def even(self) -> bool:
        return not self._misplaced and not (self._wanting and self._surplus)

    def house(self, pieces: list[SliceEntry]) -> Iterator[tuple[SliceEntry, MemberEntry | None]]:
        """A member for each homeless slice, or None where it fits nowhere."""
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
        """The moves that even out what the Active members hold. Call it after `house`."""
        for index, piece in self._misplaced.items():
            if self._can_redirect(piece):
                yield piece, self._pins[index]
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

    def _count_pins(self) -> Counter[str]:
        """Count each pinned slice with the member that it is pinned to, wherever it is now."""
        pins: Counter[str] = Counter()
        if not self._view.pinned:
            return pins
        oldest_first = sorted(self._takers.values(), key=lambda member: member.create_revision)
        by_identity = {member.obj.spec.identity: member for member in oldest_first}
        for index, piece in sorted(self._view.pinned.items()):
            member = by_identity.get(piece.obj.spec.pinned_to)
            if member is None:
                continue
            uid, bound_for = member.obj.metadata.uid, self._bound_for(piece)
            if pins[uid] >= self._cap or (uid in self._barred and uid != bound_for):
                continue
            pins[uid] += 1
            self._pins[index] = member
            if uid != bound_for:
                self._misplaced[index] = piece
                self._held[uid] += 1
                self._held[bound_for] -= 1
        return pins

    def _bound_for(self, piece: SliceEntry) -> str:
        status = piece.obj.status
        if status.phase == "Active" and status.owner:
            return status.owner.uid
        return self._supply.arriving.get(piece.obj.spec.index, "")

    def _can_redirect(self, piece: SliceEntry) -> bool:
        status = piece.obj.status
        if status.phase == "Active":
            return may_receive(self._view.live(status.owner))
        return piece.obj.spec.index in self._supply.warming.get(self._bound_for(piece), ())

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
