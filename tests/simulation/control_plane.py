"""A simulated etcd with leases, and server replicas that run the server's own heartbeat and planner steps.

Each replica has a cache that lags behind etcd. Unlike in production, several may be planning at once.
"""

import itertools
import math
from collections import Counter
from functools import partial

from tests.simulation.service import Service
from tests.simulation.simulator import Stream
from tests.support.model_etcd import ModelEtcd
from tests.support.model_registry import CALLER, STAMP, create_write, delete_write
from vnodeslice._api.kinds import RETRY_ANNOTATION, Heartbeat, Member, Ring, VirtualNodeSlice
from vnodeslice._api.meta import ObjectMeta
from vnodeslice._kube.errors import ApiError
from vnodeslice_server.balancer.actions import ApplyReports, CommitWrites, ReadMember, RenewLease, SyncCache
from vnodeslice_server.balancer.heartbeat.departures import Departures
from vnodeslice_server.balancer.heartbeat.member_reports import MemberReports
from vnodeslice_server.balancer.heartbeat.steps import heartbeat_steps
from vnodeslice_server.balancer.plan.phases import AsOf
from vnodeslice_server.balancer.plan.ring_views import RingViews
from vnodeslice_server.balancer.plan.round import plan_round
from vnodeslice_server.machinery.errors import StatusError
from vnodeslice_server.machinery.selectors import FieldTerm
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.registry.rings import RINGS
from vnodeslice_server.registry.slices import SLICES
from vnodeslice_server.storage.cache import WatchCache
from vnodeslice_server.storage.entries import Selection
from vnodeslice_server.storage.errors import Unavailable
from vnodeslice_server.storage.raft_terms import RaftTermTracker
from vnodeslice_server.storage.records import EtcdLease, with_metadata
from vnodeslice_server.storage.watchers import Watcher

_ETCD_MEMBERS = (1, 2, 3)
_CREATE_ATTEMPTS = 8
_COMMIT_TIMEOUT_SECONDS = 0.3
"""This is short, so that writes often commit after their sender has given up on them."""
_SYNC_TIMEOUT_SECONDS = 3.0
_FAILED = object()


class _SharedCache(WatchCache):
    """Decodes each revision once for all replicas. Otherwise decoding is most of a simulation's cost."""

    def __init__(self, decoded):
        super().__init__([RINGS.stored, MEMBERS.stored, SLICES.stored])
        self._decoded = decoded
        self.reset([], [], 1, 0)

    def decode(self, record):
        if record.revision not in self._decoded:
            self._decoded[record.revision] = super().decode(record)
        return self._decoded[record.revision]


