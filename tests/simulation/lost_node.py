"""A ring with the default lease, whose only fault is one lost node."""

from tests.simulation.objects import Objects
from tests.simulation.run import Run
from vnodeslice._api.kinds import RingSpec
from vnodeslice._membership.lease import RENEW_FRACTION

LEASE_SECONDS = 10
_ELECTION_TIMEOUT_SECONDS = 1.25
_PLANNER_LEASE_SECONDS = 4
_READY_ENDPOINT_SECONDS = 50


class LostNodeRun(Run):
    def __init__(self, seed, *, per_request):
        super().__init__(seed)
        sim = self.sim
        self.injecting_faults = self.busy = self.released_server = False
        sim.loss = sim.delay = sim.repeat = self.writing = self.uncancellable = self.slow = 0
        self.watch_lag = self.read_lag = 0
        self.work_seconds, self.slice_watch_lags, self.related = 0.3, [0], None
        self.objects = Objects([f"ns/{seed}-{number}" for number in range(24)])
        self.dead_watches = 0  # So many healthy members had no slice watch when the first lease could expire.
        self.plane.service.per_request = per_request
        self.plane.expiry_delay = 0.5  # etcd looks for expired leases this often.
        sim.after(1, self._start, "d")

    def create_ring(self):
        self.plane.create_ring(RingSpec(slices=12, lease_duration_seconds=LEASE_SECONDS))

    def ended(self, process):
        """Nothing replaces a pod on a lost node for minutes."""

    def failover_seconds(self, *, spared):
        """Lose a member, a replica and, unless they are `spared`, etcd's leader and the planner."""
        sim = self.sim
        sim.run_until(sim.between(12, 40))
        began, owners = sim.now, self._settled().owners
        assert owners.keys() == self.objects.present.keys()
        victim = next(each for each in self.processes.values() if each.name in owners.values())
        victim.end()
        self.plane.lose_node(
            self.plane.replicas[spared],
            began + _READY_ENDPOINT_SECONDS,
            election_timeout=0 if spared else _ELECTION_TIMEOUT_SECONDS,
            planner_lease=_PLANNER_LEASE_SECONDS,
        )
        sim.run_until(began + LEASE_SECONDS * (1 - RENEW_FRACTION))
        self.dead_watches = sum(
            each.alive and each.slice_stream.is_blocked() for each in self.processes.values()
        )
        sim.run_until(began + _READY_ENDPOINT_SECONDS - 1)
        resumed = {work.key: work.start for work in reversed(self.works) if work.start > began}
        keys = [key for key, owner in owners.items() if owner == victim.name]
        return max(resumed.get(key, sim.now) for key in keys) - began
