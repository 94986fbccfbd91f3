"""Runs the phases of a scenario in order, and saves the results after each one."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import msgspec

from vnodeslice_certs import write_file
from vnodeslice_tools.load import results
from vnodeslice_tools.load.phase_runner import PhaseRunner, ShowProgress
from vnodeslice_tools.load.results import PhaseResult, RunResult
from vnodeslice_tools.load.scenario import Phase, Scenario
from vnodeslice_tools.load.targets import Target
from vnodeslice_tools.load.usage import processor
from vnodeslice_tools.load.worker_pool import WorkerPool

OpenTarget = Callable[[], contextlib.AbstractContextManager[Target]]


def new_folder(parent: Path, scenario: Scenario) -> Path:
    stem = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{_slug(scenario.name)}"
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            folder = parent / (stem if number == 1 else f"{stem}-{number}")
            folder.mkdir()
            break
    return folder


def group_phases(phases: list[Phase]) -> list[list[Phase]]:
    """Split the phases into groups, each of which starts on an empty target.

    A raised phase ends in overload, so the next phase starts a new group. So does each step of a raised
    joinRate, because otherwise no member would be left to join.
    """
    groups = [[phases[0]]]
    for before, phase in itertools.pairwise(phases):
        after_overload = before.raised and before.name != phase.name
        if after_overload or phase.raised == "joinRate" or not phase.state.grows_from(before.state):
            groups.append([])
        groups[-1].append(phase)
    return groups


def run(
    scenario: Scenario,
    open_target: OpenTarget,
    folder: Path,
    *,
    profiler: str | None,
    show: ShowProgress,
    finished: Callable[[PhaseResult], None],
) -> RunResult:
    record = RunResult(
        scenario=scenario.name,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        version=metadata.version("vnodeslice"),
        route=scenario.route,
        cores=os.cpu_count() or 1,
        machine=processor(),
        phases=[],
    )
    groups = [(group, WorkerPool(phase.state for phase in group)) for group in group_phases(scenario.phases)]
    at_limit: set[str] = set()

    def remaining(group: list[Phase]) -> Iterator[Phase]:
        return (phase for phase in group if phase.name not in at_limit)

    for group, workers in groups:
        if not any(remaining(group)):
            continue
        show("starting", 0, 1)
        # The workers start up in parallel with the target, but must stop before the target is cleaned up.
        with workers, open_target() as target, contextlib.ExitStack() as stack:
            stack.push(workers)
            runner = PhaseRunner(target, workers, show, profiler)
            for phase in remaining(group):
                result = runner.run(phase, folder / f"{len(record.phases) + 1:02}-{_slug(phase.name)}")
                record.phases.append(result)
                _save(record, folder)
                finished(result)
                if result.misses:
                    at_limit.add(phase.name)
    record = msgspec.structs.replace(record, complete=True, passed=results.passed(record.phases))
    _save(record, folder)
    return record


def _save(record: RunResult, folder: Path) -> None:
    encoded = msgspec.json.format(msgspec.json.encode(record))
    write_file(folder / results.FILE, encoded + b"\n", private=False)


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-") or "unnamed"