class ControlPlane:
    def __init__(self, sim):
        self.sim = sim
        self.down_until = 0.0
        """Until this time members cannot reach the API, while their leases keep running out."""
        self.uids = (f"uid-{number}" for number in itertools.count())
        self.model = ModelEtcd()
        self.decoded = {}
        self.writes_planned_by_load = 0
        self.changes = Counter()
        """How often moves were called off, slices entered each state of a crash loop, and so on."""
        self._had_to_release = set()  # The uids of the members that have had a drain that was not deferrable.
        self.latest = _SharedCache(self.decoded)
        """This cache never lags, so it shows what a consistent read would."""
        self._leases = {}  # For each lease id, its duration and when it was last renewed.
        self.expiry_delay = 0.9
        self.term = 1
        self.frozen_leaders = 0
        self.renews_from = 0.0
        """Until this time, renewals wait for etcd to elect a leader."""
        self.replicas = [Replica(self), Replica(self)]
        self.service = Service(sim, self.replicas)

    @property
    def ring(self):
        return self.latest[RINGS.stored].get("ns", "web")

    def member(self, name):
        return self.latest[MEMBERS.stored].get("ns", name)

    def commit(self, write):
        old = self.latest[SLICES.stored].items.get(write.key)
        if revision := self.model.commit(write):
            self._count_change(old and old.obj, write.value)
            self._changed()
        return revision

    def create_ring(self, spec):
        ring = Ring(metadata=ObjectMeta(name="web", namespace="ns"), spec=spec)
        self.commit(create_write(RINGS, ring, next(self.uids), self))

    def delete_ring(self):
        self.commit(delete_write(RINGS, self.ring))

    def delete_member(self, name):
        if (member := self.member(name)) and not member.obj.metadata.deletion_timestamp:
            self.commit(delete_write(MEMBERS, member))

    def retry_slices(self):
        """Annotate every slice that has a crash loop record, as an operator would."""
        for vslice in list(self.latest[SLICES.stored]):
            if vslice.obj.status.crash_loop and not vslice.obj.metadata.annotations:
                self.commit(
                    vslice.replaced_by(with_metadata(vslice.obj, annotations={RETRY_ANNOTATION: "now"}))
                )

    def register(self, name, spec, answer):
        """Create a Member, and answer with it. A request that is refused gets no answer."""
        member = Member(metadata=ObjectMeta(name=name, namespace="ns"), spec=spec)
        self._admit(member, next(self.uids), answer, _CREATE_ATTEMPTS)

    def renew(self, lease):
        """Return the lease's duration, or 0 if it has ended."""
        if lease not in self._leases:
            return 0
        self._leases[lease][1] = self.sim.now
        return self._leases[lease][0]

    def depose_leader(self, until):
        """Freeze etcd's leader until that time. When it wakes, it revokes some of the leases that it knew."""
        self.term += 1
        self.frozen_leaders += 1
        self.sim.at(until, self._resume_leader, list(self._leases))

    def lose_node(self, replica, until, *, election_timeout, planner_lease):
        """Silence a replica until that time and, if there is an `election_timeout`, etcd's leader too."""
        sim, leases_from = self.sim, self.sim.now
        replica.lost_until = replica.etcd_watch.stalled_until = max(replica.lost_until, until)
        if election_timeout:
            self.depose_leader(until)
            # Each of the two survivors stands for election after one to two timeouts.
            elected_at = sim.now + election_timeout * min(sim.between(1, 2), sim.between(1, 2))
            self.renews_from = elected_at + election_timeout * sim.between(0, 0.4)
            leases_from = elected_at + election_timeout  # A new leader extends every lease by this much.
            for lease in self._leases.values():
                lease[1] = leases_from
        if replica.planning:
            replica.stop_planning()
            other = next(each for each in self.replicas if each is not replica)
            sim.at(leases_from + planner_lease, other.start_planning)

    def watch(self, name):
        """Return a growing list of the events of a member's slices and Member, and a list of callbacks."""
        events, listeners = [], []
        for strategy, field in ((SLICES, "member"), (MEMBERS, "metadata.name")):
            collection = self.latest[strategy.stored]
            watcher = Watcher(Selection(strategy.stored, "ns", None, (FieldTerm(field, name, False),)), 0)
            events += [("ADDED", entry.obj) for entry in collection if watcher.selection.matches(entry.obj)]

            def on_event(watcher=watcher, events=events):
                ((change, event),) = watcher.take_all()
                events.append((change, event.shown(change).obj))
                for listener in listeners:
                    listener()

            watcher.on_event = on_event
            collection.watchers.add(watcher)
        return events, listeners

    # A strategy's admission calls these two methods of a Store.

    async def get(self, kind, namespace, name):
        return self.latest[kind].get(namespace, name)

    async def grant(self, seconds):
        lease = EtcdLease(next(self.uids), seconds)
        self._leases[lease.id] = [seconds, self.sim.now]
        self.sim.after(seconds, self._expire, lease.id)
        return lease

    def _count_change(self, old, new):
        if isinstance(new, Member) and new.status.phase == "Evicted":
            self.changes["evicted for balance"] += new.metadata.uid not in self._had_to_release
        elif old and isinstance(new, VirtualNodeSlice):
            before, after = old.status, new.status
            if after.phase == "Draining" and not after.deferrable:
                self._had_to_release.add(after.owner.uid)
            if before.deferrable and after.phase == "Active" and after.epoch == before.epoch:
                self.changes["called off"] += 1
            if after.crash_loop != before.crash_loop:
                self.changes[after.crash_loop.state if after.crash_loop else "cleared"] += 1

    def _admit(self, member, uid, answer, attempts):
        """The commit comes later than the admission, so that the Ring can change in between."""
        try:
            write = create_write(MEMBERS, member, uid, self)
        except StatusError:
            return

        def insert():
            if write.lease in self._leases and self.commit(write):
                self.sim.send(answer, write.value)
            elif attempts > 1 and not self.member(member.metadata.name):
                self._admit(member, uid, answer, attempts - 1)

        self.sim.after(self.sim.latency(), insert)

    def _resume_leader(self, known):
        self.frozen_leaders -= 1
        for lease in known:
            if self.sim.chance(0.5):
                self.sim.send(self._revoke, lease)

    def _expire(self, lease):
        if lease not in self._leases:
            return
        seconds, renewed_at = self._leases[lease]
        if self.sim.now < renewed_at + seconds:
            late = self.sim.between(0, self.expiry_delay) if self.sim.chance(0.3) else 0
            self.sim.at(renewed_at + seconds + late, self._expire, lease)
        else:
            self._revoke(lease)

    def _revoke(self, lease):
        self._leases.pop(lease, None)
        for record in [record for record in self.model.keys.values() if record.lease == lease]:
            self.model.delete(record.key)
            self._changed()

    def _changed(self):
        self.latest.apply(self.model.log[-1:], self.model.revision, self.sim.now)
        for replica in self.replicas:
            replica.etcd_watch.notify()


