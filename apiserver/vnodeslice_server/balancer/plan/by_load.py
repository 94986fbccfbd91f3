"""`balanceBy: Load`: decides when slices move because of their cost, and how many. `LoadSolver` picks them.

A member's level is the total cost of its slices divided by its weight.
"""

from collections.abc import Container, Iterator
from functools import cached_property
from itertools import chain

from vnodeslice._api.kinds import RingSpec
from vnodeslice_server.balancer.plan.allocation import Allocation, Move, UnsettledSlices
from vnodeslice_server.balancer.plan.load_solver import TOLERANCE, Bin, LoadSolver
from vnodeslice_server.balancer.plan.phases import MemberEntry, SliceEntry
from vnodeslice_server.balancer.plan.view import CHURN_WINDOW_SECONDS, RingView

HIGH_THRESHOLD = 1.08
LOW_THRESHOLD = 0.75
"""Moves start when a member's level is outside these multiples of the ideal level."""
REFILL_THRESHOLD = 0.85
"""When slices are moving anyway, a member below this multiple of the fair level also receives some."""
REPORTS_IN_A_ROW = 3
CHURN_SHARE = 0.05
MIN_CHURN = 4
_IDLE_COST = 0.01
"""A base cost for each member, which is spread over all objects.

It balances an idle ring by object count, and keeps negligible costs from causing moves.
"""
_MIN_SAMPLES = 2
_SAMPLE_WAIT_SECONDS = 60.0
"""How long balancing waits for enough samples of every slice. It is bounded: a member may never report."""


def estimate_costs(view: RingView, members: int) -> dict[int, float]:
    """Estimate the cost of every slice. A slice without a report is given the average cost."""
    known = view.costs.by_index
    per_object = _IDLE_COST * max(1, members) / sum(cost.objects + 1 for cost in known.values())
    per_object *= len(known) / max(len(known), len(view.slices))
    costs = {index: cost.mean + per_object * (cost.objects + 1) for index, cost in known.items()}
    average = sum(costs.values()) / len(costs)
    return {index: costs.get(index, average) for index in view.slices}


def hot_slices(view: RingView) -> list[int]:
    """The indexes of the slices that each cost more than the largest share of any member."""
    weights = view.weights.values()
    if not view.costs.by_index or not any(weights):
        return []
    known, costs = view.costs.by_index, estimate_costs(view, len(weights))
    limit = HIGH_THRESHOLD * sum(costs.values()) * max(weights) / sum(weights)
    return sorted(
        index for index, cost in known.items() if cost.mean > limit and len(cost.samples) >= _MIN_SAMPLES
    )


