"""Counts the stored objects against their budgets, and refuses writes that exceed one. It does no I/O."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from vnodeslice._api.kinds import (
    MAX_LISTED_PROBLEMS,
    MAX_TEXT_LENGTH,
    Member,
    Ring,
    RingSpec,
    VirtualNodeSlice,
)
from vnodeslice_server.machinery.errors import ResourceOrKind
from vnodeslice_server.registry.budgets import Budget, Budgets
from vnodeslice_server.registry.rings import RINGS
from vnodeslice_server.storage.cache import CacheView
from vnodeslice_server.storage.entries import CacheEntry, CacheEvent
from vnodeslice_server.storage.footprint import footprint, managed_fields_footprint
from vnodeslice_server.storage.records import Guard, NoneCreated

MIN_PLACES = 2
"""A Ring always has room for this many Members: one that works, and its replacement."""
VACANCY_SECONDS = 600.0
"""How long a Ring keeps the place of a Member that has gone. It outlasts a pod's longest restart delay."""
INCLUDED_BYTES: dict[type, int] = {Ring: 16 << 10, Member: 16 << 10, VirtualNodeSlice: 4 << 10}
"""The footprint that an object's count pays for. An ordinary object is smaller, and uses no object bytes."""
_REPLACEMENT_BYTES = 2 * MAX_LISTED_PROBLEMS * MAX_TEXT_LENGTH
"""A Member that takes a place of its Ring is not refused for the size of its `spec.watches`."""
_MEMBER_RETRY_SECONDS = 5
"""A Member is refused with a 429, since members of version 0.1.0 exit on a 403 when they start."""

_RingKey = tuple[str, str]


@dataclass(slots=True)
class _Places:
    """What one Ring takes of the budget for Members."""

    minimum: int = 0
    members: int = 0
    joining: int = 0
    vacancies: deque[float] = field(default_factory=deque)
    """When each place that a Member has left will be given up, the earliest first."""

    def count(self, newcomers: int = 0) -> int:
        return max(self.minimum, self.members + max(len(self.vacancies), self.joining + newcomers))


@dataclass(eq=False, slots=True)
class Reservation:
    """A write's share of the budgets, which is held until the write fails or the cache shows it."""

    namespace: str
    amounts: list[tuple[Budget, int]]
    joins: _RingKey | None = None
    guards: tuple[Guard, ...] = ()
    """The write must have these guards."""
    committed: bool = False


