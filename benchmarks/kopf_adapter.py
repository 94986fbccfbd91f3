"""Throughput, CPU, pauses and memory of a kopf operator, with plain kopf and sharded, on 2 KB ConfigMaps."""

import argparse
import contextlib
import itertools
import os
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from vnodeslice._api.kinds import API_VERSION, resource_path
from vnodeslice_tools.cluster import Cluster, wait_until
from vnodeslice_tools.fleet.replicas import Fleet, Replica
from vnodeslice_tools.load.usage import process_usage
from vnodeslice_tools.sandbox import Sandbox
from vnodeslice_tools.shipped import new_object

OPERATOR = Path(__file__).with_name("kopf_operator.py")
ROUNDS = 5


def records(replica: Replica, what: str) -> list[tuple[str, float]]:
    lines = map(str.split, replica.records.path.read_text().split("\n")[:-1])
    return [(name, float(when)) for kind, name, when in lines if kind == what]


def until(condition: Callable[[], object], what: str) -> None:
    wait_until(lambda: None if condition() else "not yet", what, 300)


class Trial:
    """A namespace with a Ring and ConfigMaps, and the replicas that handle them."""

    def __init__(
        self, cluster: Cluster, fleet: Fleet, name: str, workload: str, objects: int, **ring: int
    ) -> None:
        self.cluster, self.fleet, self.namespace, self.workload = cluster, fleet, name, workload
        self.names = [f"item-{number}" for number in range(objects)]
        self._changes = itertools.count()
        cluster.apply(new_object("v1", "Namespace", name=name))
        cluster.create([new_object(API_VERSION, "Ring", name="web", namespace=name) | {"spec": ring}])
        data = {"data": {"pad": "x" * 1650}}
        cluster.create(new_object("v1", "ConfigMap", name=each, namespace=name) | data for each in self.names)

    def change(self, cluster: Cluster, name: str) -> None:
        path = f"/api/v1/namespaces/{self.namespace}/configmaps/{name}"
        cluster.merge(path, {"data": {"change": str(next(self._changes))}})

    def launch(self, identity: str, *, sharded: bool = True) -> Replica:
        program = ["kopf", "run", "--standalone"]
        if sharded:
            program = ["vnodeslice_kopf", "run", "--ring", "web", "--ring-namespace", self.namespace]
        flags = "--quiet", "--namespace", self.namespace, OPERATOR
        return self.fleet.launch(identity, "-m", *program, *flags, WORKLOAD=self.workload, POD_NAME=identity)

    def settle(self, *, sharded: bool = True) -> None:
        def settled() -> bool:
            slices = self.cluster.get(resource_path("virtualnodeslices", self.namespace))["items"]
            owners = {
                each["status"]["phase"] == "Active" and each["status"]["owner"]["name"] for each in slices
            }
            return all(owners) and len(owners) == len(self.fleet.live)

        if sharded:
            until(settled, "the ring to settle")
        self.wait_for_all("worked")

    def wait_for_all(self, what: str, since: float = 0) -> None:
        def seen() -> set[str]:
            found = (record for each in self.fleet.replicas.values() for record in records(each, what))
            return {name for name, when in found if when > since}

        until(lambda: len(seen()) == len(self.names), f"every object to have {what}")

    def megabytes(self) -> list[int]:
        return [process_usage(self.fleet.replicas[name].process.pid)[1] >> 20 for name in self.fleet.live]


