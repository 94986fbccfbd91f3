"""Computes a Ring's status from the planner's view of the ring."""

import math

from msgspec.structs import replace

from vnodeslice._api.kinds import Ring, RingStatus, slice_name
from vnodeslice._api.meta import Condition
from vnodeslice_server.balancer.plan.by_load import hot_slices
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
}

_HOT_SLICES_NAMED = 5

_ConditionState = tuple[bool, str, str]
"""The status, reason and message of a condition."""


def status_write(
    view: RingView, unbalanced_reason: str, now: float, as_of: AsOf
) -> tuple[GuardedWrite | None, float]:
    """Return the write that updates the status, or None and the time at which a delayed write is due."""
    if view.ring is None:
        return None, math.inf
    ring = view.ring.obj
    status = ring_status(view, ring, unbalanced_reason, as_of.timestamp)
    if status == ring.status:
        return None, math.inf
    due = view.status_written_at + COUNTS_INTERVAL_SECONDS
    if now < due and _urgent_fields(status) == _urgent_fields(ring.status):
        return None, due
    return view.ring.replaced_by(replace(ring, status=status)), math.inf


def ring_status(view: RingView, ring: Ring, unbalanced_reason: str, timestamp: str) -> RingStatus:
    active = sum(len(vslices) for uid, vslices in view.active_slices.items() if uid in view.members)
    active += sum(view.live_member(vslice.obj.status.owner) is not None for vslice in view.moving.values())
    ready = _ready_state(view, ring, ring.spec.slices - active)
    unbalanced_reason = "Moving" if view.moving else unbalanced_reason
    if not ready[0]:
        balanced = ready
    elif unbalanced_reason:
        balanced = (False, unbalanced_reason, _UNBALANCED_MESSAGES[unbalanced_reason])
    else:
        balanced = (True, "Even", "Every member has its share." + _note_on_ignored_pins(view))
    states = {"Ready": ready, "Balanced": balanced}
    if view.by_load:
        states["HotSlice"] = _hot_slice_state(view, ring)
    return RingStatus(
        observed_generation=ring.metadata.generation,
        members=len(view.members),
        active_slices=active,
        moving_slices=len(view.moving),
        pending_slices=ring.spec.slices - active,
        conditions=[_condition(name, state, ring, timestamp) for name, state in states.items()],
    )


def _ready_state(view: RingView, ring: Ring, unowned: int) -> _ConditionState:
    if ring.metadata.deletion_timestamp:
        return False, "Deleting", "The Ring will be removed once its members and slices are gone."
    if not unowned:
        return True, "AllOwned", "Every slice has a live owner."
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


def _hot_slice_state(view: RingView, ring: Ring) -> _ConditionState:
    if not (hot := hot_slices(view)):
        return False, "AllFit", "No slice is known to cost more than a member's share."
    names = ", ".join(slice_name(ring.metadata.name, index) for index in hot[:_HOT_SLICES_NAMED])
    more = f" and {len(hot) - _HOT_SLICES_NAMED} more" if len(hot) > _HOT_SLICES_NAMED else ""
    advice = "No move can even that out. Make their keys cheaper, or pin them to a larger member."
    return True, "TooHot", f"These slices cost more than any member's share: {names}{more}. {advice}"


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


def _condition(name: str, state: _ConditionState, ring: Ring, timestamp: str) -> Condition:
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
