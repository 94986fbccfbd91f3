"""A short run of what `make chaos` does for an hour, with the faults that etcd 3.4 survives too."""

from tests.chaos import faults
from tests.chaos.plane import SANDBOX
from tests.chaos.run import Run
from tests.chaos.workload import SLICES

SEED = 1


async def test_the_promise_holds_through_faults(new_sandbox):
    of_members = [faults.freeze_member_past_its_lease, faults.terminate_member]
    of_links = [faults.spoil_member_link, faults.jump_wall_clock, faults.spoil_some_member_connections]
    of_the_plane = [faults.compact_etcd, faults.BY_NAME["kill_planner"], faults.spoil_etcd_links]
    lanes = [of_members, of_links, of_the_plane]
    async with Run(new_sandbox(**SANDBOX), SEED, silence_seconds=5) as run:
        await run.storm(*((lane, run.rng(number)) for number, lane in enumerate(lanes)))

    assert run.violations == []
    assert run.counts["faults"] == sum(map(len, lanes))
    assert run.counts["handoffs"] >= SLICES // 4
    for evidence in ("gated writes", "watch events", "watch resumptions", "consistent reads"):
        assert run.counts[evidence] > 0, evidence
