"""One ring on a model of etcd, with the production planner and members that do as they are told."""

import itertools
from collections import Counter
from datetime import UTC, datetime

from msgspec.structs import replace

from tests.support.model_etcd import ModelEtcd
from vnodeslice._api.kinds import (
    HeartbeatSpec,
    LoadReport,
    Member,
    MemberReference,
    MemberSpec,
    MemberStatus,
    Report,
    Ring,
    RingSpec,
    SliceReport,
    slice_name,
)
from vnodeslice._api.meta import ObjectMeta
from vnodeslice_server.balancer.heartbeat import handoff_reports
from vnodeslice_server.balancer.heartbeat.load_reports import LoadReports
from vnodeslice_server.balancer.plan import phases
from vnodeslice_server.balancer.plan.phases import AsOf
from vnodeslice_server.balancer.plan.planner import plan
from vnodeslice_server.balancer.plan.status import ring_status
from vnodeslice_server.balancer.plan.view import RingViews
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.registry.rings import RINGS
from vnodeslice_server.registry.slices import SLICES
from vnodeslice_server.registry.strategy import marked_deleted
from vnodeslice_server.storage.cache import WatchCache
from vnodeslice_server.storage.records import Write

LEASE = 10
STAMP = "2026-01-01T00:00:00Z"


class ModelRing:
    def __init__(self, **spec):
        self.etcd = ModelEtcd()
        self.cache = WatchCache([RINGS.stored, MEMBERS.stored, SLICES.stored])
        self.cache.reset([], [], 1, 0)
        self.views = RingViews(self.cache, lambda key: None)
        self.loads = LoadReports(self.cache)
        self.cache.observers += [self.views, self.loads]
        self.now = 1000.0
        self.grants = 0
        self.doubt_until = 0.0
        self._uids = (f"uid-{n}" for n in itertools.count())
        self.make_ring(**spec)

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
        return ring_status(self.view, self.ring.obj, self.plan().unbalanced_reason, STAMP)

    @property
    def reasons(self):
        return {condition.type: condition.reason for condition in self.status.conditions}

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
        """Whether each was accepted."""
        accepted = [self.etcd.commit(write) is not None for write in writes]
        self._follow()
        return accepted

    def make_ring(self, **spec):
        metadata = ObjectMeta(name="web", namespace="ns", uid=next(self._uids), generation=1)
        self.commit(Write("rings/ns/web", Ring(metadata=metadata, spec=RingSpec(**spec)), 0))

    def set_spec(self, entry, **changes):
        self.commit(entry.replaced_by(replace(entry.obj, spec=replace(entry.obj.spec, **changes))))

    def delete_ring(self):
        self.commit(self.ring.replaced_by(marked_deleted(RINGS, self.ring.obj, STAMP)))

    def join(self, *names, weight=100, identity=None):
        for name in names:
            member = Member(
                metadata=ObjectMeta(name=name, namespace="ns", uid=next(self._uids)),
                spec=MemberSpec(ring="web", identity=identity or name, weight=weight),
                status=MemberStatus(lease_duration_seconds=LEASE),
            )
            self.commit(Write(f"members/ns/{name}", member, 0))

    def leave(self, name):
        self.commit(phases.mark_leaving(self.member(name), self.as_of))

    def expire(self, name):
        self.etcd.delete(f"members/ns/{name}")
        self._follow()

    def plan(self):
        return plan(self.view, self.now, self.as_of, lambda: next(self._uids), self.doubt_until)

    def step(self, seconds=0):
        """Let time pass, then plan and commit until the planner has nothing more to write."""
        self.now += seconds
        while ("ns", "web") in self.views.rings and (writes := self.plan().writes):
            assert len({write.key for write in writes}) == len(writes)
            assert all(self.commit(*writes)), "a plan from a fresh view was refused"

    def report_writes(self, name, *, ready=(), released=()):
        """`ready` and `released` are slices' entries, or Reports."""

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
        """What a member would say of its slices. `costs` and `objects` are by index."""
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
        return self.commit(*self.loads.writes_for(report, self.member(name), self.now, self.as_of))

    def obey(self):
        """Every live member takes the next step of each move. Whether any had one to take."""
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
        while ("ns", "web") in self.views.rings and self.obey():
            self.step()
        return self.grants - before

    def _follow(self):
        for record in self.etcd.after(self.cache.revision):
            old = self.cache[SLICES.stored].items.get(record.key)
            self.cache.apply([record], record.revision, self.now)
            new = self.cache[SLICES.stored].items.get(record.key)
            if old and new and new.obj.status.owner and new.obj.status.owner != old.obj.status.owner:
                assert new.obj.status.epoch > old.obj.status.epoch
                self.grants += 1


def balanced(*names, **spec):
    world = ModelRing(**spec)
    world.join(*names)
    world.settle()
    return world
