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


def round_seconds(world: ModelRing) -> float:
    began = time.thread_time()
    planned = world.plan()
    status_write(world.view, planned.unbalanced_reason, world.now, world.as_of)
    seconds = time.thread_time() - began
    assert planned.writes
    return seconds


def measure(members: int, slices: int) -> list[float]:
    world = ModelRing(slices=slices, settle_seconds=0, max_slices_per_member=math.ceil(slices / members))
    world.step()
    names = [f"member-{number}" for number in range(members)]
    most = members * 4 // 5
    world.join(*names[:most])
    world.step()
    world.join(names[most])
    gc.collect()
    gc.disable()  # as in a large replica
    filling = [round_seconds(world) for _ in range(TRIALS)]
    world.join(*names[most + 1 :])
    world.settle()
    world.set_spec(world.ring, max_slices_per_member=None)
    joins, failovers = [], []
    for trial in range(TRIALS):
        world.join(f"new-{trial}")
        joins.append(round_seconds(world))
        world.settle()
        world.expire(f"new-{trial}")
        failovers.append(round_seconds(world))
        world.settle()
    return [statistics.median(each) for each in (joins, failovers, filling)]


def main() -> None:
    print("| members | slices | a join | a failover | a join while the ring fills |\n|---|---|---|---|---|")
    for members, slices in SIZES:
        times = " | ".join(f"{seconds * 1e3:.2f} ms" for seconds in measure(members, slices))
        print(f"| {members:,} | {slices:,} | {times} |", flush=True)


if __name__ == "__main__":
    main()
