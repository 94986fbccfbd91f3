"""A second resource, which the handlers of some runs read with `watch=True` instead of caching it."""

import msgspec

from tests.simulation.objects import Objects
from tests.simulation.simulator import Stream
from vnodeslice._api.labels import LabelSelector
from vnodeslice._informer.cache import Entry
from vnodeslice._informer.dependency_watch import DependencyWatch, Query
from vnodeslice._membership.dependencies import Dependencies
from vnodeslice_tools import history

_READ_TIMEOUT_SECONDS = 1.5
_KEYS = ("ns/one", "ns/two", "other/one")
QUERIES = {
    "get": Query("ns", "one"),
    "list of red": Query("ns", selector=LabelSelector.parse("colour=red")),
    "list of all but red": Query("", selector=LabelSelector.parse("colour!=red")),
}


class RelatedObjects(Objects):
    def __init__(self, run):
        self._run, self._sim = run, run.sim
        self.colours = {}  # The keys are versions.
        super().__init__(_KEYS)
        self._sim.after(0.5, self._change_some)

    def change(self, key, *, delete=False):
        kept = self.colours[self.present[key].version] if delete else None
        self.colours[self.version + 1] = kept or self._sim.rng.choice(["red", "blue"])
        return super().change(key, delete=delete)

    def entry(self, stored):
        json = msgspec.json.encode({"metadata": {"labels": {"colour": self.colours[stored.version]}}})
        return Entry(stored.key, stored.uid, stored.version, 0, "", json)

    def answer(self, query):
        """This is the server's side, so it does not use the client's matching."""
        matches = {
            "get": lambda key, colour: key == "ns/one",
            "list of red": lambda key, colour: key.startswith("ns/") and colour == "red",
            "list of all but red": lambda key, colour: colour != "red",
        }[query]
        return {key: s.version for key, s in self.present.items() if matches(key, self.colours[s.version])}

    def _change_some(self):
        """Changes come in pairs, so that the second often meets the read that the first has caused."""
        if self._run.injecting_faults:
            for delay in (0, self._sim.between(0, 0.6)):
                self._sim.after(delay, self._change_one)
            self._sim.after(self._sim.between(0, 4), self._change_some)

    def _change_one(self):
        key = self._sim.rng.choice(_KEYS)
        self.change(key, delete=key in self.present and self._sim.chance(0.3))


class RelatedReads:
    """One process's watch on the related objects, and its handlers' reads of them."""

    def __init__(self, process):
        self._process, self._sim, self._related = process, process.sim, process.run.related
        self.watch = DependencyWatch("related")
        self.dependencies = Dependencies(process.queue)
        self.stream = self._watch_id = None

    def sync(self, now):
        watch, process = self.watch, self._process
        if listing := watch.begin_list(now):
            process.request(lambda: self._reply(watch.finish_list, listing, self._related.version))
            self._sim.after(2, process.loop, watch.abandon_list, listing)
        if (wanted := watch.watch_id if watch.position is not None else None) != self._watch_id:
            self._watch_id = wanted
            if self.stream:
                self.stream.open = False
            if wanted is not None:
                stream = self.stream = Stream(
                    self._sim,
                    self._related.log,
                    lambda batch: process.loop(self._apply, stream, batch),
                    process.run.watch_lag,
                )
                stream.position = watch.position
                self._related.streams.append(stream)
                stream.notify()

    def read(self, item, query, then):
        """Call `then` with what the read showed, or with None if it failed."""
        dependency, pending = self.dependencies.begin_read(item, self.watch, QUERIES[query]), [then]

        def serve():
            answer = self._related.answer(query)
            self._reply(finish, answer, answer.get("ns/one") if query == "get" else self._related.version)

        def finish(answer, version):
            if pending:
                self.watch.finish_read(dependency, version, answer or ())
                pending.pop()(None if answer is None else history.WatchedRead(query, answer))

        self._process.request(serve)
        self._sim.after(_READ_TIMEOUT_SECONDS, self._process.loop, finish, None, None)

    def _reply(self, call, *args):
        process = self._process
        lag = self._sim.between(0, process.run.related_lag)
        self._sim.after(lag, self._sim.send, process.answer(process.loop, call), *args)

    def _apply(self, stream, changes):
        for change in changes if stream.open else ():
            self.watch.apply(self._related.entry(change), deleted=change.deleted)
