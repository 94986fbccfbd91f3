"""A simulated process's watch on its slices. The stream also has the changes of its Member.

With a watch on the Member, those stand for its events, and otherwise for the bookmarks that announce them.
"""

from tests.simulation.simulator import Stream
from vnodeslice._api.kinds import Member
from vnodeslice._informer.watch_timing import RECONNECT_POLL_SECONDS

_BOOKMARK = "BOOKMARK"


class SliceWatch:
    """A stall or a replay outlasts a new connection, but the silence of a lost replica does not."""

    def __init__(self, process, action):
        self._process, self._sim, self._machine = process, process.sim, process.machine
        self._monitor, self._watches_member = process.machine.slice_watch, bool(action.member_timing)
        self._bookmark_seconds = self._monitor.opening()
        self._timing, self._waiting = action.slice_timing, False
        self._replica = self._opening = None
        self._version = 0
        events, listeners = process.plane.watch(action.name)
        lag = self._sim.rng.choice(process.run.slice_watch_lags)
        self.stream = Stream(self._sim, events, lambda batch: process.loop(self._watched, batch), lag)
        self.stream.position = 0
        self.stream.is_blocked = lambda: self._replica is None or self._replica.lost
        listeners.append(self.stream.notify)
        self.reconnect()
        self._send_bookmark()

    def resume(self):
        if self._waiting:
            self.reconnect()

    def _close(self, *, waiting):
        self._opening, self._replica, self._waiting = object(), None, waiting
        self._monitor.closed()
        return self._opening

    def _reconnect_when_allowed(self):
        if self._timing.may_reconnect(self._process.now):
            self.reconnect()
            return
        opening = self._close(waiting=True)

        def poll():
            if opening is self._opening and self.stream.open:
                self._reconnect_when_allowed()

        self._sim.after(RECONNECT_POLL_SECONDS, self._process.loop, poll)

    def reconnect(self):
        opening = self._close(waiting=False)

        def opened(replica):
            if opening is not self._opening or not self.stream.open:
                return
            if isinstance(replica, Exception):
                self._reconnect_when_allowed()
                return
            self._replica = replica
            self._monitor.progressed(self._version, self._process.now)
            self.stream.notify()
            seconds = self._timing.timeout_seconds * self._sim.between(0.7, 1.3)
            self._sim.after(seconds, self._process.loop, timed_out)

        def timed_out():
            if opening is self._opening and self.stream.open and not self._replica.lost:
                self._reconnect_when_allowed()

        self._process.hedged(
            lambda replica, answer: self._sim.send(answer, replica), opened, keeps_connection=True
        )

    def check_refusal(self):
        if self.stream.open:
            process = self._process
            healthy = self._sim.now >= (until := process.slice_watch_refused_until)
            self._machine.slice_watch_changed(process.now, healthy=healthy)
            if not healthy:
                self._monitor.closed()
                self.stream.stalled_until = max(self.stream.stalled_until, until)
                self._sim.at(until, process.loop, self.check_refusal)

    def _send_bookmark(self):
        if self.stream.open:
            self.stream.items.append((_BOOKMARK, self._process.plane.latest.revision))
            self.stream.notify()
            self._sim.after(self._bookmark_seconds, self._send_bookmark)

    def _watched(self, batch):
        events = [(change, obj) for change, obj in batch if change != _BOOKMARK]
        versions = [
            obj if change == _BOOKMARK else int(obj.metadata.resource_version) for change, obj in batch
        ]
        if self._sim.chance(self._sim.delay):  # After a relist, only each object's last state is seen.
            events = list({(obj.kind, obj.metadata.name): (change, obj) for change, obj in events}.values())
        machine, process = self._machine, self._process
        for change, obj in events:
            if not self.stream.open:
                break
            if not isinstance(obj, Member):
                machine.slice_changed(obj, process.now, deleted=change == "DELETED")
            elif self._watches_member:
                machine.member_changed(obj, process.now, deleted=change == "DELETED")
            elif change == "DELETED" or obj.status.phase != "Active":
                self._monitor.want_heartbeat(process.now)
            process.perform_actions()
        self._version = max(self._version, *versions)
        if self._replica is not None:
            self._monitor.progressed(self._version, process.now)
