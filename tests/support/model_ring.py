"""One ring on a model of etcd, with the production planner and members that follow the protocol."""

import itertools
import random
from collections import Counter
from datetime import UTC, datetime

from msgspec.structs import replace

from tests.support.model_etcd import ModelEtcd
from tests.support.model_registry import STAMP, create_write, delete_write
from vnodeslice._api.kinds import (
    HeartbeatSpec,
    LoadReport,
    Member,
    MemberHealth,
    MemberReference,
    MemberSpec,
    Report,
    Ring,
    RingSpec,
    SliceReport,
    slice_name,
)
from vnodeslice._api.meta import ObjectMeta
from vnodeslice_server.balancer.heartbeat import handoff_reports
from vnodeslice_server.balancer.heartbeat.departures import Departures
from vnodeslice_server.balancer.heartbeat.member_reports import MemberReports
from vnodeslice_server.balancer.plan.phases import AsOf
from vnodeslice_server.balancer.plan.planner import plan
from vnodeslice_server.balancer.plan.ring_views import RingViews
from vnodeslice_server.balancer.plan.status import ring_status
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.registry.rings import RINGS
from vnodeslice_server.registry.slices import SLICES
from vnodeslice_server.storage.cache import WatchCache
from vnodeslice_server.storage.records import EtcdLease, with_metadata

LEASE = 10


class ModelRing:
    def __init__(self, **spec):
        self.etcd = ModelEtcd()
        self.cache = WatchCache([RINGS.stored, MEMBERS.stored, SLICES.stored])
        self.cache.reset([], [], 1, 0)
        self.views = RingViews(self.cache, lambda key: None)
        self.reports = MemberReports(self.cache)
        self.departures = Departures()
        self.cache.observers += [self.views, self.reports, self.departures]
        self.now = 1000.0
        self.grants = 0
        self.doubt_until = 0.0
        self._uids = (f"uid-{n}" for n in itertools.count())
        self.create_ring(**spec)

    @property
    def as_of(self):
        return AsOf(self.cache.revision, f"{datetime.fromtimestamp(self.now, UTC):%FT%TZ}")

    @property
    def ring(self):
        return self.cache[RINGS.stored].get("ns", "web")

    @property
    def view(self):
        return self.views.rings["ns", "web"]

    @property
    def status(self):
        return ring_status(self.view, self.ring.obj, self.plan().unbalanced_reason, self.now, STAMP)

    @property
    def reasons(self):
        return {condition.type: condition.reason for condition in self.status.conditions}

    def condition(self, name):
        return next(condition for condition in self.status.conditions if condition.type == name)

    def member(self, name):
        return self.cache[MEMBERS.stored].get("ns", name)

    def vslice(self, index):
        return self.cache[SLICES.stored].get("ns", slice_name("web", index))

    def statuses(self):
        return [vslice.obj.status for vslice in self.cache[SLICES.stored]]

    def owners(self):
        return [status.owner and status.owner.name for status in self.statuses()]

    def counts(self):
        return dict(Counter(self.owners()))

    def phases(self):
        return dict(Counter(status.phase for status in self.statuses()))

    def commit(self, *writes):
        """Commit the writes, and return whether each was accepted."""
        accepted = [self.etcd.commit(write) is not None for write in writes]
        self._sync_cache()
        return accepted

    def create_ring(self, **spec):
        self._create(RINGS, Ring(metadata=ObjectMeta(name="web", namespace="ns"), spec=RingSpec(**spec)))

    def set_spec(self, entry, **changes):
        self.commit(entry.replaced_by(replace(entry.obj, spec=replace(entry.obj.spec, **changes))))

    def annotate(self, entry, annotations):
        self.commit(entry.replaced_by(with_metadata(entry.obj, annotations=annotations)))

    def delete_ring(self):
        self.commit(delete_write(RINGS, self.ring))

    def join(self, *names, identity=None, **fields):
        for name in names:
            spec = MemberSpec(ring="web", identity=identity or name, **fields)
            self._create(MEMBERS, Member(metadata=ObjectMeta(name=name, namespace="ns"), spec=spec))

    def leave(self, name):
        self.commit(delete_write(MEMBERS, self.member(name)))

    def expire(self, name):
        self.etcd.delete(f"members/ns/{name}")
        self._sync_cache()

    def plan(self):
        return plan(self.view, self.now, self.as_of, lambda: next(self._uids), self.doubt_until)

    def step(self, seconds=0):
        """Let time pass, then plan and commit until the planner has nothing more to write."""
        self.now += seconds
        while ("ns", "web") in self.views.rings and (writes := self.plan().writes):
            assert len({write.key for write in writes}) == len(writes)
            assert all(self.commit(*writes)), "a plan from a fresh view was refused"

    def report_writes(self, name, *, ready=(), released=()):
        """`ready` and `released` hold the entries of slices, or Reports."""

        def named(items):
            return [
                item
                if isinstance(item, Report)
                else Report(slice=item.obj.metadata.name, epoch=item.obj.status.epoch)
                for item in items
            ]

        reference = MemberReference(name=name, uid=self.member(name).obj.metadata.uid)
        spec = HeartbeatSpec(member=reference, ready=named(ready), released=named(released))
        return handoff_reports.writes_for(spec, self.member(name), self.cache, self.as_of)

    def report(self, name, **reported):
        return self.commit(*self.report_writes(name, **reported))

    def load_report(self, name, costs, objects=None):
        """The load report that a member would send. `costs` and `objects` are by slice index."""
        slices = [
            SliceReport(
                slice=slice_name("web", index),
                epoch=status.epoch,
                cost=costs[index],
                objects=objects[index] if objects else 1,
            )
            for index, status in enumerate(self.statuses())
            if status.owner and status.owner.name == name
        ]
        return LoadReport(cost=sum(each.cost for each in slices), workers=1, slices=slices)

    def report_load(self, name, report):
        return self.commit(*self.status_writes(name, load=report))

    def report_health(self, name, **health):
        return self.commit(*self.status_writes(name, health=MemberHealth(**health)))

    def status_writes(self, name, replica=None, **reported):
        """The writes for a heartbeat's `load` and `health`. `replica` is another replica's MemberReports."""
        member = self.member(name)
        spec = HeartbeatSpec(member=MemberReference(name=name, uid=member.obj.metadata.uid), **reported)
        return (replica or self.reports).writes_for(spec, member, self.now, self.as_of)

    def advance_moves(self):
        """Let every live member send the next report of each move. Return whether any slice changed."""
        moved = False
        for vslice in list(self.view.moving.values()):
            status = vslice.obj.status
            if status.phase == "Warming" and self.view.live_member(status.target):
                moved |= any(self.report(status.target.name, ready=[vslice]))
            elif status.phase == "Draining" and self.view.live_member(status.owner):
                moved |= any(self.report(status.owner.name, released=[vslice]))
        return moved

    def settle(self):
        """Run until nothing moves, and return how many grants that took."""
        before = self.grants
        self.step()
        self.step(5)
        while ("ns", "web") in self.views.rings and self.advance_moves():
            self.step()
        return self.grants - before

    # A strategy's admission calls these two methods of a Store.

    async def get(self, kind, namespace, name):
        return self.cache[kind].get(namespace, name)

    async def grant(self, seconds):
        return EtcdLease(0, seconds)

    def _create(self, strategy, obj):
        self.commit(create_write(strategy, obj, next(self._uids), self))

    def _sync_cache(self):
        for record in self.etcd.after(self.cache.revision):
            old = self.cache[SLICES.stored].items.get(record.key)
            self.cache.apply([record], record.revision, self.now)
            new = self.cache[SLICES.stored].items.get(record.key)
            if old and new and new.obj.status.owner and new.obj.status.owner != old.obj.status.owner:
                assert new.obj.status.epoch > old.obj.status.epoch
                self.grants += 1


