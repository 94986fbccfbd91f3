"""A Ring's status, from the planner's view of it."""

import math

from msgspec.structs import replace

from vnodeslice._api.kinds import Ring, RingStatus, slice_name
from vnodeslice._api.meta import Condition
from vnodeslice_server.balancer.by_load import hot_slices
from vnodeslice_server.balancer.phases import Moment
from vnodeslice_server.balancer.view import RingView
from vnodeslice_server.storage.records import Write

COUNTS_INTERVAL_SECONDS = 1.0
"""A change of counts alone is written no more often than this: each write makes joining members retry."""

_UNEVEN = {
    "Moving": "Slices are moving.",
    "Settling": "Waiting for more members to join before slices move.",
    "Paused": "Slices should move, but spec.paused is set.",
    "ChurnBudget": "Slices should move for their load, but enough have moved in the last 30 s.",
    "MemberBackedOff": "A member failed to warm or open its slices, and gets no more for now. See its log.",
}

_HOT_SLICES_NAMED = 5

_Verdict = tuple[bool, str, str]


def status_write(view: RingView, uneven: str, now: float, at: Moment) -> tuple[Write | None, float]:
    """The write that brings the status up to date, or else the time at which there will be one."""
    if view.ring is None:
        return None, math.inf
    ring = view.ring.obj
    status = ring_status(view, ring, uneven, at.timestamp)
    if status == ring.status:
        return None, math.inf
    due = view.status_written + COUNTS_INTERVAL_SECONDS
    if now < due and _headline(status) == _headline(ring.status):
        return None, due
    return view.ring.replaced_by(replace(ring, status=status)), math.inf


def ring_status(view: RingView, ring: Ring, uneven: str, timestamp: str) -> RingStatus:
    active = sum(len(pieces) for uid, pieces in view.resting.items() if uid in view.members)
    active += sum(view.live(piece.obj.status.owner) is not None for piece in view.moving.values())
    ready = _readiness(view, ring, ring.spec.slices - active)
    uneven = "Moving" if view.moving else uneven
    if not ready[0]:
        balanced = ready
    elif uneven:
        balanced = (False, uneven, _UNEVEN[uneven])
    else:
        balanced = (True, "Even", "Every member has its share." + _absent_pins(view))
    verdicts = {"Ready": ready, "Balanced": balanced}
    if view.by_load:
        verdicts["HotSlice"] = _heat(view, ring)
    return RingStatus(
        observed_generation=ring.metadata.generation,
        members=len(view.members),
        active_slices=active,
        moving_slices=len(view.moving),
        pending_slices=ring.spec.slices - active,
        conditions=[_condition(name, verdict, ring, timestamp) for name, verdict in verdicts.items()],
    )


def _readiness(view: RingView, ring: Ring, unowned: int) -> _Verdict:
    if ring.metadata.deletion_timestamp:
        return False, "Deleting", "The Ring goes once its members have left and its slices are removed."
    if not unowned:
        return True, "AllOwned", "Every slice has a live owner."
    takers = sum(map(bool, view.weights.values()))
    if not takers:
        return False, "NoMembers", "No Active member with a weight above 0 has registered."
    if takers * (ring.spec.max_slices_per_member or ring.spec.slices) < ring.spec.slices:
        return (
            False,
            "NoRoom",
            "spec.maxSlicesPerMember leaves no room for some slices. Add members, or raise it.",
        )
    return False, "Assigning", "Some slices are waiting for an owner."


def _heat(view: RingView, ring: Ring) -> _Verdict:
    if not (hot := hot_slices(view)):
        return False, "AllFit", "No slice is known to cost more than a member's share."
    names = ", ".join(slice_name(ring.metadata.name, index) for index in hot[:_HOT_SLICES_NAMED])
    more = f" and {len(hot) - _HOT_SLICES_NAMED} more" if len(hot) > _HOT_SLICES_NAMED else ""
    advice = "No move can even that out. Make their keys cheaper, or pin them to a larger member."
    return True, "TooHot", f"These cost more than any member's share: {names}{more}. {advice}"


def _absent_pins(view: RingView) -> str:
    if not view.pinned:
        return ""
    present = {member.obj.spec.identity for member in view.members.values() if member.obj.spec.weight}
    absent = sum(piece.obj.spec.pinned_to not in present for piece in view.pinned.values())
    return (
        f" Slices pinned to an identity that takes none, and so balanced as usual: {absent}."
        if absent
        else ""
    )


def _condition(name: str, verdict: _Verdict, ring: Ring, timestamp: str) -> Condition:
    holds, reason, message = verdict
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


def _headline(status: RingStatus) -> list[object]:
    """What a client may be waiting for."""
    settled = any(
        (condition.type, condition.status) == ("Balanced", "True") for condition in status.conditions
    )
    verdicts = [(condition.type, condition.status) for condition in status.conditions]
    return [status.observed_generation, verdicts, status.members if settled else None]
