"""What a heartbeat's reports change. A report counts only for the epoch and the member that it names."""

from vnodeslice._api.kinds import HeartbeatSpec, Report
from vnodeslice_server.balancer import phases
from vnodeslice_server.balancer.phases import MemberEntry, Moment, SliceEntry, is_holder
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.registry.slices import OWNER_FIELD, SLICES
from vnodeslice_server.storage.cache import Cache
from vnodeslice_server.storage.records import Write


def writes_for(spec: HeartbeatSpec, member: MemberEntry, cache: Cache, at: Moment) -> list[Write]:
    """The writes that the reports still call for: none once they have all taken effect."""
    writes: dict[str, Write] = {}
    for report in spec.released:
        if (piece := reported_slice(report, member, cache)) and is_holder(member, piece.obj.status.owner):
            writes[piece.key] = _release(piece, cache, at)
    for report in spec.ready:
        piece = reported_slice(report, member, cache)
        if piece and piece.obj.status.phase == "Warming" and is_holder(member, piece.obj.status.target):
            writes[piece.key] = phases.drain(piece, at)
    return list(writes.values())


def writes_to_stop(member: MemberEntry, cache: Cache, at: Moment) -> list[Write]:
    """The next step in removing a member that has stopped: bar new grants, release all, remove."""
    if member.obj.status.phase == "Active":
        return [phases.ask_to_leave(member, at)]
    meta = member.obj.metadata
    named = cache[SLICES.stored].indexed(OWNER_FIELD, meta.namespace, meta.name).values()
    releases = [_release(piece, cache, at) for piece in named if is_holder(member, piece.obj.status.owner)]
    return releases or [phases.remove_member(member)]


def is_of_epoch(report: Report, piece: SliceEntry) -> bool:
    return report.epoch == piece.obj.status.epoch


def reported_slice(report: Report, member: MemberEntry, cache: Cache) -> SliceEntry | None:
    piece = cache[SLICES.stored].get(member.obj.metadata.namespace, report.slice)
    return piece if piece and is_of_epoch(report, piece) else None


def _release(piece: SliceEntry, cache: Cache, at: Moment) -> Write:
    target = piece.obj.status.target
    heir = cache[MEMBERS.stored].get(piece.obj.metadata.namespace, target.name) if target else None
    return phases.release(piece, heir, at)
