import math
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.simulation.run import FAULTS, RELATED_FAULTS, Run
from vnodeslice._informer.dependency_watch import Dependency, DependencyWatch
from vnodeslice._informer.store import InformerStore
from vnodeslice._membership.actions import State
from vnodeslice._membership.gate import Gate
from vnodeslice_server.balancer.plan import phases
from vnodeslice_server.balancer.plan.deaths import Deaths
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.storage.raft_terms import RaftTermTracker
from vnodeslice_server.storage.records import GuardedWrite
from vnodeslice_tools.history import Kind

UNSAFE = (Kind.OVERLAP, Kind.TOKEN_WENT_BACK, Kind.TOKEN_SHARED, Kind.MISSED_WRITE, Kind.STALE_WRITE)
CONDITIONS = GuardedWrite.conditions.fget
START_TRIAL = phases.start_trial


def always(value):
    return lambda *_: value


@property
def without_the_slice_revision(write):
    return write.guards if write.key.startswith("virtualnodeslices/") and write.value else CONDITIONS(write)


def call_off_in_a_new_epoch(vslice, as_of):
    return phases.release(vslice, None, as_of)


def start_trial_in_the_old_epoch(vslice, tester, as_of):
    granted = START_TRIAL(vslice, tester, as_of).value
    return vslice.replaced_by(replace(granted, status=replace(granted.status, epoch=vslice.obj.status.epoch)))


# For each safety rule: how to remove it, and a seed that then causes a violation. If a change to the
# simulated code invalidates that seed, the test searches for another and prints it.
REMOVALS = {
    "1: a slice's revision is compared": (GuardedWrite, "conditions", without_the_slice_revision, 2),
    "1: a move that is called off keeps its owner": (phases, "call_off", call_off_in_a_new_epoch, 31),
    "2: a trial has its own epoch": (phases, "start_trial", start_trial_in_the_old_epoch, 3),
    "2: epochs come from revisions": (
        phases,
        "next_epoch",
        lambda vslice, at: vslice.obj.status.epoch + 1,
        32,
    ),
    "2: a report names its epoch": (phases, "is_of_epoch", always(True), 2),
    "3: a closed epoch stays closed": (Gate, "may_open", always(True), 193),
    "3: a release waits for the work": (Gate, "work_has_ended", always(True), 1),
    "3: a release waits for writes": (Gate, "writes_have_settled", always(True), 153),
    "4: work stops before the deadline": (Gate, "in_time", always(True), 0),
    "4: overdue work ends the process": (Gate, "exit_at", math.inf, 99),
    "5: a delete only marks a member": (type(MEMBERS), "hands_over", False, 27),
    "5: an evicted member's lease runs out": (phases, "evict", phases.remove_member, 44),
    "6: the watch must pass the probe": (InformerStore, "watch_has_passed", always(True), 62),
    "6: the audit must agree": (InformerStore, "audit_agrees", always(True), 62),
    "7: an election casts doubt on expiries": (RaftTermTracker, "observe", always(None), 365),
}


def test_the_guarantees_hold_under_every_kind_of_fault():
    faults, handoffs, writes_planned_by_load = Counter(), 0, 0
    states, suspensions, deferred_closes, changes = set(), set(), Counter(), Counter()
    for seed in range(250):
        run = Run(seed)
        verdict = run.verdict()
        assert not verdict.findings, f"seed {seed}: {verdict.findings[0]}"
        assert not run.problems, f"seed {seed}"
        faults += run.faults
        changes += run.plane.changes
        deferred_closes += run.deferred_closes
        states |= {new for _, new in run.transitions}
        suspensions |= run.heartbeat_suspensions
        handoffs += len(verdict.handoffs)
        writes_planned_by_load += run.plane.writes_planned_by_load
    assert set(faults) == {fault.__name__ for fault in FAULTS + RELATED_FAULTS}
    assert states == set(State) - {State.NEW}
    assert suspensions == {"", "the event loop", "the watch on this member's slices"}
    assert handoffs > 500
    assert deferred_closes["idle"] > 100
    assert min(changes[each] for each in ("called off", "Suspected", "Testing", "HeldBack", "cleared")) >= 10
    assert writes_planned_by_load > 10


@pytest.mark.parametrize("rule", REMOVALS)
def test_the_checker_fails_without(rule):
    *removal, known = REMOVALS[rule]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*removal)
        seed = next((seed for seed in (known, *range(3000)) if Run(seed).verdict().of(*UNSAFE)), None)
    print(f"{rule}: seed {seed}")
    assert seed is not None
    assert not Run(seed).verdict().findings, "with the rule, the same seed must pass"


def test_keys_are_forgotten_if_a_filtered_watch_is_not_widened(monkeypatch):
    monkeypatch.setattr(InformerStore, "watch_all_that_is_kept", always(None))
    runs = (run for run in map(Run, range(50)) if run.filtering)
    assert any(run.verdict().of(Kind.UNRECONCILED) for run in runs)


@pytest.mark.parametrize(
    "removal",
    [
        (DependencyWatch, "wake_all", always(None)),
        (DependencyWatch, "replay", always(None)),
        (Dependency, "is_touched_by", lambda self, event: self.query.selector.matches(event.labels)),
    ],
    ids=["a gap wakes every key", "changes during a read count", "an object that stops matching counts"],
)
def test_a_change_to_what_a_key_read_is_forgotten_unless(monkeypatch, removal):
    monkeypatch.setattr(*removal)
    seeds = (1323, *range(0, 1400, 7))  # The first is known to show the rarest of these.
    findings = (each for seed in seeds for each in Run(seed).verdict().of(Kind.UNRECONCILED))
    assert "now gives" in next(findings).detail


def test_balancing_closes_busy_slices_if_it_does_not_wait_for_an_idle_moment(monkeypatch):
    monkeypatch.setattr(Gate, "is_idle", always(True))
    assert any(run.verdict() and run.deferred_closes["busy"] for run in map(Run, range(50)))


def test_balancing_evicts_members_if_a_deferrable_drain_has_a_deadline(monkeypatch):
    monkeypatch.setattr(phases, "must_release", lambda vslice: vslice.obj.status.phase == "Draining")
    assert any(run.verdict() and "balancing evicted a member" in run.problems for run in map(Run, range(250)))


def test_a_poison_key_keeps_ending_processes_if_its_slice_is_not_held_back(monkeypatch):
    monkeypatch.setattr(Deaths, "verdict", always(None))
    problem = "a poison key cost more than its slice"
    assert any(run.verdict() and problem in run.problems for run in map(Run, range(50)))


def test_a_seed_replays_exactly_in_another_process():
    script = """
from tests.simulation.run import Run
for run in map(Run, range(10)):
    run.verdict()
    print(run.works, run.plane.model.log)
"""
    root = Path(__file__).parents[2]
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], cwd=root, env={"PYTHONHASHSEED": hash_seed})
        for hash_seed in "12"
    )
    assert b"Work(" in first
    assert first == second
