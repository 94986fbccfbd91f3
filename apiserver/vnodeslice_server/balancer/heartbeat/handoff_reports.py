"""Turns a heartbeat's `ready`, `released` and `stopped` reports into writes.

A report counts only for the member and the epoch that it names (see safety rule 2).
"""

from vnodeslice._api.kinds import HeartbeatSpec, Holder, Report
from vnodeslice_server.balancer.plan import phases
from vnodeslice_server.balancer.plan.phases import AsOf, MemberEntry, SliceEntry, is_holder
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.registry.slices import OWNER_FIELD, SLICES
from vnodeslice_server.storage.cache import CacheView
from vnodeslice_server.storage.records import GuardedWrite


def writes_for(spec: HeartbeatSpec, member: MemberEntry, cache: CacheView, as_of: AsOf) -> list[GuardedWrite]:
    """The writes that the reports still require. The list is empty once they have all taken effect."""
    writes: dict[str, GuardedWrite] = {}
    for report in spec.released:
        if (vslice := reported_slice(report, member, cache)) and is_holder(member, vslice.obj.status.owner):
            writes[vslice.key] = _release(vslice, cache, as_of)
    for report in spec.ready:
        vslice = reported_slice(report, member, cache)
        if vslice and vslice.obj.status.phase == "Warming" and is_holder(member, vslice.obj.status.target):
            owner = _named(vslice.obj.status.owner, vslice, cache)
            writes[vslice.key] = phases.drain(vslice, as_of, deferrable=phases.may_defer(vslice, owner))
    return list(writes.values())


def writes_to_stop(member: MemberEntry, cache: CacheView, as_of: AsOf) -> list[GuardedWrite]:
    """The next of three steps for a stopped member: mark it Leaving, release its slices, and delete it."""
    if member.obj.status.phase == "Active":
        return [phases.mark_leaving(member, as_of)]
    meta = member.obj.metadata
    named = cache[SLICES.stored].indexed(OWNER_FIELD, meta.namespace, meta.name).values()
    releases = [
        _release(vslice, cache, as_of) for vslice in named if is_holder(member, vslice.obj.status.owner)
    ]
    return releases or [phases.remove_member(member)]


def reported_slice(report: Report, member: MemberEntry, cache: CacheView) -> SliceEntry | None:
    vslice = cache[SLICES.stored].get(member.obj.metadata.namespace, report.slice)
    return vslice if vslice and phases.is_of_epoch(report, vslice) else None


def _release(vslice: SliceEntry, cache: CacheView, as_of: AsOf) -> GuardedWrite:
    return phases.release(vslice, _named(vslice.obj.status.target, vslice, cache), as_of)


def _named(holder: Holder | None, vslice: SliceEntry, cache: CacheView) -> MemberEntry | None:
    """The Member that has the holder's name. It may be a later one, with another uid."""
    return cache[MEMBERS.stored].get(vslice.obj.metadata.namespace, holder.name) if holder else None
