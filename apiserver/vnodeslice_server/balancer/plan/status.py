"""Computes a Ring's status from the planner's view of the ring."""

import math

from msgspec.structs import replace

from vnodeslice._api.kinds import Ring, RingStatus
from vnodeslice._api.meta import Condition
from vnodeslice_server.balancer.plan import crash_loop_conditions, health_conditions
from vnodeslice_server.balancer.plan.by_load import hot_slices
from vnodeslice_server.balancer.plan.conditions import ConditionState, slice_names
from vnodeslice_server.balancer.plan.phases import AsOf
from vnodeslice_server.balancer.plan.view import RingView
from vnodeslice_server.storage.records import GuardedWrite

COUNTS_INTERVAL_SECONDS = 1.0
"""A change of counts alone is written at most this often, because each write makes joins retry."""

_UNBALANCED_MESSAGES = {
    "Moving": "Slices are moving.",
    "Settling": "Waiting for more members to join before slices move.",
    "Paused": "Slices should move, but spec.paused is set.",
    "ChurnBudget": "Slices should move for their load, but the budget of moves for 30 s is used up.",
    "MemberBackedOff": "A member failed to warm or open its slices, and is backed off. See its log.",
    "Testing": "A member is testing slices whose owners kept dying. See the condition CrashLoop.",
}


def status_write(
    view: RingView, unbalanced_reason: str, now: float, as_of: AsOf
) -> tuple[GuardedWrite | None, float]:
    """Return the write that updates the status, or None and the time at which a delayed write is due."""
    if view.ring is None:
        return None, math.inf
    ring = view.ring.obj
    status = ring_status(view, ring, unbalanced_reason, now, as_of.timestamp)
    if status == ring.status:
        return None, math.inf
    due = view.status_written_at + COUNTS_INTERVAL_SECONDS
    if now < due and _urgent_fields(status) == _urgent_fields(ring.status):
        return None, due
    return view.ring.replaced_by(replace(ring, status=status)), math.inf


def ring_status(view: RingView, ring: Ring, unbalanced_reason: str, now: float, timestamp: str) -> RingStatus:
    active = sum(count for uid, count in view.owned_counts.items() if uid in view.members)
    problems = view.problems()
    ready = _ready_state(view, ring, ring.spec.slices - active)
    unbalanced_reason = "Moving" if view.moving else unbalanced_reason
    if not ready[0]:
        balanced = ready
    elif waiting := view.waiting_for_work(now):
        message = f"These slices will move once their running work has ended: {slice_names(ring, waiting)}."
        balanced = (False, "WaitingForWork", message + " Their keys are still being served.")
    elif unbalanced_reason:
        balanced = (False, unbalanced_reason, _UNBALANCED_MESSAGES[unbalanced_reason])
    else:
        balanced = (True, "Even", "Every member has its share." + _note_on_ignored_pins(view))
    states = {"Ready": ready, "Balanced": balanced}
    if view.by_load:
        states["HotSlice"] = _hot_slice_state(view, ring)
    states["Degraded"] = health_conditions.degraded_state(view, ring)
    states[health_conditions.MEMBERS_DIFFER] = health_conditions.members_differ_state(view)
    states["CrashLoop"] = crash_loop_conditions.crash_loop_state(view, ring)
    return RingStatus(
        observed_generation=ring.metadata.generation,
        members=len(view.members),
        active_slices=active,
        moving_slices=len(view.moving),
        pending_slices=ring.spec.slices - active,
        unopened_slices=sum(problems.unopened_counts.values()),
        failing_keys=sum(problems.failing_counts.values()),
        queued_keys=sum(problems.queued.values()),
        conditions=[_condition(name, state, ring, timestamp) for name, state in states.items()],
    )


def _ready_state(view: RingView, ring: Ring, unowned: int) -> ConditionState:
    if ring.metadata.deletion_timestamp:
        return False, "Deleting", "The Ring will be removed once its members and slices are gone."
    if unowned == len(view.withheld()) and (not unowned or any(view.weights.values())):
        problem = health_conditions.not_ready_state(view) or crash_loop_conditions.not_ready_state(view, ring)
        return problem or (True, "AllOwned", "Every slice has a live owner.")
    eligible = sum(map(bool, view.weights.values()))
    if not eligible:
        return False, "NoMembers", "No Active member with a weight above 0 has registered."
    if eligible * (ring.spec.max_slices_per_member or ring.spec.slices) < ring.spec.slices:
        return (
            False,
            "NoRoom",
            "spec.maxSlicesPerMember leaves no room for some slices. Add members, or raise it.",
        )
    return False, "Assigning", "Some slices are waiting for an owner."


def _hot_slice_state(view: RingView, ring: Ring) -> ConditionState:
    if not (hot := hot_slices(view)):
        return False, "AllFit", "No slice is known to cost more than a member's share."
    advice = "No move can even that out. Make their keys cheaper, or pin them to a larger member."
    return (
        True,
        "TooHot",
        f"These slices cost more than any member's share: {slice_names(ring, hot)}. {advice}",
    )


def _note_on_ignored_pins(view: RingView) -> str:
    if not view.pinned:
        return ""
    present = {member.obj.spec.identity for member in view.members.values() if member.obj.spec.weight}
    absent = sum(vslice.obj.spec.pinned_to not in present for vslice in view.pinned.values())
    return (
        f" Slices pinned to an identity that takes none, and so balanced as usual: {absent}."
        if absent
        else ""
    )


def _condition(name: str, state: ConditionState, ring: Ring, timestamp: str) -> Condition:
    holds, reason, message = state
    condition = Condition(
        type=name,
        status="True" if holds else "False",
        observed_generation=ring.metadata.generation,
        last_transition_time=timestamp,
        reason=reason,
        message=message,
    )
    for old in ring.status.conditions:
        if (old.type, old.status) == (name, condition.status):
            return replace(condition, last_transition_time=old.last_transition_time)
    return condition


def _urgent_fields(status: RingStatus) -> list[object]:
    """The parts of the status that a client may be waiting for. A change to them is written at once."""
    states = [(condition.type, condition.status) for condition in status.conditions]
    settled = ("Balanced", "True") in states
    return [status.observed_generation, states, status.members if settled else None]
