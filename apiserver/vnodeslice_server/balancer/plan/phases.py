"""Safety rule 1: every change of ownership is one guarded etcd transaction, and this module builds them all.

Each write compares the revision of the object that it replaces. A grant also compares that the new owner is
unchanged, and a takeover compares that the old owner is gone. A write that was planned from a stale view
therefore fails without harm, so any number of planners and replicas may issue these writes.
"""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from vnodeslice._api.hashing import format_bound, slice_range
from vnodeslice._api.kinds import (
    API_VERSION,
    RETRY_ANNOTATION,
    RING_LABEL,
    CrashLoop,
    Holder,
    Member,
    Report,
    Ring,
    SliceSpec,
    VirtualNodeSlice,
    slice_name,
)
from vnodeslice._api.meta import ObjectMeta
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.registry.slices import SLICES
from vnodeslice_server.registry.strategy import HANDOVER_FINALIZER, marked_deleted
from vnodeslice_server.storage.entries import CacheEntry
from vnodeslice_server.storage.records import Deleted, Guard, GuardedWrite, with_metadata

RingEntry = CacheEntry[Ring]
MemberEntry = CacheEntry[Member]
SliceEntry = CacheEntry[VirtualNodeSlice]


@dataclass(frozen=True, slots=True)
class AsOf:
    """The revision and the wall clock time at which writes are planned."""

    revision: int
    """The cache's revision. The writes are planned with every change up to this revision in view."""
    timestamp: str
    """The wall clock time, which is only written to timestamp fields and decides nothing."""


def is_holder(member: MemberEntry | None, holder: Holder | None) -> bool:
    return member is not None and holder is not None and member.obj.metadata.uid == holder.uid


def is_active(member: MemberEntry | None) -> bool:
    return member is not None and member.obj.status.phase == "Active"


def create_slice(ring: RingEntry, index: int, uid: str, as_of: AsOf) -> GuardedWrite:
    meta, (start, end) = ring.obj.metadata, slice_range(index, ring.obj.spec.slices)
    vslice = VirtualNodeSlice(
        api_version=API_VERSION,
        kind=SLICES.info.kind,
        metadata=ObjectMeta(
            name=slice_name(meta.name, index),
            namespace=meta.namespace,
            uid=uid,
            generation=1,
            creation_timestamp=as_of.timestamp,
            labels={RING_LABEL: meta.name},
        ),
        spec=SliceSpec(ring=meta.name, index=index, start=format_bound(start), end=format_bound(end)),
    )
    return GuardedWrite(SLICES.stored.key_of(vslice), vslice, 0, (ring.unchanged(),))


def delete_pending(vslice: SliceEntry) -> GuardedWrite:
    return vslice.replaced_by(None)


def grant_pending(vslice: SliceEntry, successor: MemberEntry, as_of: AsOf) -> GuardedWrite:
    return _end_epoch(vslice, successor, as_of)


def take_over(
    vslice: SliceEntry, owner: Holder, successor: MemberEntry | None, as_of: AsOf, *, served: bool = True
) -> GuardedWrite:
    """An owner that has not `served` the slice does not become its `lastIdentity`."""
    return _end_epoch(vslice, successor, as_of, *owner_is_gone(vslice, owner), served=served)


def withhold(vslice: SliceEntry, owner: Holder, record: CrashLoop, as_of: AsOf) -> GuardedWrite:
    """Take the slice from its dead owner, and leave it without one. This is guarded like any takeover."""
    return _end_epoch(vslice, None, as_of, *owner_is_gone(vslice, owner), record=record)


def start_trial(vslice: SliceEntry, tester: MemberEntry, as_of: AsOf) -> GuardedWrite:
    """Grant a Pending slice that is suspected or held back."""
    record = vslice.obj.status.crash_loop
    return _end_epoch(vslice, tester, as_of, record=record and replace(record, state="Testing"))


def clear_crash_loop(vslice: SliceEntry) -> GuardedWrite:
    """Remove the slice's record, and any request to do so. Its phase and owner stay as they are."""
    annotations = {
        key: value for key, value in vslice.obj.metadata.annotations.items() if key != RETRY_ANNOTATION
    }
    cleared = replace(vslice.obj, status=replace(vslice.obj.status, crash_loop=None))
    return vslice.replaced_by(with_metadata(cleared, annotations=annotations))


def release(vslice: SliceEntry, target: MemberEntry | None, as_of: AsOf) -> GuardedWrite:
    """End the epoch, because its owner has finished. `target` is the Member that has the target's name."""
    successor = target if is_holder(target, vslice.obj.status.target) and is_active(target) else None
    return _end_epoch(vslice, successor, as_of)


def warm(vslice: SliceEntry, target: MemberEntry, as_of: AsOf) -> GuardedWrite:
    return _with_status(vslice, as_of, phase="Warming", target=_holder(target))