class Bench:
    def __init__(self, sandbox: Sandbox, cluster: Cluster) -> None:
        self.sandbox, self.cluster = sandbox, cluster
        self._numbers = itertools.count()

    @contextlib.contextmanager
    def trial(self, workload: str, objects: int, **ring: int) -> Iterator[Trial]:
        name = f"trial-{next(self._numbers)}"
        with Fleet(self.sandbox.directory / name, self.sandbox.kubeconfig) as fleet:
            yield Trial(self.cluster, fleet, name, workload, objects, **ring)

    def throughput(self) -> None:
        """Timers that wait 100 ms on one of a replica's 8 threads are always due."""
        rates = []
        for replicas, sharded in ((1, False), (1, True), (5, True)):
            with self.trial("waiting", 200) as trial:
                started = [trial.launch(f"r{number}", sharded=sharded) for number in range(replicas)]
                trial.settle(sharded=sharded)
                trial.wait_for_all("worked", since=time.monotonic())
                began = time.monotonic()
                time.sleep(10)
                rates.append(
                    sum(began < at <= began + 10 for r in started for _, at in records(r, "worked")) / 10
                )
        plain, one, five = rates
        print(f"Calls/s: kopf {plain:.0f}, one replica {one:.0f}, five {five:.0f}, ratio {five / one:.2f}")

    def cpu(self, workload: str) -> None:
        """Both operators run throughout, and take turns. A change is one event, or two with kopf's patch."""
        with self.trial(workload, 1000) as plain, self.trial(workload, 1000) as sharded:
            replicas = {plain: plain.launch("plain", sharded=False), sharded: sharded.launch("sharded")}
            plain.wait_for_all("worked")
            sharded.settle()
            costs = defaultdict(list)
            for _, (trial, replica) in itertools.product(range(ROUNDS), replicas.items()):
                time.sleep(1)
                began, (before, _) = time.monotonic(), process_usage(replica.process.pid)
                for name in trial.names:
                    trial.change(self.cluster, name)
                trial.wait_for_all("worked", since=began)
                time.sleep(6)  # kopf ends its workers after 5 s.
                costs[trial].append(
                    (process_usage(replica.process.pid)[0] - before) / len(trial.names) * 1000
                )
        ratios = sorted(ours / theirs for ours, theirs in zip(costs[sharded], costs[plain], strict=True))
        print(
            f"CPU for a change, {workload}: plain kopf {statistics.median(costs[plain]):.2f} ms, sharded "
            f"{statistics.median(costs[sharded]):.2f} ms, ratio {statistics.median(ratios):.2f} "
            f"({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )

    def pauses(self) -> None:
        """A pause runs from the end of an object's daemon on one replica to its start on the next."""
        with self.trial("daemons", 200) as trial:
            stop = threading.Event()

            def change() -> None:
                with Cluster(self.sandbox.kubeconfig) as cluster:
                    for name in itertools.cycle(trial.names):
                        if stop.wait(0.05):
                            return
                        trial.change(cluster, name)

            trial.launch("r0")
            trial.launch("r1")
            trial.settle()
            trial.wait_for_all("began")
            began, changer = time.monotonic(), threading.Thread(target=change)
            changer.start()
            try:
                for number in range(2, 2 + ROUNDS):
                    trial.launch(f"r{number}")
                    trial.settle()
                    trial.fleet.replicas[f"r{number - 2}"].terminate()
                    trial.settle()
                time.sleep(2)
            finally:
                stop.set()
                changer.join()
            starts, replicas = defaultdict(list), trial.fleet.replicas.values()
            for name, when in (record for each in replicas for record in records(each, "began")):
                starts[name].append(when)
            ends = [record for each in replicas for record in records(each, "ended") if record[1] > began]
        pauses = sorted(min(start for start in starts[name] if start > end) - end for name, end in ends)
        median, p99 = statistics.median(pauses), statistics.quantiles(pauses, n=100)[-1]
        print(f"{len(pauses)} pauses: median {median:.3f} s, p99 {p99:.3f} s, longest {pauses[-1]:.3f} s")

    def memory(self) -> None:
        for workload in ("updates", "daemons"):
            with self.trial(workload, 2000) as trial:
                sizes = []
                trial.launch("first")  # This stores kopf's state, so that each contender only resumes.
                trial.settle()
                time.sleep(10)
                trial.fleet.replicas["first"].terminate()
                for replicas, sharded in ((1, False), (1, True), (5, True)):
                    for name in list(trial.fleet.replicas):
                        trial.fleet.remove(name)
                    for number in range(replicas):
                        trial.launch(f"r{len(sizes)}-{number}", sharded=sharded)
                    trial.settle(sharded=sharded)
                    time.sleep(10)
                    sizes.append(trial.megabytes())
                    for name in trial.fleet.live:
                        trial.fleet.replicas[name].terminate()
            print(
                "Resident MB with 2,000 objects, {}: plain kopf {}, one replica {}, five {}".format(
                    workload, *sizes
                )
            )


def main() -> None:
    parts = ["throughput", "cpu", "pauses", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    chosen = parser.parse_args().only or parts
    with (
        tempfile.TemporaryDirectory() as folder,
        Sandbox.up(Path(folder) / "sandbox", end_with_caller=True) as sandbox,
        Cluster(sandbox.kubeconfig) as cluster,
    ):
        bench = Bench(sandbox, cluster)
        for part in chosen:
            print(f"The load average is {os.getloadavg()[0]:.1f}", flush=True)
            if part == "cpu":
                bench.cpu("events")
                bench.cpu("updates")
            else:
                getattr(bench, part)()


if __name__ == "__main__":
    main()
