"""One simulated run: a ring works under faults, the faults stop, and the checker examines the history."""

import itertools
from collections import Counter
from dataclasses import replace

import msgspec

from tests.simulation.control_plane import ControlPlane
from tests.simulation.objects import Objects
from tests.simulation.process import Process
from tests.simulation.related import QUERIES, RelatedObjects
from tests.simulation.simulator import Simulator
from vnodeslice._api.hashing import parse_bound
from vnodeslice._api.kinds import RingSpec
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.registry.slices import SLICES
from vnodeslice_tools import history
from vnodeslice_tools.history import Kind

_FAULT_SECONDS = 12
_LOAD_FAULT_SECONDS = 75  # This is long enough for several rounds of load reports.
_SEEDS_PER_LOAD_RING = 50
_SEEDS_PER_READING_RING = 7
_POISON_FAULT_SECONDS = 15  # With this much more, the other faults also meet trials.
_MAX_RECOVERY_SECONDS = 90
_MAX_CRASH_LOOP_SECONDS = 450  # This outlasts the first two delays of a slice that is held back.
_MAX_DEATHS = 10
_QUIET_SECONDS = 10
_STILL_RECOVERING = (Kind.UNOWNED, Kind.UNRECONCILED, Kind.CACHE_DIFFERS)


class Run:
    def __init__(self, seed):
        sim = self.sim = Simulator(seed)
        rng = sim.rng
        self.works, self.freezes, self.faults = [], [], Counter()
        self.deferred_closes = Counter()
        self.late_renewals = 0  # So many times, a heartbeat was answered only after work had had to stop.
        self.slice_watch_lags = [0, 0, 0.3, 1.5]
        self.poison, self.poisoned_at = None, []  # The key that ends whoever works on it, and when it did.
        self._poison_was_contained = True
        self.transitions, self.heartbeat_suspensions = set(), set()
        self.by_load = seed % _SEEDS_PER_LOAD_RING == _SEEDS_PER_LOAD_RING - 1
        self._scale = 2 if self.by_load else 1
        self.objects = Objects([f"ns/{seed}-{number}" for number in range(self._scale * rng.randint(2, 5))])
        self.filtering = seed % 5 == 4  # Members send a shardSelector, and the server applies it.
        self.released_server = seed % 9 == 8  # Members need a watch on their Member.
        self.plane = ControlPlane(sim)
        self.plane.service.per_request = sim.chance(0.5)
        self.processes = {}  # The keys are identities.
        self._numbers = itertools.count()
        self.injecting_faults = True
        # Each seed picks its own fault rates, so that every rare combination is common in some seeds.
        sim.loss, sim.delay = rng.choice([0, 0.02, 0.1]), rng.choice([0, 0.02, 0.1])
        sim.repeat = rng.choice([0, 0.1, 0.8])
        self.busy = sim.chance(0.7)
        self.work_seconds = rng.choice([0.3, 0.6, 1.5]) if self.busy else 0.3
        self.writing = rng.choice([0.2, 0.9])
        self.uncancellable = rng.choice([0, 0, 0.03])
        self.slow, self.deferring = rng.choice([0, 0, 0.1]), rng.choice([0, 0.5, 1, 1])
        self.watch_lag, self.read_lag = rng.choice([0, 0.3, 1]), rng.choice([0, 0, 0.7])
        self._fault_gap, self._weight_gap = rng.choice([2, 4, 8]), rng.choice([0.5, 1, 2, 30])
        if self.by_load:  # With the usual fault rate, few members would live long enough to send a report.
            self._fault_gap, self._weight_gap = 4 * self._fault_gap, 4 * self._weight_gap
        self._enabled_faults = rng.sample(FAULTS, rng.randint(1, 6))
        self.related = None
        if seed % _SEEDS_PER_READING_RING == 0:
            self.related, self.related_lag = RelatedObjects(self), rng.choice([0, 0.7])
            self._enabled_faults += rng.sample(RELATED_FAULTS, rng.randint(1, 2))
            self.busy, self.writing = False, 0.1  # A key that runs anyway would hide a lost change.
        self.create_ring()
        self.plane.replicas[0].start_planning()
        for identity in "abc"[: rng.randint(2, 3)]:
            sim.after(sim.between(0, 1), self._start, identity)
        sim.after(0.5, self._inject_fault)
        sim.after(0.5, self._change_object)
        sim.after(1, self._change_weight)

    def verdict(self):
        sim, fault_seconds = self.sim, _LOAD_FAULT_SECONDS if self.by_load else _FAULT_SECONDS
        sim.run_until(fault_seconds)
        if self.poison and sim.chance(0.5):
            sim.run_until(fault_seconds + _POISON_FAULT_SECONDS)
        self.injecting_faults = self.busy = False
        sim.loss = sim.delay = sim.repeat = self.writing = self.uncancellable = self.slow = self.read_lag = 0
        self.plane.replicas[0].start_planning()
        if self.poison in self.objects.present:
            self._check_poison_is_contained()
        self.poison = None
        lifts, began = sim.chance(0.9), sim.now
        sim.run_until(began + 1)
        while True:
            if lifts:
                self.plane.retry_slices()
            sim.run_until(sim.now + 1)
            settled = self._settled()
            if self._looks_settled(settled) and not (verdict := self._check(settled)).of(*_STILL_RECOVERING):
                return verdict
            waits = not lifts and self.plane.changes["Suspected"]
            if sim.now >= began + (_MAX_CRASH_LOOP_SECONDS if waits else _MAX_RECOVERY_SECONDS):
                return self._check(settled)

    @property
    def problems(self):
        """The broken promises that a history of work does not show."""
        broken = {
            "balancing closed a busy slice": self.deferred_closes["busy"],
            "balancing evicted a member": self.plane.changes["evicted for balance"],
            "a poison key cost more than its slice": not self._poison_was_contained,
        }
        return [problem for problem, happened in broken.items() if happened]

    def _check_poison_is_contained(self):
        """After a few more deaths, the processes must stay alive and serve the keys of all other slices."""
        sim, began, deaths = self.sim, self.sim.now, len(self.poisoned_at)
        while sim.now < began + _MAX_CRASH_LOOP_SECONDS and len(self.poisoned_at) <= deaths + _MAX_DEATHS:
            sim.run_until(sim.now + 1)
            if sim.now >= max([began, *self.poisoned_at]) + _QUIET_SECONDS:
                settled = self._settled(without_slice_of=self.poison)
                if self._looks_settled(settled) and not self._check(settled).of(*_STILL_RECOVERING):
                    return
        self._poison_was_contained = False

    def record(self, work):
        self.works.append(work)
        return len(self.works) - 1

    def update_work(self, index, **changes):
        self.works[index] = replace(self.works[index], **changes)

    def ended(self, process):
        """Restart a process that has ended, as its Deployment would."""
        self.sim.after(self.sim.between(0, 2), self._start, process.identity)

    def _start(self, identity):
        self.processes[identity] = Process(self, f"{identity}{next(self._numbers)}", identity)

    def create_ring(self):
        if self.plane.ring:
            self.sim.after(0.3, self.create_ring)
            return
        rng = self.sim.rng
        self.plane.create_ring(
            RingSpec(
                slices=self._scale * rng.randint(1, 4),
                balance_by="Load" if self.by_load else "Count",
                lease_duration_seconds=2,
                warm_timeout_seconds=rng.choice([1, 4]),
                drain_timeout_seconds=rng.choice([1, 3]),
                balance_timeout_seconds=rng.choice([1, 2, 600]),
                settle_seconds=rng.choice([0, 0, 1]),
            )
        )

    def _change_object(self):
        """Users change, delete and recreate the objects."""
        if self.injecting_faults:
            key = self.sim.rng.choice([*self.objects.points])
            self.objects.change(key, delete=key in self.objects.present and self.sim.chance(0.3))
            self.sim.after(self.sim.between(0, 1.5), self._change_object)

    def _change_weight(self):
        """An operator keeps changing weights, so that faults meet slices in every phase."""
        if self.injecting_faults:
            rng = self.sim.rng
            if members := list(self.plane.latest[MEMBERS.stored]):
                member = rng.choice(members)
                weight = rng.choice(
                    [weight for weight in (1, 100, 10_000) if weight != member.obj.spec.weight]
                )
                spec = msgspec.structs.replace(member.obj.spec, weight=weight)
                self.plane.commit(member.replaced_by(msgspec.structs.replace(member.obj, spec=spec)))
            self.sim.after(self.sim.between(0, self._weight_gap), self._change_weight)

    def _inject_fault(self):
        if self.injecting_faults:
            sim, fault = self.sim, self.sim.rng.choice(self._enabled_faults)
            if running := [process for process in self.processes.values() if process.alive]:
                self.faults[fault.__name__] += 1
                fault(self, sim.rng.choice(running), sim.now + sim.between(0.2, 5))
            sim.after(sim.between(0, self._fault_gap), self._inject_fault)

    def _settled(self, without_slice_of=None):
        """An owner counts only if its gate would let the key through."""
        running = {p.machine.slices.uid: p for p in self.processes.values() if p.alive}
        owners, left_out = {}, set()
        for vslice in self.plane.latest[SLICES.stored]:
            spec, owner = vslice.obj.spec, vslice.obj.status.owner
            start, end = parse_bound(spec.start), parse_bound(spec.end)
            inside = {key: point for key, point in self.objects.points.items() if start <= point < end}
            if without_slice_of in inside:
                left_out = set(inside)
            elif owner and (process := running.get(owner.uid)):
                for key, point in inside.items():
                    if key in self.objects.present and not process.gate.refusal(point, process.now):
                        owners[key] = process.name

        def versions(objects):
            return {each.key: each.version for each in objects.values() if each.key not in left_out}

        return history.Settled(
            versions(self.objects.present),
            owners,
            {p.name: versions(p.store.cache.entries) for p in running.values()},
            {query: self.related.answer(query) for query in QUERIES} if self.related else {},
        )

    def _looks_settled(self, settled):
        """This is a cheap test, so that the checker usually runs only once."""
        cached = sum(map(len, settled.caches.values()))
        idle = not any(process.alive and process.gate.working for process in self.processes.values())
        return idle and len(settled.owners) == len(settled.versions) == cached

    def _check(self, settled):
        return history.check(self.works, freezes=self.freezes, settled=settled)


