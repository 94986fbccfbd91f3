"""The steps of one planning round for one ring: commit the plan, then the Ring's status."""

from collections.abc import Callable

from vnodeslice_server.balancer.actions import CommitWrites, Steps, SyncCache
from vnodeslice_server.balancer.plan.phases import AsOf
from vnodeslice_server.balancer.plan.planner import plan
from vnodeslice_server.balancer.plan.status import status_write
from vnodeslice_server.balancer.plan.view import RingView


def plan_round(
    view: RingView, now: float, as_of: AsOf, new_uid: Callable[[], str], doubt_until: float
) -> Steps[float]:
    """Plan at once, and return the steps that carry out the plan. They return when to plan again."""
    planned = plan(view, now, as_of, new_uid, doubt_until)
    status, status_due_at = status_write(view, planned.unbalanced_reason, now, as_of)

    def steps() -> Steps[float]:
        if planned.writes:
            yield CommitWrites(planned.writes)
        if status:  # The status goes last, because creating a slice is guarded by the Ring's revision.
            yield CommitWrites([status])
            view.status_written_at = now
        if planned.writes or status:
            yield SyncCache()  # Otherwise the next round would plan the same writes again.
        return now if planned.writes else min(planned.replan_at, status_due_at)

    return steps()
