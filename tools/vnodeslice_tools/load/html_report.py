"""Renders saved runs as one HTML page, which needs no script and no other file."""

from collections import defaultdict
from collections.abc import Iterator

import jinja2

from vnodeslice_tools.load import plots, trends
from vnodeslice_tools.load.indicators import LABELS, format_value
from vnodeslice_tools.load.plots import Marker, Plot
from vnodeslice_tools.load.results import PhaseResult, RunResult, bottleneck

_UNITS = {"lease": "s", "settle": "s", "objectSize": "bytes"}
_UNITS |= dict.fromkeys(("joinRate", "churn", "crashes", "gets", "writes", "lists", "changes"), "per second")

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("vnodeslice_tools.load"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def render(runs: list[RunResult]) -> str:
    envelope_rows, envelope_plots = _envelope(runs)
    return _TEMPLATES.get_template("report.html").render(
        scenarios=trends.by_scenario(runs),
        regressions=trends.regressions(runs),
        envelope_rows=envelope_rows,
        envelope_plots=envelope_plots,
        labels=LABELS,
        trends=trends,
        trend_sections=_trend_sections,
        bottleneck=bottleneck,
        format_time=_format_time,
        format_value=format_value,
    )


def _envelope(runs: list[RunResult]) -> tuple[list[list[str]], list[Plot]]:
    """Return table rows and plots of the limit that each raised phase found in its latest run."""
    latest = {(run.scenario, phase.name): run for run in runs for phase in run.phases if phase.raised}
    pairs: dict[tuple[str, str], list[PhaseResult]] = defaultdict(list)
    rows, single_field_plots = [], []
    for (_, name), run in latest.items():
        steps = [step for step in run.phases if step.name == name]
        last = steps[-1]
        met = [_format_number(step.value_of(step.raised)) for step in steps if not step.misses] or ["none"]
        missed = "not reached"
        if last.misses:
            missed = f"{_format_number(last.value_of(last.raised))}: {', '.join(last.misses)}"
        rows.append([name, _with_unit(last.raised), met[-1], missed, bottleneck(last, run.cores)])
        if last.against:
            pairs[last.against, last.raised] += steps
        else:
            single_field_plots.append(_single_field_plot(name, steps))
    return rows, [*(_two_field_plot(*fields, steps) for fields, steps in pairs.items()), *single_field_plots]


def _step_marker(step: PhaseResult, x: float, y: float) -> Marker:
    return Marker(x, y, bool(step.misses), f"{step.title}: {', '.join(step.misses) or 'met'}")


def _two_field_plot(against: str, raised: str, steps: list[PhaseResult]) -> Plot:
    markers = [_step_marker(step, step.value_of(against), step.value_of(raised)) for step in steps]
    highest_met = {marker.x: marker for marker in sorted(markers) if not marker.missed}
    x = plots.value_axis(_with_unit(against), [marker.x for marker in markers], _format_number)
    y = plots.value_axis(_with_unit(raised), [marker.y for marker in markers], _format_number)
    return Plot(f"{raised} against {against}", x, y, markers, line=list(highest_met.values()))


def _single_field_plot(name: str, steps: list[PhaseResult]) -> Plot:
    def worst_ratio(step: PhaseResult) -> float:
        return max(((i.value or 0) / i.objective for i in step.indicators.values() if i.objective), default=0)

    markers = [_step_marker(step, step.value_of(step.raised), worst_ratio(step)) for step in steps]
    x = plots.value_axis(_with_unit(steps[0].raised), [marker.x for marker in markers], _format_number)
    y = plots.log_axis("worst indicator / objective", [1, *(marker.y for marker in markers)], _format_number)
    return Plot(name, x, y, markers, line=markers, objective=1)


def _trend_sections(runs: list[RunResult]) -> Iterator[tuple[str, bool, list[Plot]]]:
    """Yield the title of each phase of one scenario, whether its section starts expanded, and its plots."""
    run_numbers = {id(run): number for number, run in enumerate(runs, 1)}
    raised_steps = {phase.title for run in runs for phase in run.phases if phase.raised}
    for title, indicators in trends.trends(runs).items():
        regressed = any(point.regressed for points in indicators.values() for point in points)
        trend_plots = [_trend_plot(name, points, run_numbers) for name, points in indicators.items()]
        yield title, regressed or title not in raised_steps, trend_plots


def _trend_plot(name: str, points: list[trends.TrendPoint], run_numbers: dict[int, int]) -> Plot:
    markers = [
        Marker(
            run_numbers[id(point.run)],
            point.value,
            point.indicator.missed,
            f"{_format_time(point.run.started)}: {format_value(name, point.value)} {point.indicator.of}",
            point.regressed,
        )
        for point in points
    ]
    objective = points[-1].indicator.objective
    values = [objective or 0, *(point.value for point in points)]
    if name == "leasesLost":
        y = plots.value_axis("", [0, *values], _format_number)
    else:
        y = plots.log_axis("", values, _format_seconds)
    caption = f"{LABELS[name]}: {format_value(name, points[-1].value)}"
    return Plot(caption, plots.count_axis("run", len(run_numbers)), y, markers, markers, objective)


def _with_unit(field: str) -> str:
    return f"{field} ({_UNITS[field]})" if field in _UNITS else field


def _format_time(started: str) -> str:
    return started[:19].replace("T", " ")


def _format_number(value: float) -> str:
    return f"{value / 1e6:g}M" if value >= 1e6 else f"{value:,.6g}"


def _format_seconds(value: float) -> str:
    return f"{value:g} s" if value >= 1 else f"{value * 1000:g} ms"