def crash(run, process, until):
    process.end()


def terminate(run, process, until):
    process.loop(process.leave)


def delete_member(run, process, until):
    run.plane.delete_member(process.machine.member.name)


def freeze(run, process, until):
    process.frozen_until = max(process.frozen_until, until)
    run.freezes.append(history.Freeze(process.name, run.sim.now, until))


def block_loop(run, process, until):
    process.blocked_until = max(process.blocked_until, until)


def cut_off(run, process, until):
    process.cut_until = max(process.cut_until, until)
    stall_slice_watch(run, process, until)
    stall_object_watch(run, process, until)
    stall_related_watch(run, process, until)


def api_outage(run, process, until):
    run.plane.down_until = max(run.plane.down_until, until)
    for other in run.processes.values():
        cut_off(run, other, until)


def stall_slice_watch(run, process, until):
    if process.slice_stream:
        process.slice_stream.stalled_until = until + 2


def refuse_slice_watch(run, process, until):
    """Sometimes this lasts long enough for the member to give up its lease."""
    process.loop(process.refuse_slice_watch, until + run.sim.rng.choice([0, 0, 15]))


def stall_object_watch(run, process, until):
    if process.object_stream:
        process.object_stream.stalled_until = until


def replay_slice_watch(run, process, until):
    """The watch replays an old event, and then stalls for a while."""
    if (stream := process.slice_stream) and stream.position:
        stream.replay(max(0, stream.position - run.sim.rng.randint(1, 6)), until)


