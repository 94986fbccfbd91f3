"""A run: its phases in order, each on a stage that fits it, with results saved as they come."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import msgspec

from vnodeslice_tools.load import results
from vnodeslice_tools.load.phase_runner import PhaseRunner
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


def stages(phases: list[Phase]) -> list[list[Phase]]:
    """What follows a raised phase starts from nothing, since that ends in overload.

    So does each step of a rising joinRate, or nobody would be left to join.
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
    show: Callable[[str, float, float], None],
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
    crews = [(group, WorkerPool(phase.state for phase in group)) for group in stages(scenario.phases)]
    at_limit: set[str] = set()

    def left(group: list[Phase]) -> Iterator[Phase]:
        return (phase for phase in group if phase.name not in at_limit)

    for group, crew in crews:
        if not any(left(group)):
            continue
        show("starting", 0, 1)
        # The generators start while the target does, and end before it is cleaned up.
        with crew, open_target() as target, contextlib.ExitStack() as stack:
            stack.push(crew)
            stage = PhaseRunner(target, crew, show, profiler)
            for phase in left(group):
                result = stage.run(phase, folder / f"{len(record.phases) + 1:02}-{_slug(phase.name)}")
                record.phases.append(result)
                _save(record, folder)
                finished(result)
                if result.misses:
                    at_limit.add(phase.name)
    record = msgspec.structs.replace(record, complete=True, passed=results.passed(record.phases))
    _save(record, folder)
    return record


def _save(record: RunResult, folder: Path) -> None:
    partial = folder / f"{results.FILE}.new"
    partial.write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
    partial.replace(folder / results.FILE)


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-") or "unnamed"
