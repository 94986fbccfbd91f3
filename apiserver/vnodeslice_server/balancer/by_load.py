"""`balanceBy: Load`: when slices move for their cost, and how many. `Scales` says which.

A member's level is its slices' cost divided by its weight. docs/balancing.md explains the figures.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain

from vnodeslice._api.kinds import RingSpec
from vnodeslice_server.balancer.allocation import Allocation, Move, Supply
from vnodeslice_server.balancer.phases import MemberEntry, SliceEntry, may_receive
from vnodeslice_server.balancer.scales import Pan, Scales
from vnodeslice_server.balancer.view import CHURN_WINDOW_SECONDS, RingView

TRIGGER = 1.08
STARVED = 0.75
AIM = 1.02
"""Hysteresis: a level outside STARVED to TRIGGER times the ideal one starts moves, which end within AIM."""
NEARLY_STARVED = 0.85
"""Once slices move anyway, a member below this is filled too."""
REPORTS_IN_A_ROW = 3
CHURN_SHARE = 0.05
MIN_CHURN = 4
_IDLE_COST = 0.01
"""For each member, spread over the objects. It balances an idle ring by objects, and hides trifles."""
_MIN_SAMPLES = 2
_PATIENCE_SECONDS = 60.0
"""How long balancing waits for every slice to have enough samples. A member may never report."""


def estimates(view: RingView, takers: int) -> dict[int, float]:
    """The cost of every slice. One without a report counts as an average one."""
    known = view.costs.by_index
    per_object = _IDLE_COST * max(1, takers) / sum(cost.objects + 1 for cost in known.values())
    per_object *= len(known) / max(len(known), len(view.slices))
    costs = {index: cost.mean + per_object * (cost.objects + 1) for index, cost in known.items()}
    average = sum(costs.values()) / len(costs)
    return {index: costs.get(index, average) for index in view.slices}


def hot_slices(view: RingView) -> list[int]:
    """Those that alone cost more than any member should carry."""
    weights = [member.obj.spec.weight for member in view.members.values() if may_receive(member)]
    if not view.costs.by_index or not any(weights):
        return []
    known, costs = view.costs.by_index, estimates(view, len(weights))
    most = TRIGGER * sum(costs.values()) * max(weights) / sum(weights)
    return sorted(
        index for index, cost in known.items() if cost.mean > most and len(cost.samples) >= _MIN_SAMPLES
    )


class ByLoad(Allocation):
    """For a view that holds some costs."""

    def __init__(self, view: RingView, spec: RingSpec, supply: Supply, now: float) -> None:
        super().__init__(view, spec, supply, now)
        self._now = now
        self._costs = estimates(view, len(self._takers))
        self._budget = max(MIN_CHURN, int(CHURN_SHARE * spec.slices))
        self._bound: dict[str, list[int]] = {uid: [] for uid in self._takers}
        for uid, pieces in view.resting.items():
            if uid in self._bound:
                self._bound[uid] += (index for index in pieces if index not in self._pins)
        pinned = ((index, member.obj.metadata.uid) for index, member in self._pins.items())
        arriving = (each for each in supply.arriving.items() if each[0] not in self._pins)
        for index, uid in chain(arriving, pinned):
            if uid in self._bound:
                self._bound[uid].append(index)
        self._newcomers = [uid for uid, indexes in self._bound.items() if not indexes]
        pans = {
            uid: Pan(
                member.obj.spec.weight,
                self._bound[uid],
                room=len(self._bound[uid]) if uid in self._barred else self._cap,
            )
            for uid, member in self._takers.items()
        }
        self._scales = Scales(self._costs, pans, self._is_movable)

    @property
    def even(self) -> bool:
        return not (self._misplaced or self._moves or self.held_back)

    def house(self, pieces: list[SliceEntry]) -> Iterator[tuple[SliceEntry, MemberEntry | None]]:
        by_identity = {member.obj.spec.identity: uid for uid, member in self._takers.items()}
        for piece in self._dearest_first(pieces):
            index, status = piece.obj.spec.index, piece.obj.status
            if index in self._pins:
                self._misplaced.pop(index, None)
                yield piece, self._pins[index]
                continue
            former = (
                by_identity.get(status.owner.identity if status.owner else ""),
                by_identity.get(status.last_identity),
            )
            uid = self._scales.place(index, filter(None, former), AIM)
            if uid is not None:
                self._bound[uid].append(index)
            yield piece, self._takers[uid] if uid else None

    def rebalance(self) -> Iterator[Move]:
        yield from self._moves_to_pins()
        yield from ((self._view.slices[index], self._takers[uid]) for index, uid in self._moves.items())

    @cached_property
    def _moves(self) -> dict[int, str]:
        """What an operator or a join calls for is not put off, and not limited by the budget."""
        scales, moves = self._scales, dict[int, str]()
        for piece in self._dearest_first(self._unwanted()):
            if (uid := scales.place(piece.obj.spec.index, (), AIM)) is not None:
                moves[piece.obj.spec.index] = uid
        scales.obey_room()
        if self._newcomers:
            self._give_back()
            scales.fill(self._newcomers, AIM)
        if not moves and not scales.moves and self._is_measured():
            self._level_out()
        return moves | scales.moves

    def _level_out(self) -> None:
        scales, times = self._scales, self._view.move_times
        cut_short = len(times) >= self._budget and self._now < times[-1] + 2 * CHURN_WINDOW_SECONDS
        high, low = (AIM if cut_short else TRIGGER) * scales.ceiling, STARVED * scales.fair
        over = [uid for uid in self._takers if scales.level(uid) > high and min(self._recent(uid)) > high]
        under = [uid for uid in self._takers if scales.level(uid) < low and max(self._recent(uid)) < low]
        spent = [time for time in times if time + CHURN_WINDOW_SECONDS > self._now]
        scales.budget = self._budget - len(spent)
        scales.relieve(over, AIM)
        scales.fill(under, AIM)
        if scales.moves:  # or one that is just within a trigger would be the next to set it off
            scales.relieve(list(self._takers), AIM)
            scales.fill(
                [uid for uid in self._takers if scales.level(uid) < NEARLY_STARVED * scales.fair], AIM
            )
        elif scales.out_of_budget:
            self.held_back = "ChurnBudget"
            self.again_at = spent[-self._budget] + CHURN_WINDOW_SECONDS

    def _recent(self, uid: str) -> list[float]:
        """The levels that the member's slices would have given it in each of the latest reports."""
        known, totals = self._view.costs.by_index, [0.0] * REPORTS_IN_A_ROW
        for index in self._bound[uid]:
            cost = known.get(index)
            for age in range(REPORTS_IN_A_ROW):
                totals[age] += self._costs[index]
                if cost is not None and age < len(cost.samples):
                    totals[age] += cost.samples[age] - cost.mean
        return [total / self._takers[uid].obj.spec.weight for total in totals]

    def _is_measured(self) -> bool:
        costs = self._view.costs
        if self._now >= costs.known_since + _PATIENCE_SECONDS:
            return True
        if sum(len(cost.samples) >= _MIN_SAMPLES for cost in costs.by_index.values()) == len(self._costs):
            return True
        self.again_at = costs.known_since + _PATIENCE_SECONDS
        return False

    def _give_back(self) -> None:
        """A newcomer first gets the slices that its identity had."""
        by_identity = {self._takers[uid].obj.spec.identity: uid for uid in self._newcomers}
        for owner in self._takers:
            for index, piece in self._view.resting.get(owner, {}).items():
                if (uid := by_identity.get(piece.obj.status.last_identity)) and index not in self._pins:
                    self._scales.move_if_spare(index, owner, uid, AIM)

    def _unwanted(self) -> list[SliceEntry]:
        """The slices of Active members whose weight is 0."""
        return [
            piece
            for uid, pieces in self._view.resting.items()
            if uid not in self._takers and may_receive(self._view.members.get(uid))
            for index, piece in pieces.items()
            if index not in self._pins
        ]

    def _is_movable(self, index: int, uid: str) -> bool:
        return index in self._view.resting.get(uid, ()) and index not in self._pins

    def _dearest_first(self, pieces: list[SliceEntry]) -> list[SliceEntry]:
        return sorted(pieces, key=lambda piece: -self._costs[piece.obj.spec.index])