class ByLoad(Allocation):
    """Balances by reported cost. The view must hold a slice's cost, and some slice must not be left out."""

    def __init__(self, view: RingView, spec: RingSpec, unsettled: UnsettledSlices, now: float) -> None:
        super().__init__(view, spec, unsettled, now)
        self._now = now
        self._costs = estimate_costs(view, len(self._eligible))
        for index in unsettled.left_out:
            del self._costs[index]
        self._budget = max(MIN_CHURN, int(CHURN_SHARE * spec.slices))
        self._assigned: dict[str, list[int]] = {uid: [] for uid in self._eligible}
        for uid, vslices in view.active_slices.items():
            if uid in self._assigned:
                self._assigned[uid] += (index for index in vslices if index not in self._pins)
        pinned = ((index, member.obj.metadata.uid) for index, member in self._pins.items())
        destinations = (each for each in unsettled.destinations.items() if each[0] not in self._pins)
        for index, uid in chain(destinations, pinned):
            if uid in self._assigned:
                self._assigned[uid].append(index)
        self._new_members = [uid for uid, indexes in self._assigned.items() if not indexes]
        bins = {
            uid: Bin(
                member.obj.spec.weight,
                self._assigned[uid],
                capacity=len(self._assigned[uid]) if uid in self._excluded else self._capacity(uid),
            )
            for uid, member in self._eligible.items()
        }
        self._avoided: Container[int] = view.busy
        self._solver = LoadSolver(self._costs, bins, self._is_movable)

    @property
    def balanced(self) -> bool:
        return not (self._misplaced or self._moves or self.delay_reason)

    def assign(self, vslices: list[SliceEntry]) -> Iterator[tuple[SliceEntry, MemberEntry | None]]:
        by_identity = {member.obj.spec.identity: uid for uid, member in self._eligible.items()}
        for vslice in self._costliest_first(vslices):
            index, status = vslice.obj.spec.index, vslice.obj.status
            if index in self._pins:
                self._misplaced.pop(index, None)
                yield vslice, self._pins[index]
                continue
            former = (
                by_identity.get(status.owner.identity if status.owner else ""),
                by_identity.get(status.last_identity),
            )
            uid = self._solver.place(index, filter(None, former))
            if uid is not None:
                self._assigned[uid].append(index)
            yield vslice, self._eligible[uid] if uid else None

    def rebalance(self) -> Iterator[Move]:
        yield from self._moves_to_pins()
        yield from ((self._view.slices[index], self._eligible[uid]) for index, uid in self._moves.items())

    @cached_property
    def _moves(self) -> dict[int, str]:
        """Moves that a join or a change of spec requires are never delayed, and ignore the churn budget."""
        solver, moves = self._solver, dict[int, str]()
        for vslice in self._costliest_first(self._slices_of_zero_weight_members()):
            if (uid := solver.place(vslice.obj.spec.index, ())) is not None:
                moves[vslice.obj.spec.index] = uid
        self._solve(may_even_out=not moves)
        if self._avoided and not (moves or solver.moves or self.delay_reason):
            self._avoided = ()  # No other slice will do, so busy ones are tried again.
            solver.forget_movable()
            self._solve(may_even_out=True)
        return moves | solver.moves

    def _solve(self, *, may_even_out: bool) -> None:
        self._solver.enforce_capacity()
        if self._new_members:
            self._return_former_slices()
            self._solver.fill(self._new_members)
        if may_even_out and not self._solver.moves and self._has_enough_samples():
            self._even_out_levels()

    def _even_out_levels(self) -> None:
        solver, times, uids = self._solver, self._view.move_times, list(self._eligible)
        was_throttled = len(times) >= self._budget and self._now < times[-1] + 2 * CHURN_WINDOW_SECONDS
        high = (TOLERANCE if was_throttled else HIGH_THRESHOLD) * solver.best_peak
        low = LOW_THRESHOLD * solver.fair_level
        over = [uid for uid in uids if solver.level(uid) > high and min(self._recent_levels(uid)) > high]
        under = [uid for uid in uids if solver.level(uid) < low and max(self._recent_levels(uid)) < low]
        recent_moves = [time for time in times if time + CHURN_WINDOW_SECONDS > self._now]
        solver.budget = self._budget - len(recent_moves)
        solver.unload(over)
        solver.fill(under)
        if solver.moves:
            # Balance the other members too, or one that is near a threshold would soon start more moves.
            solver.unload(uids)
            refill_below = REFILL_THRESHOLD * solver.fair_level
            solver.fill([uid for uid in uids if solver.level(uid) < refill_below])
        elif solver.out_of_budget:
            self.delay_reason = "ChurnBudget"
            self.replan_at = recent_moves[-self._budget] + CHURN_WINDOW_SECONDS

    def _recent_levels(self, uid: str) -> list[float]:
        """The levels that the member's slices would have given it in each of the latest reports."""
        known, totals = self._view.costs.by_index, [0.0] * REPORTS_IN_A_ROW
        for index in self._assigned[uid]:
            cost = known.get(index)
            for age in range(REPORTS_IN_A_ROW):
                totals[age] += self._costs[index]
                if cost is not None and age < len(cost.samples):
                    totals[age] += cost.samples[age] - cost.mean
        return [total / self._eligible[uid].obj.spec.weight for total in totals]

    def _has_enough_samples(self) -> bool:
        costs = self._view.costs
        if self._now >= costs.known_since + _SAMPLE_WAIT_SECONDS:
            return True
        known = map(costs.by_index.get, self._costs)
        if all(cost is not None and len(cost.samples) >= _MIN_SAMPLES for cost in known):
            return True
        self.replan_at = costs.known_since + _SAMPLE_WAIT_SECONDS
        return False

    def _return_former_slices(self) -> None:
        """Give each new member the slices that its identity owned before, ahead of any others."""
        by_identity = {self._eligible[uid].obj.spec.identity: uid for uid in self._new_members}
        for owner in self._eligible:
            for index, vslice in self._view.active_slices.get(owner, {}).items():
                if (uid := by_identity.get(vslice.obj.status.last_identity)) and self._is_movable(
                    index, owner
                ):
                    self._solver.move_if_spare(index, owner, uid)

    def _slices_of_zero_weight_members(self) -> list[SliceEntry]:
        return [
            vslice
            for uid, vslices in self._view.active_slices.items()
            if self._view.weights.get(uid) == 0
            for index, vslice in vslices.items()
            if index not in self._pins
        ]

    def _is_movable(self, index: int, uid: str) -> bool:
        fixed = index in self._pins or index in self._avoided
        return not fixed and index in self._view.active_slices.get(uid, ())

    def _costliest_first(self, vslices: list[SliceEntry]) -> list[SliceEntry]:
        return sorted(vslices, key=lambda vslice: -self._costs[vslice.obj.spec.index])
