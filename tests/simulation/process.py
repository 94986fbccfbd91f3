"""One controller process: the client's cores, under a shell that does what the asyncio one does."""

import math
from collections import deque

from tests.simulation.control_plane import GONE
from tests.simulation.kernel import Stream
from vnodeslice._api.kinds import HeartbeatSpec, Member, MemberReference
from vnodeslice._core.gate import NotOwned
from vnodeslice._core.lease import Lease, Pacer, Reports
from vnodeslice._core.membership import Membership
from vnodeslice._core.queue import WorkQueue
from vnodeslice._core.ranges import EVERYTHING
from vnodeslice._core.store import Store
from vnodeslice_tools import history

_MAX_DRIFT = 0.04
_SHUTDOWN_SECONDS = 6


class Process:
    """`loop` and `thread` schedule on its event loop and its heartbeat thread, which a fault can hold up."""

    def __init__(self, run, name, identity):
        self.run, self.kernel, self.plane, self.objects = run, run.kernel, run.plane, run.objects
        self.name, self.identity = name, identity
        self.alive = True
        self.frozen_until = self.blocked_until = self.cut_until = 0.0
        self._rate = 1 + self.kernel.between(-_MAX_DRIFT, _MAX_DRIFT)
        self._epoch = self.kernel.between(100, 10_000)
        self.membership = Membership(shutdown_timeout=_SHUTDOWN_SECONDS)
        self.gate = self.membership.gate
        self.store = Store(selective=run.filtering)
        self.queue = WorkQueue(self.gate, self.kernel.rng)
        self.membership.listeners.append(self.queue)
        self.membership.add_store(self.store, self.now)
        self.store.cache.subscribe(self._object_changed)
        self.registration = self.slice_stream = self.object_stream = None
        self._pacer = self._beat = self._asking = self._watch_id = None
        self._reports = Reports()
        self._running = {}  # by hold: the index of its work in the history
        self._attempts = 0
        self._advanced_at = self.now
        self._alarms, self._backlogs, self._thaws = {}, {}, {}
        self._tick()

    @property
    def now(self):
        return self._epoch + self.kernel.now * self._rate

    @property
    def connected(self):
        return self.kernel.now >= max(self.cut_until, self.plane.down_until)

    def loop(self, call, *args):
        self._run_lane(self.loop, max(self.frozen_until, self.blocked_until), call, args, self._tick)

    def thread(self, call, *args):
        self._run_lane(self.thread, self.frozen_until, call, args, self._pace)

    def end(self):
        self.alive = False
        for index in self._running.values():
            self.run.amend(index, end=self.kernel.now)
        for stream in filter(None, (self.slice_stream, self.object_stream)):
            stream.open = False
        self.run.ended(self)

    def leave(self):
        self.membership.leave(self.now)

    def _run_lane(self, lane, held_until, call, args, then):
        """What arrives while a lane is held up waits in order, as it would in a socket."""
        if not self.alive:
            return
        backlog = self._backlogs.setdefault(lane, deque())
        backlog.append((call, args))
        if self.kernel.now < held_until:
            if self._thaws.get(lane) != held_until:
                self._thaws[lane] = held_until
                self.kernel.at(held_until, lane, _nothing)
            return
        while backlog and self.alive:
            call, args = backlog.popleft()
            call(*args)
            if self.alive:
                then()

    def _alarm(self, lane, at):
        """Run the lane at that time on this process's clock, unless it is to run sooner."""
        time = (at - self._epoch) / self._rate + 1e-6
        if at < math.inf and not self.kernel.now < self._alarms.get(lane, 0) <= time:
            self._alarms[lane] = time
            self.kernel.at(time, lane, _nothing)

    def _request(self, call, *args, **options):
        if self.connected:
            self.kernel.send(call, *args, **options)

    def _answer(self, lane, call, *args):
        """What a server calls with its answer."""
        return lambda *answer: self.connected and lane(call, *args, *answer)

    # The event loop.

    def _tick(self):
        membership, now = self.membership, self.now
        self._advanced_at = now
        membership.advance(now)
        if not membership.uid and not membership.tenures and membership.leaving:
            self.end()
            return
        self._tend_registration(now)
        self._read(now)
        if (reports := membership.reports()) != self._reports and self._pacer:
            self._reports = reports
            self.kernel.after(0, self.thread, self._pacer.set_reports, reports)
        while taken := self.queue.take(now):
            self._begin(*taken)
        timer = self.queue.wake_at() if self.gate.admits(now) else math.inf
        self._alarm(self.loop, min(membership.wake_at(now), self.store.wake_at(), timer, now + 0.5))

    def _tend_registration(self, now):
        membership = self.membership
        if membership.uid and membership.leaving:
            if now >= membership.give_up_at or (membership.stopped and now >= self.gate.lease.deadline):
                self._gone(membership.uid)
            elif self._asking is None or now >= self._asking + 0.5:
                self._asking = now
                self._request(self.plane.delete_member, self.registration.name)
        elif (
            not membership.uid
            and not membership.tenures
            and (self._asking is None or now >= self._asking + 1)
        ):
            ring = self.plane.ring
            if ring and self.connected:
                self._asking, self._attempts = now, self._attempts + 1
                membership.set_ring(ring.obj)
                answer = self._answer(self.loop, self._registered, self._attempts, now)
                name = f"{self.name}-{self._attempts}"
                self._request(self.plane.register, name, self.identity, ring.obj.metadata.uid, answer)

    def _registered(self, attempt, sent_at, member):
        if attempt != self._attempts or self.membership.leaving:
            return
        lease = Lease(member.status.lease_duration_seconds)
        lease.renewed(sent_at, lease.duration)
        self.membership.register(member.metadata.uid, lease, self.now)
        self.registration = MemberReference(name=member.metadata.name, uid=member.metadata.uid)
        self._pacer, self._beat, self._asking, self._reports = (
            Pacer(lease, self.kernel.rng),
            None,
            None,
            Reports(),
        )
        events, listeners = self.plane.watch(member.metadata.name)
        stream = Stream(
            self.kernel,
            events,
            lambda batch: self.loop(self._watched, stream, batch),
            self.kernel.rng.choice([0, 0, 0.3, 1.5]),
        )
        self.slice_stream, stream.position = stream, 0
        listeners.append(stream.poke)
        stream.poke()
        self.kernel.after(0, self.thread, _nothing)

    def _watched(self, stream, events):
        if self.kernel.chance(self.kernel.delay):  # a relist shows only how things ended
            events = list({(obj.kind, obj.metadata.name): (change, obj) for change, obj in events}.values())
        for change, obj in events:
            if not stream.open:
                return
            if not isinstance(obj, Member):
                (self.membership.forget if change == "DELETED" else self.membership.observe)(obj, self.now)
                continue
            if obj.metadata.deletion_timestamp:
                self.leave()
            if change == "DELETED" or obj.status.phase == "Evicted":
                self._gone(obj.metadata.uid)

    def _gone(self, uid):
        if uid == self.membership.uid:
            self.membership.lose(self.now)
            self._pacer = self._asking = None
            self.slice_stream.open = False

    # The informer.

    def _read(self, now):
        store = self.store
        if listing := store.begin_list(now):
            self._consistent_read(self._listed, store.abandon_list, listing)
        if probe := store.begin_probe():
            self._consistent_read(
                lambda probe, version, _: store.finish_probe(probe, version, self.now),
                store.abandon_probe,
                probe,
            )
        wanted = store.watch_id if store.position is not None else None
        if wanted != self._watch_id:
            self._watch_id = wanted
            if self.object_stream:
                self.object_stream.open = False
            if wanted is not None:
                ranges = store.coverage.ranges if store.coverage else [EVERYTHING]
                stream = Stream(
                    self.kernel,
                    self.objects.log,
                    lambda batch: self.loop(self._applied, stream, batch, ranges),
                    self.run.watch_lag,
                )
                self.object_stream, stream.position = stream, store.position
                self.objects.streams.append(stream)
                stream.poke()

    def _consistent_read(self, finish, abandon, read):
        def serve():
            snapshot = self.objects.version, [*self.objects.present.values()]
            answer = self._answer(self.loop, finish, read)
            self.kernel.after(self.kernel.between(0, self.run.read_lag), self.kernel.send, answer, *snapshot)

        self._request(serve)
        self.kernel.after(2, self.loop, abandon, read)

    def _listed(self, listing, version, items):
        for item in items:
            self.store.listed(listing, item.entry())
        self.store.finish_list(listing, version)

    def _applied(self, stream, changes, ranges):
        for change in changes if stream.open else ():
            if any(start <= change.point < end for start, end in ranges):
                self.store.apply(change.entry(), deleted=change.deleted)

    def _object_changed(self, change):
        entry = change.new or change.old
        self.queue.add(entry.key, entry.point, routine=change.routine, deleted=change.new is None)

    # The handler: it reads, may write, and takes a while. Some ignore their cancellation.

    def _begin(self, work, hold):
        kernel, entry = self.kernel, self.store.cache.entries.get(work.key)
        record = history.Work(
            work.key, self.name, hold.tenure.epoch, kernel.now, math.inf, entry and entry.version, (), False
        )
        index = self._running[hold] = self.run.record(record)
        seconds = kernel.between(0.01, self.run.work_seconds)
        if kernel.chance(self.run.stubborn):
            seconds = kernel.between(1, 10)
        else:
            hold.on_revoke = lambda: kernel.after(
                kernel.between(0, 0.05), self.loop, self._finish, work, hold
            )
        if entry and kernel.chance(self.run.writing):
            kernel.after(seconds * kernel.rng.random(), self.loop, self._write, hold, index, entry)
        kernel.after(seconds, self.loop, self._finish, work, hold)

    def _finish(self, work, hold):
        if (index := self._running.pop(hold, None)) is None:
            return
        self.run.amend(index, end=self.kernel.now, finished=not hold.why_over)
        if hold.why_over:
            self.queue.interrupted(work, self.now)
        else:
            again = self.kernel.between(0, 0.3) if self.run.busy else None
            self.queue.done(work, self.now, exists=work.key in self.store.cache.entries, after=again)

    def _write(self, hold, index, entry):
        """It arrives within one timeout or never, and commits within another. It has no precondition."""
        kernel, began = self.kernel, self.kernel.now
        try:
            ticket = self.gate.begin_write(hold, self.now)
        except NotOwned:
            return
        slow = kernel.chance(5 * kernel.delay)
        takes = kernel.between(0, 1.8 * ticket.timeout) if slow else kernel.between(0.001, 0.02)

        def commit():
            if (stored := self.objects.present.get(entry.key)) and stored.uid == entry.uid:
                write = history.AckedWrite(self.objects.change(entry.key), began, kernel.now)
                self.run.amend(index, writes=(write,))

        def settle(known):
            self.gate.end_write(ticket, self.now, outcome_known=known)

        if self.connected:
            kernel.after(takes, commit)
        known = self.connected and takes < ticket.timeout and not kernel.chance(kernel.loss)
        kernel.after(takes if known else ticket.timeout / self._rate, self.loop, settle, known)

    # The heartbeat thread.

    def _pace(self):
        membership, pacer, now = self.membership, self._pacer, self.now
        if membership.must_exit(now):
            self.end()
            return
        due = math.inf
        if pacer and self._beat is None:
            if now < pacer.due_at():
                due = pacer.due_at()
            elif membership.may_heartbeat(self._advanced_at, now):
                self._send(pacer, pacer.begin(now))
            else:
                due = now + 0.1
        elif pacer:
            due = self._beat.sent_at + self._beat.timeout
            if now >= due:
                self._beaten(pacer, self._beat, None)
                due = pacer.due_at()
        guarded = [at for at in (self.gate.lease.deadline, membership.give_up_at) if at > now]
        self._alarm(self.thread, min(due, *guarded, now + 0.5))

    def _send(self, pacer, beat):
        self._beat = beat
        ready, released, stopped = beat.reports.ready, beat.reports.released, beat.reports.stopped
        spec = HeartbeatSpec(
            member=self.registration,
            ready=[*ready],
            released=[*released],
            load=beat.reports.load,
            stopped=stopped,
        )
        replica = self.kernel.rng.choice(self.plane.replicas)
        self._request(
            replica.heartbeat, spec, self._answer(self.thread, self._beaten, pacer, beat), repeatable=True
        )

    def _beaten(self, pacer, beat, status):
        if pacer is not self._pacer or beat is not self._beat:
            return
        self._beat = None
        if status is None:
            pacer.failed(beat, self.now)
        elif status is GONE:
            self._pacer = None
            self.kernel.after(0, self.loop, self._gone, self.registration.uid)
        else:
            in_time = self.gate.in_time(self.now)
            pacer.succeeded(beat, status.lease_duration_seconds)
            if status.load_after_seconds is not None:
                self.kernel.after(
                    0, self.loop, lambda: self.gate.meter.ask(status.load_after_seconds, self.now)
                )
            if status.phase == "Leaving" or not in_time:
                self.kernel.after(0, self.loop, self.leave if status.phase == "Leaving" else _nothing)


def _nothing():
    pass
