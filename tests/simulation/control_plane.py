"""etcd with its leases, and server replicas that each have a lagging cache and may all be planning."""

import itertools
import math

from tests.simulation.kernel import Stream
from tests.support.model_etcd import ModelEtcd
from vnodeslice._api.kinds import HeartbeatStatus, Member, MemberSpec, Ring
from vnodeslice._api.meta import ObjectMeta
from vnodeslice_server.balancer.heartbeat import handoff_reports
from vnodeslice_server.balancer.heartbeat.load_reports import LoadReports
from vnodeslice_server.balancer.plan import phases
from vnodeslice_server.balancer.plan.phases import AsOf
from vnodeslice_server.balancer.plan.planner import plan
from vnodeslice_server.balancer.plan.view import RingViews
from vnodeslice_server.machinery.errors import StatusError
from vnodeslice_server.machinery.selectors import FieldTerm
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.registry.rings import RINGS
from vnodeslice_server.registry.slices import SLICES
from vnodeslice_server.registry.strategy import Caller, marked_deleted
from vnodeslice_server.storage.cache import WatchCache
from vnodeslice_server.storage.entries import Selection
from vnodeslice_server.storage.raft_terms import RaftTermTracker
from vnodeslice_server.storage.records import EtcdLease, Write
from vnodeslice_server.storage.watchers import Watcher

STAMP = "2026-01-01T00:00:00Z"
GONE = "gone"
_ETCDS = (1, 2, 3)


class _SharedCache(WatchCache):
    """Decodes each revision once for all replicas, which is most of what a simulation would cost."""

    def __init__(self, decoded):
        super().__init__([RINGS.stored, MEMBERS.stored, SLICES.stored])
        self._decoded = decoded
        self.reset([], [], 1, 0)

    def decode(self, record):
        if record.revision not in self._decoded:
            self._decoded[record.revision] = super().decode(record)
        return self._decoded[record.revision]


class ControlPlane:
    def __init__(self, kernel):
        self.kernel = kernel
        self.down_until = 0.0
        """Until then members reach nothing, while leases go on running out."""
        self.uids = (f"uid-{number}" for number in itertools.count())
        self.model = ModelEtcd()
        self.decoded = {}
        self.writes_planned_by_load = 0
        self.truth = _SharedCache(self.decoded)
        """What a consistent read shows."""
        self._leases = {}  # by id: seconds, and when it was last renewed
        self.term = 1
        self.frozen_leaders = 0
        self.replicas = [Replica(self), Replica(self)]

    @property
    def ring(self):
        return self.truth[RINGS.stored].get("ns", "web")

    def member(self, name):
        return self.truth[MEMBERS.stored].get("ns", name)

    def commit(self, write):
        if revision := self.model.commit(write):
            self._changed()
        return revision

    def make_ring(self, spec):
        metadata = ObjectMeta(name="web", namespace="ns", uid=next(self.uids))
        self.commit(Write("rings/ns/web", Ring(metadata=metadata, spec=spec), 0))

    def delete_ring(self):
        self.commit(self.ring.replaced_by(marked_deleted(RINGS, self.ring.obj, STAMP)))

    def delete_member(self, name):
        if (member := self.member(name)) and member.obj.status.phase == "Active":
            self.commit(phases.mark_leaving(member, AsOf(self.truth.revision, STAMP)))

    def register(self, name, identity, ring_uid, answer):
        """The Member strategy's own admission, with time for the Ring to change before the commit."""
        metadata = ObjectMeta(name=name, namespace="ns", uid=next(self.uids))
        wanted = Member(metadata=metadata, spec=MemberSpec(ring="web", identity=identity, ring_uid=ring_uid))
        try:
            MEMBERS.admit(wanted, Caller("user"), self).send(None)
        except StopIteration as admitted:
            self.kernel.after(self.kernel.latency(), self._insert, admitted.value, answer)
        except StatusError:
            pass

    def renew(self, lease):
        if lease in self._leases:
            self._leases[lease][1] = self.kernel.now
        return lease in self._leases

    def depose_leader(self, until):
        """It is frozen until then, and on waking revokes some of the leases that it knew."""
        self.term += 1
        self.frozen_leaders += 1
        self.kernel.at(until, self._thaw_leader, list(self._leases))

    def watch(self, name):
        """A list that grows by each event of a member's slices and registration, and a way to be told."""
        events, listeners = [], []
        for strategy, field in ((SLICES, "member"), (MEMBERS, "metadata.name")):
            collection = self.truth[strategy.stored]
            watcher = Watcher(Selection(strategy.stored, "ns", None, (FieldTerm(field, name, False),)), 0)
            events += [("ADDED", entry.obj) for entry in collection if watcher.selection.matches(entry.obj)]

            def told(watcher=watcher, events=events):
                ((change, event),) = watcher.take_all()
                events.append((change, event.shown(change).obj))
                for listener in listeners:
                    listener()

            watcher.on_event = told
            collection.watchers.add(watcher)
        return events, listeners

    # What `admit` needs of a Store.

    @property
    def etcd(self):
        return self

    async def get(self, kind, namespace, name):
        return self.truth[kind].get(namespace, name)

    async def grant(self, seconds):
        lease = EtcdLease(next(self.uids), seconds)
        self._leases[lease.id] = [seconds, self.kernel.now]
        self.kernel.after(seconds, self._expire, lease.id)
        return lease

    def _insert(self, admitted, answer):
        obj, guards, lease = admitted
        if lease in self._leases and self.commit(Write(MEMBERS.stored.key_of(obj), obj, 0, guards, lease)):
            self.kernel.send(answer, obj)

    def _thaw_leader(self, known):
        self.frozen_leaders -= 1
        for lease in known:
            if self.kernel.chance(0.5):
                self.kernel.send(self._revoke, lease)

    def _expire(self, lease):
        if lease not in self._leases:
            return
        seconds, renewed_at = self._leases[lease]
        if self.kernel.now < renewed_at + seconds:
            late = self.kernel.between(0, 0.9) if self.kernel.chance(0.3) else 0
            self.kernel.at(renewed_at + seconds + late, self._expire, lease)
        else:
            self._revoke(lease)

    def _revoke(self, lease):
        self._leases.pop(lease, None)
        for record in [record for record in self.model.keys.values() if record.lease == lease]:
            self.model.delete(record.key)
            self._changed()

    def _changed(self):
        self.truth.apply(self.model.log[-1:], self.model.revision, self.kernel.now)
        for replica in self.replicas:
            replica.feed.poke()


