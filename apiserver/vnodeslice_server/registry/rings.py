"""The strategy of Ring."""

from typing import Any

from msgspec.structs import replace

from vnodeslice._api.kinds import MAX_RING_NAME_LENGTH, Ring, RingStatus
from vnodeslice._api.names import dns_label_problems
from vnodeslice_server.registry.strategy import Admitted, Caller, Column, Strategy, describe
from vnodeslice_server.storage.cache import CacheView
from vnodeslice_server.storage.entries import StoredKind
from vnodeslice_server.storage.store import Store


class RingStrategy(Strategy[Ring]):
    stored = StoredKind("rings", Ring)
    info = describe(stored)
    columns = (
        Column("Members", "Registered members.", "integer"),
        Column("Slices", "Slices with a live owner, of all slices."),
        Column("Moving", "Slices that are Warming or Draining.", "integer"),
        Column("Ready", "Whether every slice has a live owner that works on it."),
        Column("Balanced", "Whether it is ready, and no move is running or wanted.", wide=True),
        Column("Shard-By", "What is hashed.", wide=True),
        Column("Lease", "The lease duration of new members.", wide=True),
        Column("Failing", "Keys whose handlers keep failing.", "integer", wide=True),
        Column("Problems", "The reasons of the conditions that need attention.", wide=True),
    )
    immutable = ("slices", "shard_by")
    max_name_prefix = MAX_RING_NAME_LENGTH - 5
    hands_over = True

    def name_problems(self, name: str) -> list[str]:
        if len(name) > MAX_RING_NAME_LENGTH:
            return [f"must be no more than {MAX_RING_NAME_LENGTH} characters"]
        return dns_label_problems(name)

    async def admit(self, obj: Ring, caller: Caller, store: Store) -> Admitted[Ring]:
        return Admitted(replace(obj, status=RingStatus(pending_slices=obj.spec.slices)))

    def cells(self, obj: Ring, cache: CacheView) -> list[Any]:
        spec, status = obj.spec, obj.status
        conditions = {condition.type: condition.status for condition in status.conditions}
        return [
            status.members,
            f"{status.active_slices}/{spec.slices}",
            status.moving_slices,
            conditions.get("Ready", "Unknown"),
            conditions.get("Balanced", "Unknown"),
            spec.shard_by,
            f"{spec.lease_duration_seconds}s",
            status.failing_keys,
            ",".join(_problems(status)) or "<none>",
        ]


def _problems(status: RingStatus) -> dict[str, None]:
    """Ready is a problem when it is false, and every other condition but Balanced when it is true."""
    return dict.fromkeys(
        condition.reason
        for condition in status.conditions
        if condition.type != "Balanced" and (condition.status == "True") != (condition.type == "Ready")
    )


RINGS = RingStrategy()
