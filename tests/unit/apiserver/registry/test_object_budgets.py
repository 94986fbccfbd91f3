"""The counting of stored objects against budgets, on a model of etcd."""

import pytest
from msgspec.structs import replace

from tests.support.model_ring import ModelRing
from vnodeslice._api.kinds import Member, MemberSpec, Ring, RingSpec, RingStatus, Watches
from vnodeslice._api.meta import ManagedFieldsEntry, ObjectMeta
from vnodeslice_server.machinery.errors import StatusError
from vnodeslice_server.registry.budgets import Budgets, Limit, Limits
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.registry.object_budgets import VACANCY_SECONDS, ObjectBudgets
from vnodeslice_server.registry.rings import RINGS
from vnodeslice_server.storage.entries import CacheEntry
from vnodeslice_server.storage.records import GuardedWrite, with_metadata


def ring(name, slices=1, namespace="ns", **metadata):
    return Ring(metadata=ObjectMeta(name=name, namespace=namespace, **metadata), spec=RingSpec(slices=slices))


def member(name, ring="web"):
    return Member(metadata=ObjectMeta(name=name, namespace="ns"), spec=MemberSpec(ring=ring, identity=name))


class Replica:
    """It starts with the Ring ns/web, and with these Members of it, whatever the limits are."""

    def __init__(self, stored="", **limits):
        self.model = ModelRing(slices=4)
        for name in stored:
            self.model.join(name)
        self.budgets = Budgets(Limits(**limits))
        self.objects = ObjectBudgets(self.model.cache, self.budgets)
        self.objects.restart(self.model.now)
        self.model.cache.observers.append(self.objects)

    def reserve(self, obj, old=None):
        strategy = RINGS if isinstance(obj, Ring) else MEMBERS
        new = CacheEntry.of(strategy.stored.key_of(obj), obj, old.revision if old else 0)
        return self.objects.reserve(strategy.resource, old, new, self.model.now)

    def write(self, obj, old=None):
        """Return the refusal's message, or None."""
        key = (RINGS if isinstance(obj, Ring) else MEMBERS).stored.key_of(obj)
        try:
            with self.reserve(obj, old) as reservation:
                (reservation.committed,) = self.model.commit(
                    GuardedWrite(key, obj, old.revision if old else 0)
                )
        except StatusError as error:
            return error.message
        return None

    def remove(self, name):
        self.model.commit(self.model.member(name).replaced_by(None))


def test_a_ring_is_charged_for_its_slices_in_its_namespace_and_in_the_server():
    replica = Replica(slices=Limit(namespace=10, server=15))
    assert "namespace-slices, requested: slices=7, used: slices=4, limited: slices=10" in replica.write(
        ring("a", 7)
    )
    assert replica.write(ring("a", 6)) is None
    assert "used: slices=10, limited: slices=15" in replica.write(ring("a", 6, "other"))
    replica.model.commit(replica.model.ring.replaced_by(None))
    assert replica.write(ring("a", 6, "other")) is None
    assert replica.budgets.slices.refusals == {"namespace": 1, "server": 1}


def test_a_write_counts_from_its_admission_until_it_fails_or_the_cache_shows_it():
    replica = Replica(rings=Limit(namespace=2))
    with replica.reserve(ring("failed")):
        assert "--max-namespace-rings" in replica.write(ring("b"))
    with replica.reserve(ring("a")) as reservation:
        reservation.committed = True
    assert "--max-namespace-rings" in replica.write(ring("b"))
    replica.model.commit(GuardedWrite("rings/ns/a", ring("a"), 0))
    assert replica.budgets.rings.total == 2


def test_members_that_join_at_once_share_the_free_places():
    replica = Replica(members=Limit(namespace=3))
    with replica.reserve(member("a")), replica.reserve(member("b")), replica.reserve(member("c")):
        assert "--max-namespace-members" in replica.write(member("d"))
    assert replica.budgets.members.total == 2


def test_every_ring_gets_two_members_even_above_the_budget():
    replica = Replica(members=Limit(0, 0))
    assert [replica.write(member(name)) is None for name in "abc"] == [True, True, False]
    assert "requested: members=2" in replica.write(ring("second"))