def balanced(*names, **spec):
    """A ring whose slices have settled on these members."""
    model = ModelRing(**spec)
    model.join(*names)
    model.settle()
    return model


def warming(**spec):
    """A ring in which a owns two slices and b is the target of one, and the index of that slice."""
    model = balanced("a", slices=2, **spec)
    model.join("b")
    model.step(1)
    (index,) = model.view.moving
    return model, index


def deferring(slices=4, **spec):
    """A ring in which a defers moves and owns every slice, and b is ready for its share of them."""
    model = ModelRing(slices=slices, **spec)
    model.join("a", defers_moves=True)
    model.settle()
    model.join("b", defers_moves=True)
    model.step(1)
    model.report("b", ready=list(model.view.moving.values()))
    return model


def load_ring(members=4, slices=64, **spec):
    """A settled ring that balances by load, with the members m0, m1 and so on."""
    return balanced(*(f"m{number}" for number in range(members)), slices=slices, balance_by="Load", **spec)


def run_with_load(model, costs, seconds, *, noise=0.0, objects=None, silent=()):
    """Run for that long with a load report from each member every 15 s, and return the number of moves."""
    before, rng = model.grants, random.Random(model.now)
    for _ in range(seconds // 15):
        model.step(15)
        measured = [cost * rng.uniform(1 - noise, 1 + noise) for cost in costs]
        for name in [member.obj.metadata.name for member in model.cache[MEMBERS.stored]]:
            if name not in silent:
                model.report_load(name, model.load_report(name, measured, objects))
        model.step()
        while model.advance_moves():
            model.step()
    return model.grants - before
