"""Turns a member's load report into the form that is stored in its Member's status."""

from vnodeslice._api.kinds import MAX_COST, MAX_LISTED_SLICES, LoadReport, MemberLoad, SliceLoad
from vnodeslice_server.balancer.heartbeat.handoff_reports import reported_slice
from vnodeslice_server.balancer.plan.phases import AsOf, MemberEntry, is_holder
from vnodeslice_server.storage.cache import CacheView


def problem_with(report: LoadReport) -> str:
    """Why the report is invalid, or "". It is only ignored: refusing the heartbeat would risk the lease."""
    if len(report.slices) > MAX_LISTED_SLICES:
        return f"spec.load.slices lists more than {MAX_LISTED_SLICES} slices"
    values = {name: getattr(report, name) for name in ("cost", "objects", "busy", "workers")}
    for number, each in enumerate(report.slices):
        values |= {f"slices[{number}].cost": each.cost, f"slices[{number}].objects": each.objects}
    bad = next((name for name, value in values.items() if not 0 <= value <= MAX_COST), None)
    return f"spec.load.{bad} must be between 0 and {MAX_COST:.0f}" if bad else ""


def stored_load(report: LoadReport, member: MemberEntry, cache: CacheView, as_of: AsOf) -> MemberLoad:
    """The report as it is stored: without slices that the member does not own in the reported epoch."""
    owned = {}
    for each in report.slices:
        vslice = reported_slice(each, member, cache)
        if vslice and is_holder(member, vslice.obj.status.owner):
            index = vslice.obj.spec.index
            owned[index] = SliceLoad(index=index, cost=each.cost, objects=each.objects)
    full = len(report.slices) == MAX_LISTED_SLICES
    unlisted_cost = max(0.0, report.cost - sum(each.cost for each in report.slices)) if full else 0.0
    unlisted_objects = max(0, report.objects - sum(each.objects for each in report.slices)) if full else 0
    return MemberLoad(
        time=as_of.timestamp,
        cost=round(unlisted_cost + sum(each.cost for each in owned.values()), 6),
        objects=unlisted_objects + sum(each.objects for each in owned.values()),
        busy=report.busy,
        workers=report.workers,
        slices=list(owned.values()),
        truncated=full,
    )
