"""The steps of one heartbeat: find the Member, renew its lease, and apply its reports."""

from collections.abc import Callable

from msgspec.structs import replace

from vnodeslice._api.kinds import GROUP, VERSION, Heartbeat, HeartbeatStatus, MemberReference
from vnodeslice_server.balancer.actions import (
    ApplyReports,
    CommitWrites,
    ReadMember,
    RenewLease,
    Steps,
    SyncCache,
)
from vnodeslice_server.balancer.heartbeat import handoff_reports
from vnodeslice_server.balancer.heartbeat.departures import Departures, why_deleted
from vnodeslice_server.balancer.heartbeat.member_reports import MemberReports
from vnodeslice_server.balancer.plan.health_conditions import MEMBERS_DIFFER
from vnodeslice_server.balancer.plan.phases import AsOf, MemberEntry, RingEntry
from vnodeslice_server.machinery import errors
from vnodeslice_server.machinery.errors import ResourceOrKind, StatusError, quoted
from vnodeslice_server.machinery.resources import ResourceInfo
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.registry.rings import RINGS
from vnodeslice_server.registry.slices import MEMBER_FIELD, SLICES
from vnodeslice_server.registry.strategy import Caller
from vnodeslice_server.storage.cache import CacheView
from vnodeslice_server.storage.errors import Unavailable
from vnodeslice_server.storage.records import GuardedWrite

HEARTBEATS = ResourceInfo(GROUP, VERSION, "heartbeats", Heartbeat, verbs=("create",))

_MAX_ROUNDS = 8
_HEDGES_PER_LEASE_SECOND = 80
"""All members share these, as a stall makes them all hedge. With 10 s leases, 50 members get 16 each."""
_WANTED_HEARTBEATS_PER_SECOND = 100
"""With 10 s leases, up to 250 members renew as early as a member ever does."""
_REPORT_SHARE_OF_LEASE = 0.1
"""A member can use a renewal only once it has the response, so reports may delay that by at most this."""


def heartbeat_steps(
    heartbeat: Heartbeat,
    caller: Caller,
    cache: CacheView,
    reports: MemberReports,
    departures: Departures,
    now: float,
) -> Steps[Heartbeat]:
    """Return the response, or raise a StatusError. A plain renewal needs one action: RenewLease."""
    namespace, spec = heartbeat.metadata.namespace, heartbeat.spec
    member = _cached(cache, namespace, spec.member) or (yield from _read_member(heartbeat, departures))
    if caller.user != member.obj.status.registered_by:
        why = f"User {quoted(caller.user)} did not register the Member {quoted(member.obj.metadata.name)}"
        raise errors.forbidden(ResourceOrKind(GROUP, HEARTBEATS.plural), "", why)

    def writes(current: MemberEntry, as_of: AsOf, now: float) -> list[GuardedWrite]:
        if spec.stopped:
            return handoff_reports.writes_to_stop(current, cache, as_of)
        status = reports.writes_for(spec, current, now, as_of)
        return handoff_reports.writes_for(spec, current, cache, as_of) + status

    if spec.stopped:
        if not caller.dry_run:
            yield from _commit_until_done(cache, heartbeat, writes)
        return heartbeat
    if member.obj.status.phase == "Evicted":  # Eviction is final, so even a stale cache can be trusted.
        what = "was evicted, because it did not release a Draining slice in time"
        raise _gone(spec.member, what, why_deleted(member.obj))
    seconds = member.obj.status.lease_duration_seconds
    if not caller.dry_run:
        seconds, now = yield RenewLease(member.lease)
        if not seconds:
            yield from _read_member(heartbeat, departures)
            raise Unavailable("etcd did not renew the lease, although the Member still exists")
        if spec.ready or spec.released or reports.has_writes(spec, member, now):
            # The member repeats its reports, so neither their failure nor their delay fails the renewal.
            steps = _commit_until_done(cache, heartbeat, writes)
            _, now = yield ApplyReports(member, steps, seconds * _REPORT_SHARE_OF_LEASE)
    members, ring = cache[MEMBERS.stored].count, cache[RINGS.stored].get(namespace, member.obj.spec.ring)
    status = HeartbeatStatus(
        phase=member.obj.status.phase,
        lease_duration_seconds=seconds,
        load_after_seconds=reports.load_wanted_after(member, now),
        reason=member.obj.status.reason,
        members_differ=_members_differ(ring) if ring else "",
        warm_timeout_seconds=ring.obj.spec.warm_timeout_seconds if ring else 0,
        drain_timeout_seconds=ring.obj.spec.drain_timeout_seconds if ring else 0,
        slices_resource_version=str(cache[SLICES.stored].last_change(MEMBER_FIELD, spec.member.name)),
        max_hedges=max_hedges(members, seconds),
        interval_milliseconds=1000 * members // _WANTED_HEARTBEATS_PER_SECOND,
    )
    return replace(heartbeat, status=status)


def max_hedges(members: int, lease_seconds: int) -> int:
    return max(1, _HEDGES_PER_LEASE_SECOND * lease_seconds // max(1, members))


def _cached(cache: CacheView, namespace: str, reference: MemberReference) -> MemberEntry | None:
    member = cache[MEMBERS.stored].get(namespace, reference.name)
    return member if member and member.obj.metadata.uid == reference.uid else None


def _members_differ(ring: RingEntry) -> str:
    for condition in ring.obj.status.conditions:
        if condition.status == "True" and condition.type == MEMBERS_DIFFER:
            return condition.message
    return ""


def _read_member(heartbeat: Heartbeat, departures: Departures) -> Steps[MemberEntry]:
    """A member treats 410 as final, so only a consistent read may conclude that its Member is gone."""
    reference = heartbeat.spec.member
    member: MemberEntry | None = (yield ReadMember(heartbeat.metadata.namespace, reference.name))[0]
    if member is None or member.obj.metadata.uid != reference.uid:
        raise _gone(reference, "is no longer registered", departures.why_deleted(reference.uid))
    return member


def _commit_until_done(
    cache: CacheView, heartbeat: Heartbeat, decide: Callable[[MemberEntry, AsOf, float], list[GuardedWrite]]
) -> Steps[None]:
    """Decide on writes from a freshly synced cache and commit them, until no write is left to make."""
    for _ in range(_MAX_ROUNDS):
        as_of, now = yield SyncCache()
        member = _cached(cache, heartbeat.metadata.namespace, heartbeat.spec.member)
        if member is None or not (writes := decide(member, as_of, now)):
            return
        yield CommitWrites(writes)
    raise Unavailable("the slices keep changing")


def _gone(reference: MemberReference, what: str, cause: str) -> StatusError:
    message = f"the Member {quoted(reference.name)} with the uid {quoted(reference.uid)} {what}"
    return StatusError(410, "Gone", message, {"causes": [{"reason": cause}]} if cause else None)
