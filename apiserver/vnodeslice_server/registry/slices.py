"""The strategy of VirtualNodeSlice. The balancer creates and deletes slices, and users label and pin them."""

from typing import Any

from vnodeslice._api.kinds import Holder, VirtualNodeSlice
from vnodeslice_server.machinery.errors import FieldError
from vnodeslice_server.registry.strategy import Column, Strategy, describe, with_ring_label
from vnodeslice_server.storage.cache import CacheView
from vnodeslice_server.storage.entries import StoredKind

OWNER_FIELD = "status.owner.name"
MEMBER_FIELD = "member"


def _names(*holders: Holder | None) -> tuple[str, ...]:
    return tuple(holder.name for holder in holders if holder) or ("",)


def printable_problems(field: str, text: str) -> list[FieldError]:
    """Reject control characters in text that will appear in tables and log lines."""
    return [] if text.isprintable() else [FieldError.invalid(field, text, "must be printable text")]


class SliceStrategy(Strategy[VirtualNodeSlice]):
    stored = StoredKind(
        "virtualnodeslices",
        VirtualNodeSlice,
        fields={
            "spec.ring": lambda obj: (obj.spec.ring,),
            "status.phase": lambda obj: (obj.status.phase,),
            OWNER_FIELD: lambda obj: _names(obj.status.owner),
            MEMBER_FIELD: lambda obj: _names(obj.status.owner, obj.status.target),
        },
        indexed=(MEMBER_FIELD, OWNER_FIELD),
    )
    info = describe(stored, ("get", "list", "patch", "update", "watch"), short_names=("vns",))
    columns = (
        Column("Ring", "The ring that it is a part of."),
        Column("Owner", "The member that may work on its keys."),
        Column("Phase", "Pending, Active, Warming or Draining."),
        Column("Target", "The member that it is moving to."),
        Column("Epoch", "The fencing token of its latest grant.", "integer"),
        Column("Start", "The first hash in the slice.", wide=True),
        Column("End", "The first hash after the slice.", wide=True),
        Column("Pinned-To", "The member identity that it is pinned to.", wide=True),
        Column(
            "Note", "Deferrable if its move may wait for work, or the state of its crash loop.", wide=True
        ),
    )
    immutable = ("ring", "index", "start", "end")
    finalizers_refused = "a slice is deleted with its Ring, so put the finalizer on the Ring"

    def validate(self, obj: VirtualNodeSlice) -> list[FieldError]:
        return printable_problems("spec.pinnedTo", obj.spec.pinned_to)

    def prepare_update(self, new: VirtualNodeSlice, old: VirtualNodeSlice) -> VirtualNodeSlice:
        return with_ring_label(new, old.spec.ring)

    def cells(self, obj: VirtualNodeSlice, cache: CacheView) -> list[Any]:
        spec, status = obj.spec, obj.status
        return [
            spec.ring,
            status.owner.name if status.owner else "<none>",
            status.phase,
            status.target.name if status.target else "<none>",
            status.epoch,
            spec.start,
            spec.end,
            spec.pinned_to or "<none>",
            status.crash_loop.state if status.crash_loop else "Deferrable" if status.deferrable else "<none>",
        ]


SLICES = SliceStrategy()
