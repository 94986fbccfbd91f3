"""Loads saved runs, and finds trends and regressions in their indicators."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.load import results
from vnodeslice_tools.load.indicators import LABELS
from vnodeslice_tools.load.results import Indicator, RunResult
from vnodeslice_tools.load.scenario import DesiredState

BASELINE_RUNS = 5
REGRESSION_FACTOR = 1.5
NOISE_SECONDS = 0.05


class TrendPoint(NamedTuple):
    run: RunResult
    indicator: Indicator
    value: float
    baseline: float | None
    regressed: bool


class Regression(msgspec.Struct):
    scenario: str
    phase: str
    indicator: str
    started: str
    value: float
    baseline: float | None


def read_runs(directory: Path, warn: Callable[[str], None]) -> list[RunResult]:
    """Read the runs in a folder and in its immediate subfolders, oldest first."""
    if not directory.is_dir():
        raise ToolError(
            f"{directory} is not a folder; give the one that `vnodeslice load --results` wrote to"
        )
    runs = []
    for path in sorted([*directory.glob(results.FILE), *directory.glob(f"*/{results.FILE}")]):
        try:
            run = msgspec.json.decode(path.read_bytes(), type=RunResult)
            _check(run)
            runs.append(run)
        except (OSError, ValueError, RecursionError) as error:
            warn(f"warning: skipping {path}: {error}")
    if not runs:
        raise ToolError(f"{directory} has no {results.FILE}; create one with `vnodeslice load smoke`")
    return sorted(runs, key=lambda run: run.started)


def _check(run: RunResult) -> None:
    if run.format != results.FORMAT:
        raise ValueError(f"it has the format {run.format}, and this release reads {results.FORMAT}")
    for phase in run.phases:
        fields = {phase.raised, phase.against} - {"", *DesiredState.__struct_encode_fields__}
        if unknown := fields | (phase.indicators.keys() - LABELS.keys()):
            raise ValueError(f"this release does not know {min(unknown)!r}")


def by_scenario(runs: list[RunResult]) -> dict[str, list[RunResult]]:
    grouped = defaultdict(list)
    for run in runs:
        grouped[run.scenario].append(run)
    return grouped


def trends(runs: list[RunResult]) -> dict[str, dict[str, list[TrendPoint]]]:
    """Group one scenario's values by phase and indicator.

    A value's baseline comes only from runs with the same state, route and machine.
    """
    series: dict[str, dict[str, list[TrendPoint]]] = defaultdict(lambda: defaultdict(list))
    earlier: dict[object, list[float]] = defaultdict(list)
    for run, phase in [(each, phase) for each in runs for phase in each.phases]:
        for name, indicator in phase.indicators.items():
            if (value := indicator.value) is not None:
                before = earlier[phase.title, name, phase.state, run.route, run.machine, run.cores]
                baseline = statistics.median(before[-BASELINE_RUNS:]) if before else None
                regressed = baseline is not None and _is_regression(
                    name, value, baseline, indicator.objective
                )
                series[phase.title][name].append(TrendPoint(run, indicator, value, baseline, regressed))
                before.append(value)
    return series


def regressions(runs: list[RunResult]) -> list[Regression]:
    return [
        Regression(scenario, title, name, point.run.started, point.value, point.baseline)
        for scenario, scenario_runs in by_scenario(runs).items()
        for title, indicators in trends(scenario_runs).items()
        for name, points in indicators.items()
        for point in points
        if point.regressed
    ]


def _is_regression(name: str, value: float, baseline: float, objective: float | None) -> bool:
    if objective is not None and baseline <= objective < value:
        return True
    return value > REGRESSION_FACTOR * baseline and (name == "leasesLost" or value - baseline > NOISE_SECONDS)
