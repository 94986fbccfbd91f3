"""The base of both balancing strategies: which members may receive slices, and where pinned slices go."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from vnodeslice._api.kinds import RingSpec
from vnodeslice_server.balancer.plan.phases import MemberEntry, SliceEntry, is_active
from vnodeslice_server.balancer.plan.view import RingView

Move = tuple[SliceEntry, MemberEntry]


@dataclass
class UnsettledSlices:
    """The slices that are not simply Active with an Active owner, as one planning round sees them."""

    unassigned: list[SliceEntry] = field(default_factory=list)
    """The slices that need a new owner, because they have none, or their owner is leaving or gone."""
    warming: dict[str, dict[int, SliceEntry]] = field(default_factory=dict)
    """The Warming slices, by their target's uid and their index. They can still get another target."""
    destinations: dict[int, str] = field(default_factory=dict)
    """For the index of each moving slice, the uid of the member that will own it after the move."""
    left_out: set[int] = field(default_factory=set)
    """The slices that have a crash loop record, or get one now. They are not part of any member's share."""
    testers: Mapping[str, int] = field(default_factory=dict)
    """How many of those are being tested on each member, by its uid."""


class Allocation(ABC):
    """Chooses members for slices in one planning round. Call `assign` before anything else."""

    def __init__(self, view: RingView, spec: RingSpec, unsettled: UnsettledSlices, now: float) -> None:
        self._view = view
        self._unsettled = unsettled
        self._max_slices = spec.max_slices_per_member or spec.slices
        self._eligible = {uid: view.members[uid] for uid, weight in view.weights.items() if weight}
        self.backed_off = {
            uid for uid, backoff in view.backoffs.items() if backoff.until > now and uid in self._eligible
        }
        # If every member is backed off, none is excluded: an owner that may fail again is better than none.
        self._excluded = self.backed_off if len(self.backed_off) < len(self._eligible) else set()
        self._total = spec.slices - len(unsettled.left_out)
        # Other slices would suffer from a failed trial, or could cause it, so they avoid the tester.
        avoided = self._excluded | (unsettled.testers.keys() & self._eligible.keys())
        if (len(self._eligible) - len(avoided)) * self._max_slices >= self._total:
            self._excluded = avoided
        self._counts = Counter({uid: len(vslices) for uid, vslices in view.active_slices.items()})
        self._counts.update(unsettled.destinations.values())
        self._pins: dict[int, MemberEntry] = {}
        self._misplaced: dict[int, SliceEntry] = {}
        self._pin_counts = self._count_pins()
        self.delay_reason = ""
        """If moves are needed but may not start yet, the reason for the Ring's Balanced condition."""
        self.replan_at = math.inf

    @property
    @abstractmethod
    def balanced(self) -> bool:
        """Whether no move is needed."""

    @abstractmethod
    def assign(self, vslices: list[SliceEntry]) -> Iterator[tuple[SliceEntry, MemberEntry | None]]:
        """Choose a member for each unassigned slice, or None if no member has room for it."""

    @abstractmethod
    def rebalance(self) -> Iterator[Move]:
        """Choose the moves that balance the slices among the Active members."""

    def _capacity(self, uid: str) -> int:
        return max(0, self._max_slices - self._unsettled.testers.get(uid, 0))

    def _moves_to_pins(self) -> Iterator[Move]:
        for index, vslice in self._misplaced.items():
            if self._can_redirect(vslice):
                yield vslice, self._pins[index]

    def _count_pins(self) -> Counter[str]:
        """Count each pinned slice toward the member that it is pinned to, whichever member owns it."""
        pins: Counter[str] = Counter()
        if not self._view.pinned:
            return pins
        oldest_first = sorted(self._eligible.values(), key=lambda member: member.create_revision)
        by_identity = {member.obj.spec.identity: member for member in oldest_first}
        for index, vslice in sorted(self._view.pinned.items()):
            member = by_identity.get(vslice.obj.spec.pinned_to)
            if member is None or index in self._unsettled.left_out:
                continue
            uid, destination = member.obj.metadata.uid, self._destination(vslice)
            if pins[uid] >= self._capacity(uid) or (uid in self._excluded and uid != destination):
                continue
            pins[uid] += 1
            self._pins[index] = member
            if uid != destination:
                self._misplaced[index] = vslice
                self._counts[uid] += 1
                self._counts[destination] -= 1
        return pins

    def _destination(self, vslice: SliceEntry) -> str:
        status = vslice.obj.status
        if status.phase == "Active" and status.owner:
            return status.owner.uid
        return self._unsettled.destinations.get(vslice.obj.spec.index, "")

    def _can_redirect(self, vslice: SliceEntry) -> bool:
        status = vslice.obj.status
        if status.phase == "Active":
            return is_active(self._view.live_member(status.owner))
        return vslice.obj.spec.index in self._unsettled.warming.get(self._destination(vslice), ())
