"""The pods of a ModelRing, which crash while they own a poison slice and are restarted as a kubelet would."""

import itertools
import random
from dataclasses import dataclass

from tests.support.model_ring import LEASE, ModelRing

TICK = 0.5


@dataclass
class Pod:
    identity: str
    member: str | None = None
    """The name of its Member, while its process runs."""
    starts_at: float = 0.0
    crashes: int = 0


class ModelPods:
    def __init__(self, replicas=4, *, seed=0, restart="quick", new_identities=False, crash_after=0.0, **spec):
        """`restart` is `quick`, `backoff`, or a number of seconds."""
        self.model = ModelRing(**{"slices": 32} | spec)
        self.poison = set()
        self.deaths = 0
        self.ever_recorded = set()
        self.random = random.Random(seed)
        self._restart, self._new_identities, self._crash_after = restart, new_identities, crash_after
        self._numbers = itertools.count()
        self._expiries, self._crashes_at = {}, {}
        self.pods = []
        for _ in range(replicas):
            self.add(after=self.random.uniform(0, 3))

    def add(self, after=0.0):
        self.pods.append(Pod(f"pod-{next(self._numbers)}", starts_at=self.model.now + after))

    def kill(self, pod):
        """End the pod for good. Its lease was last renewed up to a quarter of its duration ago."""
        self.pods.remove(pod)
        self._end_process(pod)

    def records(self):
        return {index: each.obj.status.crash_loop for index, each in self.model.view.crash_loops.items()}

    def states(self):
        return {index: record.state for index, record in self.records().items()}

    def unserved(self):
        running = {pod.member for pod in self.pods} - {None}
        return {index for index, owner in enumerate(self.model.owners()) if owner not in running}

    def tester(self):
        owners = self.model.owners()
        testers = {owners[index] for index, state in self.states().items() if state == "Testing"}
        assert len(testers) <= 1, "trials run on one member at a time"
        return next((pod for pod in self.pods if pod.member and pod.member in testers), None)

    def run(self, seconds):
        for _ in range(int(seconds / TICK)):
            self.tick()

    def run_until(self, condition, limit=3_600):
        """Return how many seconds it took."""
        began = self.model.now
        while not condition():
            assert self.model.now < began + limit, f"not within {limit} s: {self.records()}"
            self.tick()
        return self.model.now - began

    def run_until_held_back(self, limit=3_600):
        """Run until exactly the poison slices are held back, and all others are served."""
        held_back = dict.fromkeys(self.poison, "HeldBack")
        return self.run_until(lambda: self.states() == held_back and self.unserved() == self.poison, limit)

    def tick(self):
        model = self.model
        model.now += TICK
        for name in [name for name, time in self._expiries.items() if time <= model.now]:
            del self._expiries[name]
            if model.member(name):
                model.expire(name)
        for pod in self.pods:
            if (
                pod.member is None
                and pod.starts_at <= model.now
                and not model.ring.obj.metadata.deletion_timestamp
            ):
                pod.member = f"{pod.identity}-{next(self._numbers)}"
                model.join(pod.member, identity=pod.identity)
        model.step()
        if ("ns", "web") in model.views.rings:
            self.ever_recorded |= model.view.crash_loops.keys()
            self._crash()
            self._report()

    def _crash(self):
        model = self.model
        owners = {
            owner.name
            for index in self.poison
            if (each := model.vslice(index)) and (owner := each.obj.status.owner)
        }
        for pod in self.pods:
            if pod.member not in owners:
                self._crashes_at.pop(pod.member, None)
            elif self._crashes_at.setdefault(pod.member, model.now + self._crash_after) <= model.now:
                self.deaths += 1
                self._end_process(pod)
                # A kubelet restarts at once the first time, and then waits 10 s, doubling up to 5 minutes.
                backoff = min(300, 5 * 2**pod.crashes) if pod.crashes else 0
                pod.starts_at = (
                    model.now + 1 + {"quick": 0, "backoff": backoff}.get(self._restart, self._restart)
                )
                pod.crashes += 1
                if self._new_identities:
                    pod.identity = f"pod-{next(self._numbers)}"

    def _end_process(self, pod):
        if pod.member:
            self._expiries[pod.member] = self.model.now + LEASE * self.random.uniform(0.75, 1)
        pod.member = None

    def _report(self):
        running = {pod.member for pod in self.pods}
        for vslice in list(self.model.view.moving.values()):
            status = vslice.obj.status
            if status.phase == "Warming" and status.target.name in running:
                self.model.report(status.target.name, ready=[vslice])
            elif status.phase == "Draining" and status.owner.name in running:
                self.model.report(status.owner.name, released=[vslice])