@pytest.mark.parametrize("relisted", [False, True])
def test_a_ring_above_the_budget_gets_back_all_the_members_that_it_lost(relisted):
    replica = Replica("abcde", members=Limit(namespace=3))
    if relisted:
        replica.model.cache.observers.remove(replica.objects)
    for name in "abcde":
        replica.remove(name)
    if relisted:
        replica.objects.restart(replica.model.now)
        replica.model.cache.observers.append(replica.objects)
    assert [replica.write(member(name)) is None for name in "uvwxyz"] == [True] * 5 + [False]


def test_no_other_ring_takes_a_vacant_place_until_it_has_run_out():
    replica = Replica("abcd", members=Limit(server=6))
    assert [replica.write(each) for each in (ring("other"), member("x", "other"), member("y", "other"))] == [
        None
    ] * 3
    replica.remove("a")
    assert "--max-members" in replica.write(member("z", "other"))
    replica.model.now += VACANCY_SECONDS
    assert replica.write(member("z", "other")) is None


@pytest.mark.parametrize(
    "metadata",
    [
        {"annotations": {"a": "x" * 100_000}},
        {"annotations": {"a": "x" * 30_000 + "\N{ROCKET}"}},
        {"labels": {f"k{number}": "" for number in range(1_000)}},
        {"finalizers": [f"f{number}" for number in range(1_000)]},
        {"managed_fields": [ManagedFieldsEntry(fields_v1={f"f:{number}": {} for number in range(1_000)})]},
    ],
)
def test_large_metadata_is_charged_for_its_memory_and_ordinary_objects_are_not(metadata):
    replica = Replica(object_bytes=Limit(namespace=100_000))
    assert "--max-namespace-object-bytes" in replica.write(ring("a", **metadata))
    web = replica.model.ring
    assert "--max-namespace-object-bytes" in replica.write(with_metadata(web.obj, **metadata), web)
    assert [replica.write(ring("a")), replica.write(member("a"))] == [None, None]
    assert replica.budgets.object_bytes.total == 0


def test_a_member_that_watches_much_gets_a_place_of_its_ring_without_spare_bytes():
    def large(name):
        watches = Watches(fingerprint="f", items=["x" * 400] * 32)
        return replace(member(name), spec=replace(member(name).spec, watches=watches))

    replica = Replica(object_bytes=Limit(0, 0))
    assert "object-bytes" in replica.write(with_metadata(member("a"), annotations={"a": "x" * 100_000}))
    assert [replica.write(large(name)) is None for name in "abc"] == [True, True, False]


def test_a_large_ring_above_the_budget_can_be_steered_and_shrunk():
    replica = Replica(object_bytes=Limit(0, 0))
    model = replica.model
    model.annotate(model.ring, {"a": "x" * 100_000})
    assert not replica.objects.has_spare_bytes("ns")
    manager = ManagedFieldsEntry(manager="kubectl-patch", fields_v1={"f:spec": {"f:paused": {}}})
    steered = replace(model.ring.obj, spec=replace(model.ring.obj.spec, max_slices_per_member=2))
    assert replica.write(with_metadata(steered, managed_fields=[manager]), model.ring) is None
    assert replica.write(with_metadata(model.ring.obj, labels={"a": "b"}), model.ring)
    assert replica.write(with_metadata(model.ring.obj, annotations={}), model.ring) is None
    assert replica.budgets.object_bytes.total == 0


def test_members_that_expired_while_the_server_was_down_return_although_the_budget_is_now_lower():
    replica = Replica("abc", members=Limit(namespace=1, server=1))
    stored = replica.model.ring
    replica.model.commit(stored.replaced_by(replace(stored.obj, status=RingStatus(members=3))))
    for name in "abc":
        replica.remove(name)
    replica.model.cache.observers.remove(replica.objects)
    replica.objects = ObjectBudgets(replica.model.cache, replica.budgets)
    replica.objects.restart(replica.model.now)
    replica.model.cache.observers.append(replica.objects)
    assert [replica.write(member(name)) is None for name in "defg"] == [True, True, True, False]
