"""Computes the conditions that name the slices whose owners keep dying."""

from vnodeslice._api.kinds import RETRY_ANNOTATION, RING_LABEL, Ring, slice_name
from vnodeslice_server.balancer.plan.conditions import ConditionState, slice_names
from vnodeslice_server.balancer.plan.view import RingView


def not_ready_state(view: RingView, ring: Ring) -> ConditionState | None:
    """The state of Ready if slices are withheld from all members, and otherwise None."""
    if not (withheld := view.withheld()):
        return None
    message = f"These slices get no owner, because their owners kept dying: {slice_names(ring, withheld)}."
    return False, "HeldBack", message + " See the condition CrashLoop."


def crash_loop_state(view: RingView, ring: Ring) -> ConditionState:
    if not view.crash_loops:
        return False, "NoneSuspected", "No slice is suspected of making its owners crash."
    to_blame = {
        index
        for index, vslice in view.crash_loops.items()
        if vslice.obj.status.crash_loop and vslice.obj.status.crash_loop.delay_seconds
    }
    sentences = []
    if to_blame:
        names = slice_names(ring, to_blame)
        sentences.append(f"These slices make their owners crash, and are held back between trials: {names}.")
    if suspects := view.crash_loops.keys() - to_blame:
        names = slice_names(ring, suspects)
        sentences.append(f"The owners of these slices kept dying, so they are being tested in turn: {names}.")
    example = slice_name(ring.metadata.name, min(to_blame or suspects))
    if len(view.crash_loops) > 1 and not to_blame:
        example = f"-l {RING_LABEL}={ring.metadata.name}"
    command = f"kubectl annotate vns {example} -n {ring.metadata.namespace} {RETRY_ANNOTATION}=now"
    sentences.append(f"To end this at once, run `{command}`.")
    return True, "HeldBack" if to_blame else "Narrowing", " ".join(sentences)