def stop_warming(vslice: SliceEntry, as_of: AsOf) -> GuardedWrite:
    return _with_status(vslice, as_of, phase="Active", target=None)


def may_defer(vslice: SliceEntry, owner: MemberEntry | None) -> bool:
    """Whether the slice's move may wait for its owner's work. `owner` is the Member with the owner's name."""
    stays = is_holder(owner, vslice.obj.status.owner) and is_active(owner)
    return stays and owner is not None and owner.obj.spec.defers_moves


def must_release(vslice: SliceEntry) -> bool:
    """Whether the owner has to release the slice within the drain timeout, or be evicted."""
    return vslice.obj.status.phase == "Draining" and not vslice.obj.status.deferrable


def drain(vslice: SliceEntry, as_of: AsOf, *, deferrable: bool = False) -> GuardedWrite:
    return _with_status(vslice, as_of, phase="Draining", deferrable=deferrable)


def call_off(vslice: SliceEntry, as_of: AsOf) -> GuardedWrite:
    """End a deferrable drain in the same epoch. If the owner has closed that epoch, it still releases it."""
    return _with_status(vslice, as_of, phase="Active", target=None)


def mark_leaving(member: MemberEntry, as_of: AsOf, reason: str = "") -> GuardedWrite:
    leaving = marked_deleted(MEMBERS, member.obj, as_of.timestamp)
    return member.replaced_by(replace(leaving, status=replace(leaving.status, reason=reason)))


def evict(member: MemberEntry) -> GuardedWrite:
    return member.replaced_by(replace(member.obj, status=replace(member.obj.status, phase="Evicted")))


def remove_member(member: MemberEntry) -> GuardedWrite:
    """Safety rule 5: a Member is deleted only if it has stopped, or one view shows it Leaving with no slices.

    `writes_to_stop` and the planner call this for those two cases. Otherwise only its lease's expiry removes
    it. A DELETE request, `mark_leaving` and `evict` only change its phase, as it may still be working.
    A deferrable drain never leads to `evict`.
    """
    return member.replaced_by(None)


def finalize_ring(ring: RingEntry) -> GuardedWrite:
    """Remove our finalizer from a deleted Ring that one view shows without members and slices.

    No member or slice can be created later, because creating one is guarded by the Ring's revision.
    """
    others = [name for name in ring.obj.metadata.finalizers if name != HANDOVER_FINALIZER]
    return ring.replaced_by(with_metadata(ring.obj, finalizers=others) if others else None)


def owner_is_gone(vslice: SliceEntry, owner: Holder) -> tuple[Guard, ...]:
    return (Deleted(MEMBERS.stored.key(vslice.obj.metadata.namespace, owner.name), owner.create_revision),)


def successor_is_unchanged(successor: MemberEntry) -> tuple[Guard, ...]:
    return (successor.unchanged(),)


def next_epoch(vslice: SliceEntry, as_of: AsOf) -> int:
    """Safety rule 2: the epoch is the fencing token, so for any key it only grows.

    Every earlier grant of these keys, even in an earlier Ring of the same name, was written at or before
    `as_of.revision`. A member's report counts only in the epoch that it names, which `is_of_epoch` checks.
    """
    return as_of.revision + 1


def is_of_epoch(report: Report, vslice: SliceEntry) -> bool:
    return report.epoch == vslice.obj.status.epoch


def _end_epoch(
    vslice: SliceEntry,
    successor: MemberEntry | None,
    as_of: AsOf,
    *guards: Guard,
    record: CrashLoop | None = None,
    served: bool = True,
) -> GuardedWrite:
    status = vslice.obj.status
    if status.crash_loop and not record:  # A trial that ends without a verdict proves nothing.
        successor, record = None, replace(status.crash_loop, state="Suspected")
    last_identity = status.owner.identity if status.owner and served else status.last_identity
    if successor is None:
        return _with_status(
            vslice,
            as_of,
            *guards,
            phase="Pending",
            owner=None,
            target=None,
            last_identity=last_identity,
            crash_loop=record,
        )
    return _with_status(
        vslice,
        as_of,
        *guards,
        *successor_is_unchanged(successor),
        phase="Active",
        epoch=next_epoch(vslice, as_of),
        owner=_holder(successor),
        target=None,
        last_identity=last_identity,
        crash_loop=record,
    )


def _with_status(vslice: SliceEntry, as_of: AsOf, *guards: Guard, **changes: Any) -> GuardedWrite:
    changes = {"deferrable": False, "last_transition_time": as_of.timestamp} | changes
    status = replace(vslice.obj.status, **changes)
    return vslice.replaced_by(replace(vslice.obj, status=status), *guards)


def _holder(member: MemberEntry) -> Holder:
    obj = member.obj
    return Holder(
        name=obj.metadata.name,
        uid=obj.metadata.uid,
        identity=obj.spec.identity,
        lease_duration_seconds=obj.status.lease_duration_seconds,
        create_revision=member.create_revision,
    )
