"""The report: one HTML page that needs no script and no other file."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from html import escape

from vnodeslice_tools.load import plots, trends
from vnodeslice_tools.load.indicators import LABELS, show
from vnodeslice_tools.load.plots import Mark
from vnodeslice_tools.load.results import PhaseResult, RunResult, bottleneck

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2430; --soft: #5b6675; --rule: #dde2e8; --paper: #fff;
  --met: #1f6fb5; --missed: #c62828; --regressed: #c77700 }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ee; --soft: #9aa5b4; --rule: #343c48;
  --paper: #161a20; --met: #6db3f2; --missed: #ff7b72; --regressed: #f0b429 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); margin: 0 auto;
  max-width: 72rem; padding: 1rem; overflow-wrap: anywhere }
h2 { border-top: 1px solid var(--rule); margin-top: 2rem; padding-top: 1rem }
.table { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { border-bottom: 1px solid var(--rule); padding: .25rem 1.2rem .25rem 0; text-align: left }
th, .note, figcaption { color: var(--soft) }
a { color: var(--met) } .bad { color: var(--missed); font-weight: 600 }
summary { cursor: pointer; font-weight: 600; padding: .3rem 0 }
.plots { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(19rem, 1fr)) }
figure { margin: 0 } svg text { fill: var(--soft); font-size: 11px }
.key { width: 22px; height: 22px; vertical-align: middle }
.grid { stroke: var(--rule) } .limit { stroke: var(--missed); stroke-dasharray: 5 4 }
.line { fill: none; stroke: var(--met); stroke-width: 1.5 } .met { fill: var(--met) }
.missed { stroke: var(--missed); stroke-width: 2.5 }
.regressed { fill: none; stroke: var(--regressed); stroke-width: 2.5 }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_UNITS = {"lease": "s", "settle": "s", "objectSize": "bytes"}
_UNITS |= dict.fromkeys(("joinRate", "churn", "crashes", "gets", "writes", "lists", "changes"), "a second")


class _Html(str):
    """Markup. Any other text is escaped."""


def render(runs: list[RunResult]) -> str:
    scenarios = trends.by_scenario(runs)
    keys = {
        "met": plots.symbol("met"),
        "missed": plots.symbol("missed"),
        "regression": plots.symbol("met", ringed=True),
        "objective": '<path class="limit" d="M-11 0H11"/>',
    }
    legend = " &ensp; ".join(
        f'<svg class="key" viewBox="-11 -11 22 22">{keys[name]}</svg> {name}' for name in keys
    )
    overview = (
        [
            _Html(f'<a href="#s{number}">{escape(name)}</a>'),
            str(len(its)),
            _when(its[-1].started),
            _verdict(its[-1]),
            f"{its[-1].cores} cores, {its[-1].machine}",
        ]
        for number, (name, its) in enumerate(scenarios.items())
    )
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>vnodeslice under load</title>',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<style>{_STYLE}</style><h1>vnodeslice under load</h1>",
        _table(["Scenario", "Runs", "Latest (UTC)", "Result", "Machine"], overview),
        f"<p>{legend}</p>",
        *_regressions(runs),
        *_envelope(runs),
    ]
    for number, (name, its) in enumerate(scenarios.items()):
        parts += [f'<h2 id="s{number}">{escape(name)}</h2>', *_scenario(its)]
    return "\n".join([*parts, "</html>\n"])


def _regressions(runs: list[RunResult]) -> Iterator[str]:
    yield "<h2>Regressions</h2>"
    yield (
        f'<p class="note">Against the median of up to {trends.BASELINE_RUNS} earlier runs of the same '
        f"phase on the same machine: {trends.REGRESSION_FACTOR:g} times as much and "
        f"{trends.NOISE_SECONDS * 1000:g} ms more, or newly past the objective.</p>"
    )
    rows = [
        [
            _when(r.started),
            r.scenario,
            r.phase,
            LABELS[r.indicator],
            show(r.indicator, r.baseline),
            _bad(show(r.indicator, r.value)),
        ]
        for r in sorted(trends.regressions(runs), key=lambda each: each.started, reverse=True)
    ]
    yield (
        _table(["RunResult (UTC)", "Scenario", "Phase", "Indicator", "Before", "Then"], rows)
        if rows
        else "<p>None.</p>"
    )


def _envelope(runs: list[RunResult]) -> Iterator[str]:
    yield "<h2>The envelope</h2>"
    latest = {(run.scenario, phase.name): run for run in runs for phase in run.phases if phase.raised}
    if not latest:
        yield "<p>No run has measured it. <code>vnodeslice load envelope</code> does.</p>"
        return
    pairs: dict[tuple[str, str], list[PhaseResult]] = defaultdict(list)
    rows, singles = [], []
    for (_, name), run in latest.items():
        its = [step for step in run.phases if step.name == name]
        last = its[-1]
        met = [_short(step.value_of(step.raised)) for step in its if not step.misses]
        missed = (
            f"{_short(last.value_of(last.raised))}: {', '.join(last.misses)}"
            if last.misses
            else "not reached"
        )
        rows.append(
            [name, _titled(last.raised), met[-1] if met else "none", missed, bottleneck(last, run.cores)]
        )
        if last.against:
            pairs[last.against, last.raised] += its
        else:
            singles.append(_ladder_plot(name, its))
    yield '<p class="note">From each phase\'s latest run. The line of a pair joins the most that was met.</p>'
    figures = [*(_pair_plot(*key, its) for key, its in pairs.items()), *singles]
    yield f'<div class="plots">{"".join(figures)}</div>'
    yield _table(["Phase", "Raised", "Met up to", "Missed at", "Busiest in the last step"], rows)


def _mark(step: PhaseResult, x: float, y: float) -> Mark:
    return Mark(x, y, "missed" if step.misses else "met", f"{step.title}: {', '.join(step.misses) or 'met'}")


def _pair_plot(across: str, raised: str, steps: list[PhaseResult]) -> str:
    marks = [_mark(step, step.value_of(across), step.value_of(raised)) for step in steps]
    edge = {mark.x: mark for mark in sorted(marks) if mark.kind == "met"}
    x = plots.at_values(_titled(across), [mark.x for mark in marks], _short)
    y = plots.at_values(_titled(raised), [mark.y for mark in marks], _short)
    return plots.plot(f"{raised} against {across}", x, y, marks, line=list(edge.values()))


def _ladder_plot(name: str, steps: list[PhaseResult]) -> str:
    def nearest(step: PhaseResult) -> float:
        return max(((i.value or 0) / i.objective for i in step.indicators.values() if i.objective), default=0)

    marks = [_mark(step, step.value_of(step.raised), nearest(step)) for step in steps]
    x = plots.at_values(_titled(steps[0].raised), [mark.x for mark in marks], _short)
    y = plots.decades("worst indicator / objective", [1, *(mark.y for mark in marks)], _short)
    return plots.plot(name, x, y, marks, line=marks, limit=1)


def _scenario(runs: list[RunResult]) -> Iterator[str]:
    latest = runs[-1]
    yield f'<p class="note">The latest run: {escape(f"route {latest.route}, version {latest.version}")}.</p>'

    def cell(phase: PhaseResult, name: str) -> str:
        each = phase.indicators.get(name)
        text = show(name, each.value if each else None)
        return _bad(f"{text} \u2715") if each and each.missed else text

    rows = (
        [
            phase.title + " (unsettled)" * (not phase.settled),
            *(cell(phase, name) for name in LABELS),
            bottleneck(phase, latest.cores),
        ]
        for phase in latest.phases
    )
    yield _table(["Phase", *LABELS.values(), "Busiest"], rows)
    numbers = {id(run): number for number, run in enumerate(runs, 1)}
    steps = {phase.title for run in runs for phase in run.phases if phase.raised}
    for title, indicators in trends.trends(runs).items():
        regressed = any(point.regressed for points in indicators.values() for point in points)
        figures = "".join(_trend_plot(name, points, numbers) for name, points in indicators.items())
        yield f"<details{' open' * (regressed or title not in steps)}><summary>{escape(title)}</summary>"
        yield f'<div class="plots">{figures}</div></details>'


def _trend_plot(name: str, points: list[trends.Point], numbers: dict[int, int]) -> str:
    marks = [
        Mark(
            numbers[id(point.run)],
            point.value,
            "missed" if point.indicator.missed else "met",
            f"{_when(point.run.started)}: {show(name, point.value)} {point.indicator.of}",
            point.regressed,
        )
        for point in points
    ]
    objective = points[-1].indicator.objective
    values = [objective or 0, *(point.value for point in points)]
    y = (
        plots.at_values("", [0, *values], _short)
        if name == "leasesLost"
        else plots.decades("", values, _seconds)
    )
    caption = f"{LABELS[name]}: {show(name, points[-1].value)}"
    return plots.plot(caption, plots.counted("run", len(numbers)), y, marks, line=marks, limit=objective)


def _table(head: list[str], rows: Iterable[list[str]]) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return (
            "<tr>"
            + "".join(f"<{tag}>{c if isinstance(c, _Html) else escape(c)}</{tag}>" for c in cells)
            + "</tr>"
        )

    return (
        f'<div class="table"><table>{row("th", head)}{"".join(map(partial(row, "td"), rows))}</table></div>'
    )


def _bad(text: str) -> _Html:
    return _Html(f'<span class="bad">{escape(text)}</span>')


def _verdict(run: RunResult) -> str:
    return "passed" if run.passed else _bad("failed" if run.complete else "did not finish")


def _when(started: str) -> str:
    return started[:19].replace("T", " ")


def _titled(field: str) -> str:
    return f"{field} ({_UNITS[field]})" if field in _UNITS else field


def _short(value: float) -> str:
    return f"{value / 1e6:g}M" if value >= 1e6 else f"{value:,.6g}"


def _seconds(value: float) -> str:
    return f"{value:g} s" if value >= 1 else f"{value * 1000:g} ms"
