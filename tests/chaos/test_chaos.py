"""A short run of what `make chaos` does for an hour, with only the faults that etcd 3.4 also survives."""

from tests.chaos import faults, handler_faults
from tests.chaos.control_plane import SANDBOX
from tests.chaos.run import Run
from tests.chaos.workload import SLICES

SEED = 1


async def test_no_key_is_shared_or_forgotten_under_faults(new_sandbox):
    member_faults = [
        handler_faults.fork_in_handler,
        faults.freeze_member_past_its_lease,
        faults.terminate_member,
    ]
    link_faults = [faults.disrupt_member_link, faults.jump_wall_clock, faults.disrupt_some_member_connections]
    control_plane_faults = [faults.compact_etcd, faults.BY_NAME["kill_planner"], faults.disrupt_etcd_links]
    lanes = [member_faults, link_faults, control_plane_faults]
    async with Run(new_sandbox(**SANDBOX), SEED, silence_seconds=5) as run:
        await run.run_round(*((lane, run.rng(number)) for number, lane in enumerate(lanes)))

    assert run.violations == []
    assert run.counts["faults"] == sum(map(len, lanes))
    assert run.tally["process pools in handlers"] == 1
    assert run.counts["handoffs"] >= SLICES // 4
    for counter in ("gated writes", "watch events", "watch resumptions", "consistent reads"):
        assert run.counts[counter] > 0, counter
