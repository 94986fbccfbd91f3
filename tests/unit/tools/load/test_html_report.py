"""Tests pass or fail, trends and the HTML report, using saved results."""

import json
from html.parser import HTMLParser

import msgspec
import pytest

from tests.support.commands import call
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.load import html_report, results, trends
from vnodeslice_tools.load.results import Indicator, PhaseResult, ProcessUsage, RunResult
from vnodeslice_tools.load.scenario import DesiredState


def phase(seconds, name="steady", *, members=1, settled=True, **fields):
    return PhaseResult(
        name=name,
        state=DesiredState(members=members),
        seconds=1,
        settled=settled,
        indicators={"call": Indicator(seconds, 1.0, 1, "get rings"), "leasesLost": Indicator(0, 0)},
        distributions={},
        failed_attempts={},
        processes={"etcd-0": ProcessUsage(0.1, 0.2, 1), "server-0": ProcessUsage(0.1, 0.9, 1)},
        machine_cores_holding=1.5,
        loop_lag_at_most=None,
        **fields,
    )


def run(day, *phases, scenario="nightly", machine="here"):
    started = f"2030-01-{day:02}T00:00:00+00:00"
    return RunResult(
        scenario=scenario,
        started=started,
        version="1",
        route="direct",
        cores=2,
        machine=machine,
        phases=[*phases],
    )


def raised_steps(name, *seconds, **fields):
    return [phase(each, name, members=10**n, raised="members", **fields) for n, each in enumerate(seconds)]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)


def test_a_miss_fails_the_run_except_after_the_first_step_of_a_raised_phase():
    assert results.passed([phase(1.0), *raised_steps("rising", 0.1, 2)])
    assert not results.passed([phase(1.1)])
    assert not results.passed([phase(0.1, settled=False)])
    assert not results.passed(raised_steps("rising", 2))


@pytest.mark.parametrize(
    ("seconds", "regressed"),
    [
        ([0.2, 0.2, 0.31], [0.31]),
        ([0.2, 0.29], []),
        ([0.002, 0.04], []),
        ([0.9, 1.01], [1.01]),
        ([0.1, 0.1, 0.9, 0.1, 0.2], [0.9, 0.2]),
    ],
)
def test_a_regression_is_relative_to_the_median_of_earlier_runs(seconds, regressed):
    runs = [run(day, phase(each)) for day, each in enumerate(seconds, 1)]
    assert [each.value for each in trends.regressions(runs)] == regressed
    assert html_report.render(runs).count('class="regressed"') == 1 + len(
        regressed
    )  # The legend has one too.


def test_runs_of_another_machine_or_state_are_not_compared():
    runs = [run(1, phase(0.1)), run(2, phase(0.9), machine="there"), run(3, phase(0.9, members=2))]
    assert trends.regressions(runs) == []


def test_the_envelope_takes_each_raised_phase_from_its_latest_run():
    runs = [
        run(1, *raised_steps("a", 0.1, 2), *raised_steps("b", 0.1, 0.1, against="lease")),
        run(2, *raised_steps("a", 0.1, 0.1, 2)),
    ]
    text = "|".join(Page(html_report.render(runs)).texts)
    assert "|a|members|10|100: call|server-0 at 0.90 cores; the machine at 1.50 of 2|" in text
    assert "|b|members|10|not reached|" in text
    assert "|members against lease|" in text


def test_names_are_escaped_and_the_page_is_self_contained():
    name = '"><script src=//example.com>&amp;'
    parsed = Page(
        html_report.render(
            [run(1, phase(2, name), *raised_steps(f"{name}2", 0.1), scenario=name, machine=name)]
        )
    )
    assert name in parsed.texts
    assert not parsed.tags & {"script", "link", "img"}
    assert [value for key, value in parsed.attributes if key in ("src", "href")] == ["#s0"]


def test_the_command_skips_unreadable_results_with_a_warning(tmp_path, capsys):
    with pytest.raises(ToolError, match=r"has no results\.json"):
        call("load", "report", tmp_path)
    saved = [msgspec.json.encode(run(day, phase(day / 4))) for day in (2, 1)]
    for number, data in enumerate([*saved, saved[0][:50], saved[0].replace(b'"format":1', b'"format":2')]):
        (tmp_path / str(number)).mkdir()
        (tmp_path / str(number) / "results.json").write_bytes(data)
    report = json.loads(call("load", "report", tmp_path, "-o", "json"))
    assert (report["runs"], [each["value"] for each in report["regressions"]]) == (2, [0.5])
    assert capsys.readouterr().err.count("warning: skipping") == 2
    assert "Regressions" in Page((tmp_path / "report.html").read_text()).texts
