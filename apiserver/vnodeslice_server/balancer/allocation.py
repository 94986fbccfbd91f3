"""What the two ways of choosing members for slices share: who may take slices, and pins."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from vnodeslice._api.kinds import RingSpec
from vnodeslice_server.balancer.phases import MemberEntry, SliceEntry, may_receive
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


class Allocation(ABC):
    """One round's choices. Call `house` first."""

    def __init__(self, view: RingView, spec: RingSpec, supply: Supply, now: float) -> None:
        self._view = view
        self._supply = supply
        self._cap = spec.max_slices_per_member or spec.slices
        self._takers = {uid: view.members[uid] for uid, weight in view.weights.items() if weight}
        self.backed_off = {
            uid for uid, backoff in view.backoffs.items() if backoff.until > now and uid in self._takers
        }
        # A member that may fail again is still better than nobody.
        self._barred = self.backed_off if len(self.backed_off) < len(self._takers) else set()
        self._held = Counter({uid: len(pieces) for uid, pieces in view.resting.items()})
        self._held.update(supply.arriving.values())
        self._pins: dict[int, MemberEntry] = {}
        self._misplaced: dict[int, SliceEntry] = {}
        self._pinned = self._count_pins()
        self.held_back = ""
        """Why moves that are wanted may not start yet, if so: a condition's reason."""
        self.again_at = math.inf

    @property
    @abstractmethod
    def even(self) -> bool:
        """Whether no move is wanted."""

    @abstractmethod
    def house(self, pieces: list[SliceEntry]) -> Iterator[tuple[SliceEntry, MemberEntry | None]]:
        """A member for each homeless slice, or None where it fits nowhere."""

    @abstractmethod
    def rebalance(self) -> Iterator[Move]:
        """The moves that even out what the Active members hold."""

    def _moves_to_pins(self) -> Iterator[Move]:
        for index, piece in self._misplaced.items():
            if self._can_redirect(piece):
                yield piece, self._pins[index]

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