class ObjectBudgets:
    """A cache observer. A Ring is charged at once for all its slices, so the planner is never refused."""

    def __init__(self, cache: CacheView, budgets: Budgets) -> None:
        self._cache, self._budgets = cache, budgets
        self._places: dict[_RingKey, _Places] = {}
        self._vacancies: deque[tuple[float, _RingKey]] = deque()
        self._reservations: dict[str, set[Reservation]] = {}

    def restart(self, now: float) -> None:
        budgets, before = self._budgets, self._places
        for budget in (budgets.rings, budgets.slices, budgets.members, budgets.object_bytes):
            budget.clear()
        self._places, self._vacancies, self._reservations = {}, deque(), {}
        for collection in self._cache:
            for entry in collection:
                self._count(None, entry, now)
        for ring in self._cache[RINGS.stored]:  # Members may have expired while etcd or the server was away.
            key = ring.obj.metadata.namespace, ring.obj.metadata.name
            known = before.get(key, _Places())
            held = max(ring.obj.status.members, known.members + len(known.vacancies))
            with self._changing(key) as places:
                for _ in range(held - places.members):
                    self._vacate(key, places, now)

    def observe(self, event: CacheEvent[Any]) -> None:
        if self._reservations and (entry := event.after or event.before):
            # Each of these writes is this event, or else will fail because of it.
            for reservation in self._reservations.pop(entry.key, ()):
                self._hold(reservation, -1)
        self._count(event.before, event.after, event.time)
        self.expire_vacancies(event.time)

    def expire_vacancies(self, now: float) -> None:
        while self._vacancies and self._vacancies[0][0] <= now:
            with self._changing(self._vacancies.popleft()[1]) as places:
                while places.vacancies and places.vacancies[0] <= now:
                    places.vacancies.popleft()

    def has_spare_bytes(self, namespace: str) -> bool:
        return self._budgets.object_bytes.exceeded_by(namespace, 1) is None

    @contextmanager
    def reserve(
        self, resource: ResourceOrKind, old: CacheEntry[Any] | None, new: CacheEntry[Any], now: float
    ) -> Iterator[Reservation]:
        """Raise a StatusError if the write does not fit. Set `committed` once it has been stored."""
        self.expire_vacancies(now)
        reservation = self._admit(resource, old, new)
        self._hold(reservation, 1)
        self._reservations.setdefault(new.key, set()).add(reservation)
        try:
            yield reservation
        finally:
            if not reservation.committed and reservation in (held := self._reservations.get(new.key, set())):
                held.remove(reservation)
                self._hold(reservation, -1)
                if not held:
                    del self._reservations[new.key]

    def _admit(
        self, resource: ResourceOrKind, old: CacheEntry[Any] | None, new: CacheEntry[Any]
    ) -> Reservation:
        budgets, obj, meta = self._budgets, new.obj, new.obj.metadata
        growth = 0 if old and _only_steers(old.obj, obj) else _object_bytes(new) - _object_bytes(old)
        reservation, retry_after = Reservation(meta.namespace, [(budgets.object_bytes, max(0, growth))]), 0
        if old is None and isinstance(obj, Ring):
            counts = [(budgets.rings, 1), (budgets.slices, obj.spec.slices), (budgets.members, MIN_PLACES)]
            reservation.amounts[:0] = counts
            if obj.spec.slices > RingSpec().slices:
                # Another replica's Ring could double the usage. Small Rings are spared the retries.
                reservation.guards = (NoneCreated(RINGS.stored.prefix(), self._cache.revision),)
        elif old is None and isinstance(obj, Member):
            reservation.joins, retry_after = (meta.namespace, obj.spec.ring), _MEMBER_RETRY_SECONDS
            places = self._places.get(reservation.joins, _Places())
            wanted = places.count(newcomers=1) - places.count()
            budgets.members.require(meta.namespace, wanted, resource, meta.name, retry_after=retry_after)
            if not wanted and growth <= _REPLACEMENT_BYTES:
                return reservation
        for budget, amount in reservation.amounts:
            budget.require(meta.namespace, amount, resource, meta.name, retry_after=retry_after)
        return reservation

    def _hold(self, reservation: Reservation, sign: int) -> None:
        for budget, amount in reservation.amounts:
            budget.add(reservation.namespace, sign * amount)
        if reservation.joins:
            with self._changing(reservation.joins) as places:
                places.joining += sign

    def _count(self, before: CacheEntry[Any] | None, after: CacheEntry[Any] | None, now: float) -> None:
        if not (entry := after or before):
            return
        budgets, obj, namespace = self._budgets, entry.obj, entry.obj.metadata.namespace
        budgets.object_bytes.add(namespace, _object_bytes(after) - _object_bytes(before))
        if before and after:
            return
        sign = 1 if after else -1
        if isinstance(obj, Ring):
            budgets.rings.add(namespace, sign)
            budgets.slices.add(namespace, sign * obj.spec.slices)
            with self._changing((namespace, obj.metadata.name)) as places:
                places.minimum = MIN_PLACES if after else 0
                places.vacancies.clear()
        elif isinstance(obj, Member):
            with self._changing(key := (namespace, obj.spec.ring)) as places:
                places.members += sign
                if before:
                    self._vacate(key, places, now)
                elif places.vacancies:
                    places.vacancies.pop()  # Taking the latest lets those from an earlier peak run out.

    def _vacate(self, key: _RingKey, places: _Places, now: float) -> None:
        places.vacancies.append(now + VACANCY_SECONDS)
        self._vacancies.append((now + VACANCY_SECONDS, key))

    @contextmanager
    def _changing(self, key: _RingKey) -> Iterator[_Places]:
        """Yield a Ring's places, and afterwards charge its namespace for the change."""
        places = self._places.get(key) or self._places.setdefault(key, _Places())
        before = places.count()
        yield places
        self._budgets.members.add(key[0], places.count() - before)
        if not places.count():
            del self._places[key]


def _object_bytes(entry: CacheEntry[Any] | None) -> int:
    return max(0, footprint(entry) - INCLUDED_BYTES.get(type(entry.obj), 0)) if entry else 0


def _only_steers(old: object, new: object) -> bool:
    """Whether an update only changes a Ring's spec or removes finalizers, which must work at any usage."""
    if not (isinstance(old, Ring) and isinstance(new, Ring)):
        return False
    before, after = old.metadata, new.metadata
    rest = replace(
        after,
        generation=before.generation,
        finalizers=before.finalizers,
        managed_fields=before.managed_fields,
    )
    return (
        rest == before
        and len(",".join(after.finalizers)) <= len(",".join(before.finalizers))
        and managed_fields_footprint(after) <= max(managed_fields_footprint(before), INCLUDED_BYTES[Ring])
    )
