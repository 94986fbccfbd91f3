"""Every change of ownership, each as one guarded write.

The guards make a write harmless when the view that it was planned from is stale, so any number of
planners and replicas may issue them. docs/protocol.md gives the rules, and docs/handoff.pml checks them.
"""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from vnodeslice._api.hashing import format_bound, slice_range
from vnodeslice._api.kinds import (
    API_VERSION,
    RING_LABEL,
    Holder,
    Member,
    Ring,
    SliceSpec,
    VirtualNodeSlice,
    slice_name,
)
from vnodeslice._api.meta import ObjectMeta
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.registry.slices import SLICES
from vnodeslice_server.registry.strategy import HANDOVER_FINALIZER, marked_deleted, with_metadata
from vnodeslice_server.storage.entries import Entry
from vnodeslice_server.storage.records import Gone, Guard, Write

RingEntry = Entry[Ring]
MemberEntry = Entry[Member]
SliceEntry = Entry[VirtualNodeSlice]


@dataclass(frozen=True, slots=True)
class Moment:
    """The view that writes are planned from."""

    revision: int
    """The cache's revision: the view holds every change up to it."""
    timestamp: str
    """The wall clock, for the fields that people read."""


def is_holder(member: MemberEntry | None, holder: Holder | None) -> bool:
    return member is not None and holder is not None and member.obj.metadata.uid == holder.uid


def may_receive(member: MemberEntry | None) -> bool:
    return member is not None and member.obj.status.phase == "Active"


def create_slice(ring: RingEntry, index: int, uid: str, at: Moment) -> Write:
    meta, (start, end) = ring.obj.metadata, slice_range(index, ring.obj.spec.slices)
    piece = VirtualNodeSlice(
        api_version=API_VERSION,
        kind=SLICES.info.kind,
        metadata=ObjectMeta(
            name=slice_name(meta.name, index),
            namespace=meta.namespace,
            uid=uid,
            generation=1,
            creation_timestamp=at.timestamp,
            labels={RING_LABEL: meta.name},
        ),
        spec=SliceSpec(ring=meta.name, index=index, start=format_bound(start), end=format_bound(end)),
    )
    return Write(SLICES.stored.key_of(piece), piece, 0, (ring.unchanged(),))


def delete_pending(piece: SliceEntry) -> Write:
    return piece.replaced_by(None)


def grant_pending(piece: SliceEntry, heir: MemberEntry, at: Moment) -> Write:
    return _end_epoch(piece, heir, at)


def take_from_vanished(piece: SliceEntry, owner: Holder, heir: MemberEntry | None, at: Moment) -> Write:
    return _end_epoch(piece, heir, at, *owner_is_gone(piece, owner))


def release(piece: SliceEntry, target: MemberEntry | None, at: Moment) -> Write:
    """The owner has ended its work. `target` is the Member that now has the name of the slice's target."""
    heir = target if is_holder(target, piece.obj.status.target) and may_receive(target) else None
    return _end_epoch(piece, heir, at)


def warm(piece: SliceEntry, target: MemberEntry, at: Moment) -> Write:
    return _with_status(piece, at, phase="Warming", target=_holder(target))


def stop_warming(piece: SliceEntry, at: Moment) -> Write:
    return _with_status(piece, at, phase="Active", target=None)


def drain(piece: SliceEntry, at: Moment) -> Write:
    return _with_status(piece, at, phase="Draining")


def ask_to_leave(member: MemberEntry, at: Moment) -> Write:
    return member.replaced_by(marked_deleted(MEMBERS, member.obj, at.timestamp))


def evict(member: MemberEntry) -> Write:
    return member.replaced_by(replace(member.obj, status=replace(member.obj.status, phase="Evicted")))


def remove_member(member: MemberEntry) -> Write:
    """For one that has stopped, or that a single view shows both Leaving and owning nothing."""
    return member.replaced_by(None)


def finish_ring(ring: RingEntry) -> Write:
    """For a deleted Ring that a single view shows without members and slices. None can come after."""
    others = [name for name in ring.obj.metadata.finalizers if name != HANDOVER_FINALIZER]
    return ring.replaced_by(with_metadata(ring.obj, finalizers=others) if others else None)


def owner_is_gone(piece: SliceEntry, owner: Holder) -> tuple[Guard, ...]:
    return (Gone(MEMBERS.stored.key(piece.obj.metadata.namespace, owner.name), owner.create_revision),)


def heir_is_unchanged(heir: MemberEntry) -> tuple[Guard, ...]:
    return (heir.unchanged(),)


def next_epoch(piece: SliceEntry, at: Moment) -> int:
    """Every earlier grant of these keys, in this Ring or a former one, was written by `at.revision`."""
    return at.revision + 1


def _end_epoch(piece: SliceEntry, heir: MemberEntry | None, at: Moment, *guards: Guard) -> Write:
    status = piece.obj.status
    last_identity = status.owner.identity if status.owner else status.last_identity
    if heir is None:
        return _with_status(
            piece, at, *guards, phase="Pending", owner=None, target=None, last_identity=last_identity
        )
    return _with_status(
        piece,
        at,
        *guards,
        *heir_is_unchanged(heir),
        phase="Active",
        epoch=next_epoch(piece, at),
        owner=_holder(heir),
        target=None,
        last_identity=last_identity,
    )


def _with_status(piece: SliceEntry, at: Moment, *guards: Guard, **changes: Any) -> Write:
    status = replace(piece.obj.status, last_transition_time=at.timestamp, **changes)
    return piece.replaced_by(replace(piece.obj, status=status), *guards)


def _holder(member: MemberEntry) -> Holder:
    obj = member.obj
    return Holder(
        name=obj.metadata.name,
        uid=obj.metadata.uid,
        identity=obj.spec.identity,
        lease_duration_seconds=obj.status.lease_duration_seconds,
        create_revision=member.create_revision,
    )