class Replica:
    def __init__(self, plane):
        self._plane, self._sim = plane, plane.sim
        self.cache = _SharedCache(plane.decoded)
        self.etcd_watch = Stream(self._sim, plane.model.log, self._apply)
        self.views = RingViews(self.cache, lambda key: self._plan_soon(0.02))
        self.reports, self.departures = MemberReports(self.cache), Departures()
        self.cache.observers += [self.reports, self.departures]
        self.lost_until = 0.0
        self._plan_at, self._in_round = math.inf, False
        self._syncs = []  # For each SyncCache in progress, the revision that it waits for and its callback.
        self._raft_terms, self._polling = RaftTermTracker(), False
        self._raft_terms.record_poll(_ETCD_MEMBERS, dict.fromkeys(_ETCD_MEMBERS, plane.term), -100)

    @property
    def lost(self):
        return self._sim.now < self.lost_until

    @property
    def planning(self):
        return self.views in self.cache.observers

    def start_planning(self):
        self.cache.observers[:] = [self.reports, self.departures, self.views]
        self.views.restart(self._sim.now)
        self._plan_soon(0)

    def stop_planning(self):
        self.cache.observers[:] = [self.reports, self.departures]

    def heartbeat(self, spec, answer):
        """Answer with a HeartbeatStatus, with the ApiError of a 410, or with None on failure."""

        def respond(outcome):
            if isinstance(outcome, Heartbeat):
                self._sim.send(answer, outcome.status)
            else:
                self._sim.send(answer, None if outcome is _FAILED else outcome)

        heartbeat = Heartbeat(metadata=ObjectMeta(namespace="ns"), spec=spec)
        self._drive(
            heartbeat_steps(heartbeat, CALLER, self.cache, self.reports, self.departures, self._sim.now),
            respond,
        )

    def _drive(self, steps, finish, sent=None):
        """Run `steps` on simulated time, and call `finish` with their result, an ApiError or _FAILED."""

        def resume(result=None):
            if result is _FAILED:
                finish(_FAILED)
            else:
                self._drive(steps, finish, (result, self._sim.now))

        try:
            action = steps.send(sent)
        except StopIteration as finished:
            finish(finished.value)
        except Unavailable:
            finish(_FAILED)
        except StatusError as error:
            assert error.code == 410, error
            finish(ApiError(error.code, error.reason, details=error.details))
        else:
            self._perform(action, _once(resume))

    def _perform(self, action, resume):
        plane, sim = self._plane, self._sim
        match action:
            case RenewLease() if sim.now < plane.renews_from:
                sim.at(plane.renews_from, self._perform, action, resume)
            case RenewLease(lease):
                resume(plane.renew(lease))
            case ReadMember(name=name):
                sim.after(sim.latency(), resume, plane.member(name))
            case SyncCache():
                self._syncs.append((plane.latest.revision, resume))
                sim.after(_SYNC_TIMEOUT_SECONDS, resume, _FAILED)
                self._finish_syncs()
            case CommitWrites(writes):
                outstanding = {write.key for write in writes}
                for write in writes:
                    sim.send(self._commit, write, outstanding, resume, repeatable=True)
                sim.after(_COMMIT_TIMEOUT_SECONDS, resume, _FAILED)
            case ApplyReports(steps=steps, timeout_seconds=seconds):
                sim.after(seconds, resume)
                self._drive(steps, lambda outcome: resume())

    def _commit(self, write, outstanding, resume):
        self._plane.commit(write)
        outstanding.discard(write.key)
        if not outstanding:
            resume()

    def _finish_syncs(self):
        syncs, self._syncs = self._syncs, []
        for revision, resume in syncs:
            if revision <= self.cache.revision:
                resume(AsOf(self.cache.revision, STAMP))
            else:
                self._syncs.append((revision, resume))

    def _poll(self):
        answering = _ETCD_MEMBERS[:-1] if self._plane.frozen_leaders else _ETCD_MEMBERS
        self._sim.after(self._sim.latency(), self._polled, dict.fromkeys(answering, self._plane.term))

    def _polled(self, terms):
        self._raft_terms.record_poll(_ETCD_MEMBERS, terms, self._sim.now)
        self._polling = not self._raft_terms.agreed
        if self._polling:
            self._sim.after(0.5, self._poll)

    def _apply(self, records):
        self._raft_terms.observe(self._plane.term)
        if not self._raft_terms.agreed and not self._polling:
            self._polling = True
            self._poll()
        self.cache.apply(records, records[-1].revision, self._sim.now)
        self._finish_syncs()

    def _plan_soon(self, seconds):
        if self.planning and (time := self._sim.now + seconds) < self._plan_at:
            self._plan_at = time
            self._sim.at(time, self._plan, time)

    def _plan(self, due):
        if due != self._plan_at:
            return
        self._plan_at = math.inf
        if self._in_round:
            self._plan_soon(0.05)
        elif self.planning and (view := self.views.rings.get(("ns", "web"))):
            as_of, new_uid = AsOf(self.cache.revision, STAMP), partial(next, self._plane.uids)
            steps = plan_round(view, self._sim.now, as_of, new_uid, self._raft_terms.doubt_until)
            self._in_round = True
            self._drive(self._counted(steps) if view.costs.by_index else steps, self._finish_round)

    def _counted(self, steps):
        """Pass the steps through, and count their writes to slices and members as planned by load."""
        sent = None
        while True:
            try:
                action = steps.send(sent)
            except StopIteration as finished:
                return finished.value
            if isinstance(action, CommitWrites):
                self._plane.writes_planned_by_load += sum(
                    not isinstance(write.value, Ring) for write in action.writes
                )
            sent = yield action

    def _finish_round(self, replan_at):
        self._in_round = False
        self._plan_soon(0.1 if replan_at is _FAILED else max(0.01, replan_at - self._sim.now + 1e-6))


def _once(callback):
    """An action may both complete and time out, and only the first of these counts."""
    pending = [callback]
    return lambda *args: pending and pending.pop()(*args)
