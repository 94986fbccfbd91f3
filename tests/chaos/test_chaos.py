"""A short run of what `make chaos` does for an hour, with the faults that etcd 3.4 survives too."""

from tests.chaos import faults
from tests.chaos.plane import SANDBOX
from tests.chaos.run import Run
from tests.chaos.workload import SLICES

SEED = 1


async def test_the_promise_holds_through_faults(new_sandbox):
    of_members = [faults.freeze_member_past_its_lease, faults.spoil_member_link, faults.terminate_member]
    of_the_plane = [faults.compact_etcd, faults.BY_NAME["kill_planner"], faults.spoil_etcd_links]
    async with Run(new_sandbox(**SANDBOX), SEED, silence_seconds=5) as run:
        await run.storm((of_members, run.rng("members")), (of_the_plane, run.rng("plane")))

    assert run.violations == []
    assert run.counts["faults"] == len(of_members) + len(of_the_plane)
    assert run.counts["handoffs"] >= SLICES // 4
    for evidence in ("gated writes", "watch events", "watch resumptions", "consistent reads"):
        assert run.counts[evidence] > 0, evidence
