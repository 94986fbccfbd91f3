"""The time that one round of planning takes, Ring status included, on a model of etcd.

Run it as `python -m benchmarks.planner`.
"""

import gc
import math
import statistics
import time

from tests.support.model_ring import ModelRing
from vnodeslice_server.balancer.plan.status import status_write

SIZES = ((100, 655), (1_000, 6_554), (10_000, 65_536))
TRIALS = 9


def round_seconds(model: ModelRing) -> float:
    began = time.thread_time()
    planned = model.plan()
    status_write(model.view, planned.unbalanced_reason, model.now, model.as_of)
    seconds = time.thread_time() - began
    assert planned.writes
    return seconds


def measure(members: int, slices: int) -> list[float]:
    model = ModelRing(slices=slices, settle_seconds=0, max_slices_per_member=math.ceil(slices / members))
    model.step()
    names = [f"member-{number}" for number in range(members)]
    most = members * 4 // 5
    model.join(*names[:most])
    model.step()
    model.join(names[most])
    gc.collect()
    gc.disable()  # A large server replica runs no automatic full collection either.
    filling = [round_seconds(model) for _ in range(TRIALS)]
    model.join(*names[most + 1 :])
    model.settle()
    model.set_spec(model.ring, max_slices_per_member=None)
    joins, failovers = [], []
    for trial in range(TRIALS):
        model.join(f"new-{trial}")
        joins.append(round_seconds(model))
        model.settle()
        model.expire(f"new-{trial}")
        failovers.append(round_seconds(model))
        model.settle()
    return [statistics.median(each) for each in (joins, failovers, filling)]


def main() -> None:
    print("| members | slices | a join | a failover | a join while the ring fills |\n|---|---|---|---|---|")
    for members, slices in SIZES:
        times = " | ".join(f"{seconds * 1e3:.2f} ms" for seconds in measure(members, slices))
        print(f"| {members:,} | {slices:,} | {times} |", flush=True)


if __name__ == "__main__":
    main()