def expire_object_watch(run, process, until):
    process.loop(run.sim.rng.choice([process.store.gap, process.store.watch_expired]))


def stall_related_watch(run, process, until):
    if process.reads and process.reads.stream:
        process.reads.stream.stalled_until = until


def expire_related_watch(run, process, until):
    """The watch falls silent, and cannot be resumed afterwards."""
    stall_related_watch(run, process, until + 1)
    run.sim.at(until, process.loop, process.reads.watch.watch_expired)


def stall_replica(run, process, until):
    run.sim.rng.choice(run.plane.replicas).etcd_watch.stalled_until = until


def change_planners(run, process, until):
    """Afterwards one of the replicas is planning, or both are."""
    first, second = run.sim.rng.sample(run.plane.replicas, 2)
    first.start_planning()
    (second.start_planning if run.sim.chance(0.7) else second.stop_planning)()


def freeze_etcd_leader(run, process, until):
    run.plane.depose_leader(until)


def lose_node(run, process, until):
    """A member is lost together with a replica, which stays an endpoint, and perhaps with etcd's leader."""
    rng = run.sim.rng
    process.end()
    replica, election_timeout = rng.choice(run.plane.replicas), rng.choice([0, 0.25])
    run.plane.lose_node(replica, until + 2, election_timeout=election_timeout, planner_lease=0.8)


def recreate_ring(run, process, until):
    if (ring := run.plane.ring) and not ring.obj.metadata.deletion_timestamp:
        run.plane.delete_ring()
        run.create_ring()


def poison(run, process, until):
    """One key ends whoever works on it, even after the other faults have stopped."""
    if run.poison is None:
        run.poison = run.sim.rng.choice([*run.objects.points])
        run.objects.change(run.poison)
    elif run.sim.chance(0.1):
        run.plane.retry_slices()


RELATED_FAULTS = [stall_related_watch, expire_related_watch]
FAULTS = [
    crash,
    terminate,
    delete_member,
    freeze,
    block_loop,
    cut_off,
    api_outage,
    stall_slice_watch,
    refuse_slice_watch,
    stall_object_watch,
    replay_slice_watch,
    expire_object_watch,
    stall_replica,
    change_planners,
    freeze_etcd_leader,
    lose_node,
    recreate_ring,
    poison,
]
