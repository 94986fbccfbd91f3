"""The strategy of Member, whose key is attached to an etcd lease."""

from typing import Any

from msgspec.structs import replace

from vnodeslice._api.kinds import (
    MAX_LISTED_PROBLEMS,
    MAX_TEXT_LENGTH,
    Member,
    MemberHealth,
    MemberStatus,
    Watches,
)
from vnodeslice_server.machinery import errors
from vnodeslice_server.machinery.errors import FieldError
from vnodeslice_server.registry.rings import RINGS
from vnodeslice_server.registry.slices import OWNER_FIELD, SLICES, printable_problems
from vnodeslice_server.registry.strategy import Admitted, Caller, Column, Strategy, describe, with_ring_label
from vnodeslice_server.storage.cache import CacheView
from vnodeslice_server.storage.entries import StoredKind
from vnodeslice_server.storage.records import EtcdLease
from vnodeslice_server.storage.store import Store


class MemberStrategy(Strategy[Member]):
    stored = StoredKind(
        "members",
        Member,
        fields={"spec.ring": lambda obj: (obj.spec.ring,), "spec.identity": lambda obj: (obj.spec.identity,)},
    )
    info = describe(stored)
    columns = (
        Column("Ring", "The ring that it has joined."),
        Column("Phase", "Active, Leaving or Evicted."),
        Column("Slices", "How many slices it owns.", "integer"),
        Column("Weight", "Its share of the slices, relative to the others.", "integer"),
        Column("Load", "What its slices cost, if its ring balances by load.", wide=True),
        Column("Identity", "Usually its pod's name.", wide=True),
        Column("Lease", "How long it may go without a heartbeat.", wide=True),
        Column("Address", "Its health port.", wide=True),
        Column("Problems", "What it reports to be wrong. See status.health.", wide=True),
    )
    immutable = ("ring", "identity", "ring_uid", "watches", "defers_moves", "replaces")
    hands_over = True
    finalizers_refused = "a Member is removed when its lease expires, and a finalizer cannot delay that"

    def validate(self, obj: Member) -> list[FieldError]:
        spec = obj.spec
        return [
            *FieldError.each("spec.ring", spec.ring, RINGS.name_problems(spec.ring)),
            *printable_problems("spec.identity", spec.identity),
            *printable_problems("spec.address", spec.address),
            *printable_problems("spec.replaces", spec.replaces),
            *(_watches_problems(spec.watches) if spec.watches else ()),
        ]

    async def admit(self, obj: Member, caller: Caller, store: Store) -> Admitted[Member]:
        meta, spec = obj.metadata, obj.spec
        ring = await store.get(RINGS.stored, meta.namespace, spec.ring)
        if ring is None:
            raise errors.not_found(RINGS.resource, spec.ring)
        ring_name, ring_uid = errors.quoted(spec.ring), ring.obj.metadata.uid
        if spec.ring_uid not in ("", ring_uid):
            why = f"the Ring {ring_name} has the uid {ring_uid}, not {errors.quoted(spec.ring_uid)}"
            raise errors.conflict(self.resource, meta.name, why)
        if ring.obj.metadata.deletion_timestamp:
            raise errors.conflict(self.resource, meta.name, f"the Ring {ring_name} is being deleted")
        seconds = ring.obj.spec.lease_duration_seconds
        lease = EtcdLease(0, seconds) if caller.dry_run else await store.grant(seconds)
        member = replace(
            with_ring_label(obj, spec.ring),
            spec=replace(spec, ring_uid=ring_uid),
            status=MemberStatus(lease_duration_seconds=lease.seconds, registered_by=caller.user),
        )
        return Admitted(member, (ring.unchanged(),), lease.id)

    def prepare_update(self, new: Member, old: Member) -> Member:
        """An update that omits an optional immutable field keeps it, because older clients drop them."""
        spec = replace(
            new.spec,
            ring_uid=new.spec.ring_uid or old.spec.ring_uid,
            watches=new.spec.watches or old.spec.watches,
            defers_moves=new.spec.defers_moves or old.spec.defers_moves,
            replaces=new.spec.replaces or old.spec.replaces,
        )
        return replace(with_ring_label(new, old.spec.ring), spec=spec)

    def on_delete(self, obj: Member) -> Member:
        if obj.status.phase != "Active":
            return obj
        return replace(obj, status=replace(obj.status, phase="Leaving"))

    def cells(self, obj: Member, cache: CacheView) -> list[Any]:
        meta, spec, status = obj.metadata, obj.spec, obj.status
        return [
            spec.ring,
            status.phase,
            len(cache[SLICES.stored].indexed(OWNER_FIELD, meta.namespace, meta.name)),
            spec.weight,
            f"{status.load.cost:.3g}" if status.load else "<none>",
            spec.identity,
            f"{status.lease_duration_seconds}s",
            spec.address or "<none>",
            _summary(status.health or MemberHealth()) or "<none>",
        ]


def _watches_problems(watches: Watches) -> list[FieldError]:
    if len(watches.items) > MAX_LISTED_PROBLEMS:
        return [FieldError.too_many("spec.watches.items", len(watches.items), MAX_LISTED_PROBLEMS)]
    problems = printable_problems("spec.watches.fingerprint", watches.fingerprint)
    for number, item in enumerate(watches.items):
        field = f"spec.watches.items[{number}]"
        too_long = len(item) > MAX_TEXT_LENGTH
        problems += (
            [FieldError.too_long(field, MAX_TEXT_LENGTH)] if too_long else printable_problems(field, item)
        )
    return problems


def _summary(health: MemberHealth) -> str:
    flags = {"stalled": bool(health.stalled), "backlog": health.backlog}
    counts = {
        "unopened": health.unopened_count,
        "failingWatches": len(health.failing_watches),
        "failingKeys": health.failing_count,
    }
    words = [name for name, is_set in flags.items() if is_set]
    return ",".join(words + [f"{name}={count}" for name, count in counts.items() if count])


MEMBERS = MemberStrategy()
