"""A simulated controller process, which drives the client's state machine, store and work queue."""

import math
from collections import deque
from functools import partial

from msgspec.structs import replace

from tests.simulation.related import QUERIES, RelatedReads
from tests.simulation.simulator import Stream
from tests.simulation.slice_watch import SliceWatch
from vnodeslice._api.kinds import HeartbeatStatus, MemberSpec
from vnodeslice._api.ranges import EVERYTHING
from vnodeslice._informer.store import InformerStore
from vnodeslice._kube.errors import ApiError, Unreachable
from vnodeslice._membership import actions
from vnodeslice._membership.actions import ApiRequest, State
from vnodeslice._membership.gate import NotOwned
from vnodeslice._membership.health import HealthMonitor
from vnodeslice._membership.heartbeats import Attempt
from vnodeslice._membership.join_retry import NotYet
from vnodeslice._membership.state_machine import MemberConfig, MemberStateMachine
from vnodeslice._membership.work_queue import WorkQueue
from vnodeslice_tools import history

_MAX_DRIFT = 0.04
_SHUTDOWN_SECONDS = 6
_REQUEST_TIMEOUT_FRACTION = 0.5
"""This is short, so that requests often take effect after the member has given up on them."""
_TIMED_OUT = Unreachable("no answer")


class Process:
    """`loop` and `thread` run a call on the event loop or on the heartbeat thread. Faults can block each."""

    def __init__(self, run, name, identity):
        self.run, self.sim, self.plane, self.objects = run, run.sim, run.plane, run.objects
        self.name, self.identity = name, identity
        self.alive = True
        self.frozen_until = self.blocked_until = self.cut_until = self.slice_watch_refused_until = 0.0
        self._rate = 1 + self.sim.between(-_MAX_DRIFT, _MAX_DRIFT)
        self._clock_offset = self.sim.between(100, 10_000)
        # A member that does not defer moves stands for one of version 0.1.0.
        spec = MemberSpec(ring="web", identity=identity, defers_moves=self.sim.chance(run.deferring))
        config = MemberConfig(spec, _SHUTDOWN_SECONDS)
        self.machine = MemberStateMachine(config, self.sim.rng)
        self.gate = self.machine.gate
        self.store = InformerStore(server_filters=run.filtering)
        self.queue = WorkQueue(self.gate, self.sim.rng)
        self.machine.slices.add_store(self.store, self.now)
        self.machine.slices.deletion_checks.append(self.queue.has_deletions)
        self.monitor = HealthMonitor(self.machine)
        self.monitor.queues["objects"] = self.queue
        self.store.cache.subscribe(self._object_changed)
        self.reads = RelatedReads(self) if run.related else None
        self.slice_stream = self.object_stream = None
        self._heartbeats = self._slice_watch = self._watch_id = None
        self._attempts = []  # These heartbeats are in flight.
        self._running = {}  # For each hold, the index of its work in the history.
        self._wake_times, self._backlogs, self._unblock_at = {}, {}, {}
        self.loop(self.machine.start, "ns", self.now)

    @property
    def now(self):
        return self._clock_offset + self.sim.now * self._rate

    @property
    def connected(self):
        return self.sim.now >= max(self.cut_until, self.plane.down_until)

    def loop(self, call, *args):
        self._run_on(self.loop, max(self.frozen_until, self.blocked_until), call, args, self._tick)

    def thread(self, call, *args):
        self._run_on(self.thread, self.frozen_until, call, args, self._heartbeat_tick)

    def end(self):
        self.alive = False
        for index in self._running.values():
            self.run.update_work(index, end=self.sim.now)
        for stream in filter(None, (self.slice_stream, self.object_stream, self.reads and self.reads.stream)):
            stream.open = False
        self.run.ended(self)

    def leave(self):
        self.machine.leave(self.now)

    def refuse_slice_watch(self, until):
        """Until then, the member knows that its watch is failing. A stalled watch only looks quiet."""
        if self.slice_stream:
            self.slice_watch_refused_until = max(self.slice_watch_refused_until, until)
            self._slice_watch.check_refusal()

    def _run_on(self, runner, blocked_until, call, args, then):
        """Calls that arrive while a thread is blocked wait in order, as they would in a socket."""
        if not self.alive:
            return
        backlog = self._backlogs.setdefault(runner, deque())
        backlog.append((call, args))
        if self.sim.now < blocked_until:
            if self._unblock_at.get(runner) != blocked_until:
                self._unblock_at[runner] = blocked_until
                self.sim.at(blocked_until, runner, _nothing)
            return
        while backlog and self.alive:
            call, args = backlog.popleft()
            call(*args)
            if self.alive:
                then()

    def _sim_time(self, at):
        return max(self.sim.now, (at - self._clock_offset) / self._rate) + 1e-6

    def _wake_at(self, runner, at):
        """Wake the loop or the thread at that time on this process's clock, unless it wakes sooner."""
        time = self._sim_time(at)
        if at < math.inf and not self.sim.now < self._wake_times.get(runner, 0) <= time:
            self._wake_times[runner] = time
            self.sim.at(time, runner, _nothing)

    def request(self, call, *args, **options):
        if self.connected:
            self.sim.send(call, *args, **options)

    def answer(self, runner, call, *args):
        """Return the function that a server calls with its answer."""
        return lambda *answer: self.connected and runner(call, *args, *answer)

    # The event loop drives the state machine.

    def _tick(self):
        now = self.now
        self.perform_actions()
        self.machine.advance(now)
        self.perform_actions()
        if self.machine.state is State.LEFT:
            assert self.machine.failure is None
            self.end()
            return
        self._sync_informer(now)
        if self.reads:
            self.reads.sync(now)
        self.monitor.assess(now)
        while taken := self.queue.take(now):
            self._begin(*taken)
        timer = self.queue.wake_at() if self.gate.in_time(now) else math.inf
        self._wake_at(self.loop, min(self.machine.wake_at(now), self.store.wake_at(), timer, now + 0.5))

    def perform_actions(self):
        while taken := self.machine.take_actions():
            for action in taken:
                self._perform(action)

    def _perform(self, action):
        match action:
            case actions.OpenStore(store, span):
                store.open(span)
            case actions.CancelWork(hold):
                if hold.cancel:
                    hold.cancel()
            case actions.StartHeartbeats() | actions.SetReports() | actions.StopHeartbeats():
                self.sim.after(0, self.thread, self._perform_on_thread, action)
            case actions.StartWatches():
                self._start_slice_watch(action)
            case actions.StopWatches():
                if self.slice_stream:
                    self.slice_stream.open = False
            case actions.ReconnectWatches():
                self._watch_id = None
                self._slice_watch.reconnect()
            case actions.ReconnectSliceWatch():
                self._slice_watch.reconnect()
            case actions.ResumeSliceWatch():
                self._slice_watch.resume()
            case actions.ResumeMemberWatch():
                pass  # A simulated watch on the Member has no reconnect delay.
            case _ if isinstance(action, ApiRequest):
                self._send(action)
            case _:
                if isinstance(action, actions.StateChanged):
                    self.run.transitions.add((action.old, action.new))
                if isinstance(action, actions.SliceClosed):
                    self._check_close(action.ownership)
                self.queue.observe(action)
                if self.reads:
                    self.reads.dependencies.observe(action)

    def _check_close(self, ownership):
        """Work in a closed slice has a deadline, so a move for balance must close it only when it is idle."""
        seen = self.machine.slices.observed.get(ownership.slice)
        if seen and seen.deferrable and seen.epoch == ownership.epoch and not self.machine.leaving:
            self.run.deferred_closes["busy" if ownership.holds else "idle"] += 1

    def hedged(self, serve, finish, **options):
        """Send a request to a replica, and hedge it. `finish` gets the first answer, or a timeout."""
        call, pending = self.machine.new_call(self.now), [finish]

        def answered(sent_at, outcome):
            if pending:
                if not isinstance(outcome, Exception):
                    call.answered(self.now - sent_at)
                pending.pop()(outcome)

        def send(*, hedge):
            if pending and (not hedge or call.hedge_at() < math.inf):
                call.sent(self.now, hedge=hedge)
                answer = self.answer(self.loop, answered, self.now)
                self.request(partial(self.plane.service.call, serve, answer, **options))
                time = self._sim_time(call.hedge_at())
                self.sim.at(time, lambda: pending and self.loop(partial(send, hedge=True)))

        send(hedge=False)
        seconds = self.machine.slices.spec.lease_duration_seconds * _REQUEST_TIMEOUT_FRACTION
        self.sim.after(min(seconds, 5), lambda: pending and self.loop(answered, 0, _TIMED_OUT))

    def _send(self, request):
        def finish(outcome):
            failed = isinstance(outcome, Exception)
            (self.machine.request_failed if failed else self.machine.request_succeeded)(
                request, outcome, self.now
            )

        self.hedged(lambda replica, answer: self._serve(request, answer), finish)

    def _serve(self, request, answer):
        """Answer one request as kube-apiserver and the registry would."""
        plane, outcome = self.plane, None
        match request:
            case actions.ReadRing() | actions.RefreshRing():
                outcome = plane.ring.obj if plane.ring else NotYet("the Ring")
            case actions.CreateMember(member) if plane.member(member.metadata.name):
                outcome = ApiError(409, "AlreadyExists")
            case actions.CreateMember(member):
                plane.register(member.metadata.name, member.spec, answer)
                return
            case actions.GetMember(name):
                outcome = stored.obj if (stored := plane.member(name)) else ApiError(404, "NotFound")
            case actions.DeleteMember(member):
                if (stored := plane.member(member.name)) and stored.obj.metadata.uid == member.uid:
                    plane.delete_member(member.name)
        self.sim.send(answer, outcome)

    def _start_slice_watch(self, action):
        self._slice_watch = SliceWatch(self, action)
        self.slice_stream = self._slice_watch.stream
        if self.sim.now < self.slice_watch_refused_until:
            self._slice_watch.check_refusal()

    # The informer makes the reads that its store asks for.

    def _sync_informer(self, now):
        store = self.store
        if listing := store.begin_list(now):
            self._consistent_read(self._listed, store.abandon_list, listing)
        if probe := store.begin_probe():
            self._consistent_read(
                lambda probe, version, _: store.finish_probe(probe, version, self.now),
                store.abandon_probe,
                probe,
            )
        wanted = store.watch_id if store.position is not None else -1
        if wanted != self._watch_id:
            self._watch_id = wanted
            if self.object_stream:
                self.object_stream.open = False
            if store.position is not None:
                ranges = store.watched_ranges.ranges if store.watched_ranges else [EVERYTHING]
                stream = Stream(
                    self.sim,
                    self.objects.log,
                    lambda batch: self.loop(self._applied, stream, batch, ranges),
                    self.run.watch_lag,
                )
                self.object_stream, stream.position = stream, store.position
                self.objects.streams.append(stream)
                stream.notify()

    def _consistent_read(self, finish, abandon, read):
        def serve():
            snapshot = self.objects.version, [*self.objects.present.values()]
            answer = self.answer(self.loop, finish, read)
            self.sim.after(self.sim.between(0, self.run.read_lag), self.sim.send, answer, *snapshot)

        self.request(serve)
        self.sim.after(2, self.loop, abandon, read)

    def _listed(self, listing, version, items):
        for item in items:
            self.store.listed(listing, item.entry())
        self.store.finish_list(listing, version)

    def _applied(self, stream, changes, ranges):
        for change in changes if stream.open else ():
            if any(start <= change.point < end for start, end in ranges):
                self.store.apply(change.entry(), deleted=change.deleted)

    def _object_changed(self, change):
        entry = change.entry
        self.queue.add(entry.key, entry.point, low_priority=change.low_priority, deleted=change.new is None)

    # A handler reads its object, may write it, and takes a while. Some handlers ignore their cancellation.

    def _begin(self, item, hold):
        sim, entry = self.sim, self.store.cache.entries.get(item.key)
        record = history.Work(
            item.key,
            self.name,
            hold.ownership.epoch,
            sim.now,
            math.inf,
            entry and entry.version,
            (),
            False,
        )
        index = self._running[hold] = self.run.record(record)
        if entry and item.key == self.run.poison:
            sim.after(0.005, self._crash)
        seconds = sim.between(0.01, self.run.work_seconds)
        if sim.chance(self.run.uncancellable):
            seconds = sim.between(1, 10)
        else:
            seconds += sim.between(1, 5) if sim.chance(self.run.slow) else 0
            hold.cancel = lambda: sim.after(sim.between(0, 0.05), self.loop, self._finish, item, hold)
        if entry and sim.chance(self.run.writing):
            sim.after(seconds * sim.rng.random(), self.loop, self._write, hold, index, entry)
        if self.reads:
            self.reads.dependencies.forget(item)
        if self.reads and entry:
            self._read_related(item, hold, list(QUERIES)[entry.point % len(QUERIES)], sim.now + seconds)
        else:
            sim.after(seconds, self.loop, self._finish, item, hold)

    def _read_related(self, item, hold, query, until):
        def answered(read):
            if hold in self._running:
                self.run.update_work(self._running[hold], watched=(read,) if read else ())
                self.sim.at(until, self.loop, self._finish, item, hold, read is None)

        if hold in self._running and self.reads.watch.position is None:
            self.sim.after(0.1, self.loop, self._read_related, item, hold, query, until)
        elif hold in self._running:
            self.reads.read(item, query, answered)

    def _crash(self):
        if self.alive:
            self.run.poisoned_at.append(self.sim.now)
            self.end()

    def _finish(self, item, hold, failed=False):
        if (index := self._running.pop(hold, None)) is None:
            return
        self.run.update_work(index, end=self.sim.now, finished=not (hold.revoked_because or failed))
        if hold.revoked_because:
            self.queue.interrupted(item, self.now)
        elif failed:
            self.queue.failed(item, self.now, "no answer")
        elif hold.draining and self.sim.chance(0.2):
            self.run.update_work(index, finished=False)
            self.queue.stopped_early(item, self.now)
        else:
            again = self.sim.between(0, 0.3) if self.run.busy else None
            self.queue.done(item, self.now, exists=item.key in self.store.cache.entries, after=again)

    def _write(self, hold, index, entry):
        """A write has no precondition. It arrives within one timeout or never, and commits within another."""
        sim, began = self.sim, self.sim.now
        try:
            pending = self.gate.begin_write(hold, self.now)
        except NotOwned:
            return
        slow = sim.chance(5 * sim.delay)
        takes = sim.between(0, 1.8 * pending.timeout) if slow else sim.between(0.001, 0.02)

        def commit():
            if (stored := self.objects.present.get(entry.key)) and stored.uid == entry.uid:
                write = history.AckedWrite(self.objects.change(entry.key), began, sim.now)
                self.run.update_work(index, writes=(write,))

        def settle(known):
            self.gate.end_write(pending, self.now, outcome_known=known)

        if self.connected:
            sim.after(takes, commit)
        known = self.connected and takes < pending.timeout and not sim.chance(sim.loss)
        sim.after(takes if known else pending.timeout / self._rate, self.loop, settle, known)

    # The heartbeat thread drives the heartbeat scheduler, and guards the deadline.

    def _perform_on_thread(self, action):
        if not isinstance(action, actions.SetReports):
            self._heartbeats, self._attempts = getattr(action, "scheduler", None), []
        elif self._heartbeats:
            self._heartbeats.set_reports(action.reports)

    def _heartbeat_tick(self):
        now, due = self.now, math.inf
        if self.gate.working and now >= self.gate.exit_at:
            self.end()
            return
        for attempt in [each for each in self._attempts if now >= each.sent_at + each.timeout]:
            self._heartbeat_answered(attempt, None)
        if self._heartbeats:
            why = self.machine.why_suspend_heartbeats(now)
            self.run.heartbeat_suspensions.add(why.partition(" has ")[0])
            while isinstance(due := self._heartbeats.poll(now, suspended=bool(why)), Attempt):
                self._send_heartbeat(due)
        timeouts = [each.sent_at + each.timeout for each in self._attempts]
        guarded = [at for at in (self.gate.lease.deadline, self.gate.give_up_at) if at > now]
        self._wake_at(self.thread, min(due, *timeouts, *guarded, now + 0.5))

    def _send_heartbeat(self, attempt):
        def serve(replica, answer):
            replica.heartbeat(attempt.spec, answer)

        self._attempts.append(attempt)
        answer = self.answer(self.thread, self._heartbeat_answered, attempt)
        self.request(self.plane.service.call, serve, answer, repeatable=True)

    def _heartbeat_answered(self, attempt, status):
        if attempt not in self._attempts:
            return
        self._attempts.remove(attempt)
        outcome = status or _TIMED_OUT
        if self.run.released_server:
            outcome = _as_released(outcome)
        late = self.now >= self._heartbeats.lease.stop_at > -math.inf
        if answer := self._heartbeats.finish(attempt, outcome, self.now):
            self.run.late_renewals += late
            needless = self._heartbeats.take_needless()
            self._attempts = [each for each in self._attempts if each not in needless]
            self.sim.after(0, self.loop, lambda: self.machine.heartbeat_answered(answer, self.now))


def _as_released(answer):
    """Leave out what a server of version 0.1.0 does not say."""
    if isinstance(answer, HeartbeatStatus):
        return replace(answer, slices_resource_version="", warm_timeout_seconds=0, drain_timeout_seconds=0)
    return ApiError(answer.code, answer.reason) if isinstance(answer, ApiError) else answer


def _nothing():
    pass