class Replica:
    def __init__(self, plane):
        self._plane, self._kernel = plane, plane.kernel
        self.cache = _SharedCache(plane.decoded)
        self.feed = Stream(self._kernel, plane.model.log, self._apply)
        self.views = RingViews(self.cache, lambda key: None)
        self.loads = LoadReports(self.cache)
        self.cache.observers.append(self.loads)
        self._plan_at = math.inf
        self._leadership, self._surveying = RaftTermTracker(), False
        self._leadership.record_poll(_ETCDS, dict.fromkeys(_ETCDS, plane.term), -100)

    @property
    def planning(self):
        return self.views in self.cache.observers

    def take_office(self):
        self.cache.observers[:] = [self.loads, self.views]
        self.views.restart(self._kernel.now)
        self._plan_soon(0)

    def resign(self):
        self.cache.observers[:] = [self.loads]

    def heartbeat(self, spec, answer):
        """It acts on its cache as it is, however stale; only a 410 takes a consistent read."""
        plane, kernel, name = self._plane, self._kernel, spec.member.name
        cache = self.cache if self.cache[MEMBERS.stored].get("ns", name) else plane.truth
        member, at = cache[MEMBERS.stored].get("ns", name), AsOf(cache.revision, STAMP)
        if member is None or (member.obj.status.phase == "Evicted" and not spec.stopped):
            kernel.send(answer, GONE)
        elif spec.stopped:
            self._commit_later(handoff_reports.writes_to_stop(member, cache, at))
            kernel.send(answer, None if plane.member(name) else GONE)
        elif plane.renew(member.lease):
            self._commit_later(handoff_reports.writes_for(spec, member, cache, at))
            wanted = self.loads.wanted_after(member, kernel.now)
            if cache is self.cache:
                self._commit_later(self.loads.writes_for(spec.load, member, kernel.now, at))
            status = member.obj.status
            seconds = status.lease_duration_seconds
            kernel.send(
                answer,
                HeartbeatStatus(
                    phase=status.phase, lease_duration_seconds=seconds, load_after_seconds=wanted
                ),
            )
        else:
            kernel.send(answer, None if plane.member(name) else GONE)

    def _survey(self):
        answering = _ETCDS[:-1] if self._plane.frozen_leaders else _ETCDS
        self._kernel.after(self._kernel.latency(), self._surveyed, dict.fromkeys(answering, self._plane.term))

    def _surveyed(self, terms):
        self._leadership.record_poll(_ETCDS, terms, self._kernel.now)
        self._surveying = not self._leadership.agreed
        if self._surveying:
            self._kernel.after(0.5, self._survey)

    def _apply(self, records):
        self._leadership.observe(self._plane.term)
        if not self._leadership.agreed and not self._surveying:
            self._surveying = True
            self._survey()
        self.cache.apply(records, records[-1].revision, self._kernel.now)
        self._plan_soon(0.02)

    def _plan_soon(self, seconds):
        if self.planning and (time := self._kernel.now + seconds) < self._plan_at:
            self._plan_at = time
            self._kernel.at(time, self._plan, time)

    def _plan(self, due):
        if due != self._plan_at:
            return
        self._plan_at = math.inf
        if self.planning and (view := self.views.rings.get(("ns", "web"))):
            now = self._kernel.now
            at = AsOf(self.cache.revision, STAMP)
            planned = plan(view, now, at, lambda: next(self._plane.uids), self._leadership.doubt_until)
            self._plane.writes_planned_by_load += len(planned.writes) if view.costs.by_index else 0
            self._commit_later(planned.writes)
            self._plan_soon(0.3 if planned.writes else planned.replan_at - now + 1e-6)

    def _commit_later(self, writes):
        for write in writes:
            self._kernel.send(self._plane.commit, write, repeatable=True)
