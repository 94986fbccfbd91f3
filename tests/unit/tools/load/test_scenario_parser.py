"""Tests how scenario files are parsed, and the errors for invalid ones."""

import codecs
import re
from pathlib import Path

import pytest

from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.load import quantities
from vnodeslice_tools.load.scenario import OBJECTIVES, DesiredState
from vnodeslice_tools.load.scenario_parser import builtin_names, only, read_scenario, scaled
from vnodeslice_tools.load.scenario_runner import group_phases
from vnodeslice_tools.load.worker_pool import WorkerPool

MANUAL = Path(__file__).parents[4] / "docs" / "operations" / "load-testing.md"
PLAIN = "phases:\n  - name: one\n    members: 2000\n    lease: 10\n    churn: 0.5\n    hold: 90\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "plan.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_scenario(str(path))

    return read


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + PLAIN.encode(),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + PLAIN.replace("\n", "\t\n").encode("utf-16-be"),
        PLAIN.replace("\n", " \t\n").replace(": ", ":\u00a0"),
        f"---\n{PLAIN}---\n",
        PLAIN.replace("10", "10s").replace("90", "1m30s").replace("0.5", "30/min").replace("2000", "2,000"),
        PLAIN.replace("10", '"10000 ms"').replace("2000", "2k"),
    ],
)
def test_a_scenario_parses_the_same_however_it_was_saved(read, content):
    scenario = read(content)
    assert scenario == read(PLAIN)
    assert (scenario.phases[0].state, scenario.phases[0].hold) == (DesiredState(members=2000, churn=0.5), 90)


@pytest.mark.parametrize(
    ("text", "size"), [("2KiB", 2048), ("1MB", 10**6), ("1.5 ki", 1536), ("1_000", 1000)]
)
def test_sizes(text, size):
    assert quantities.size(text) == size


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "1: phases: must be a list"),
        ("- 1", "1: the scenario: must be a mapping"),
        ("phases:\n\t- {}", "2: this is not YAML: .*indent with spaces"),
        (b"phases:\n- name: caf\xe9", "2: this is not UTF-8"),
        (f"# {'é' * 40}\nphases:\n- name: \x07", "3: this is not YAML"),
        ("phases:\n- name: \x00", "2: this is not YAML"),
        ("phases: [{}]\n---\nphases: [{}]", "3: the scenario: a file may hold only one"),
        ("phases: [{}]\nroute: around", "2: route: must be one of apiserver, direct"),
        ("phases: [{}]\nreplicas: 0", "2: replicas: must be from 1"),
        ("phases:\n- {}\n- membrs: 1", r"3: phases\[1\].membrs: .* did you mean members\?"),
        ("phases:\n- lease: 5\n  lease: 6", r"3: phases\[0\].lease: is given twice"),
        ("phases:\n- freeze: etcd", r"2: phases\[0\].freeze: needs members"),
        ("phases:\n- lease: 1", r"2: phases\[0\].lease: must be from 2 to 3,600"),
        ("phases:\n- lease: 2.5s", r"2: phases\[0\].lease: must be a whole number of seconds"),
        ("phases:\n- hold: 1m30", r"2: phases\[0\].hold: must be a duration"),
        ("phases:\n- churn: 1,5", r"2: phases\[0\].churn: must be a rate"),
        ("phases:\n- gets: .nan", r"2: phases\[0\].gets: must be a rate"),
        ("phases:\n- members: -1", r"2: phases\[0\].members: must be a whole number"),
        ("phases:\n- members: [1]", r"2: phases\[0\].members: must be a single value"),
        ("phases:\n- hold: 1\n  churn: 1", r"3: phases\[0\].churn: needs members"),
        ("phases:\n- {members: 1, changes: 1}", r"2: phases\[0\].changes: needs objects"),
        ("phases:\n- {rings: 10k, members: 11}", r"2: phases\[0\].members: is per ring"),
        ("phases:\n- name: a\n- name: a", r"3: phases\[1\].name: 'a' is an earlier phase's name"),
        ('phases:\n- name: "\\e[2J"', r"2: phases\[0\].name: must be 1 to 80 printable"),
        ("phases:\n- raise: {gets: [2, 1]}", r"2: phases\[0\].raise.gets: each value must be greater"),
        ("phases:\n- raise: {gets: [1]}\n  gets: 1", r"3: phases\[0\].gets: is also in `raise`"),
        ("phases:\n- against: lease", r"2: phases\[0\].against: needs another field"),
        ("phases:\n- objectives: {call: 0}", r"2: phases\[0\].objectives.call: must be from"),
    ],
)
def test_a_bad_scenario_names_its_line_and_field(read, content, message):
    with pytest.raises(ToolError, match=f"plan.yaml:{message}"):
        read(content)


def test_phases_inherit_the_state_but_not_a_raised_value_or_objectives(read):
    scenario = read("""
        objectives: {call: 200ms}
        phases:
        - {name: a, members: 3, raise: {gets: [10, 20]}, objectives: {list: any}, restart: kill, hold: 1}
        - {name: b, lists: 1}
    """)
    first, second, last = scenario.phases
    assert [first.state, second.state] == [DesiredState(members=3, gets=gets) for gets in (10, 20)]
    assert first.objectives == OBJECTIVES | {"call": 0.2, "list": None}
    assert (last.state, last.hold, last.restart) == (DesiredState(members=3, lists=1), 10, "")
    assert last.objectives == OBJECTIVES | {"call": 0.2}
    assert only(scenario, ["b"]).phases == [last]
    with pytest.raises(ToolError, match="no phase 'c'; there are 'a', 'b'"):
        only(scenario, ["b", "c"])


@pytest.mark.parametrize(
    ("phases", "sizes"),
    [
        ("{members: 1}, {members: 2, churn: 1}, {rings: 2}", [3]),
        ("{members: 2}, {members: 1}, {lease: 5}", [1, 1, 1]),
        ("{members: 1}, {raise: {members: [2, 3]}}, {members: 4}", [3, 1]),
        ("{raise: {slices: [1, 2]}}", [1, 1]),
        ("{members: 9, raise: {joinRate: [1, 2]}}", [1, 1]),
    ],
)
def test_a_state_that_does_not_add_to_the_last_starts_a_new_group(read, phases, sizes):
    assert [len(group) for group in group_phases(read(f"phases: [{phases}]").phases)] == sizes


def test_a_scale_multiplies_members_with_their_slices_and_join_rate_within_the_limits():
    def sizes(name, factor):
        states = (phase.state for phase in scaled(read_scenario(name), factor).phases)
        return [(each.members, each.newcomers, each.slices, each.join_rate) for each in states]

    assert sizes("overload", 3)[-1] == tuple(3 * size for size in sizes("overload", 1)[-1])
    assert sizes("direct", 16)[0] == (20_000, 0, 65_536, 0)
    assert sizes("growth", 2)[0] == sizes("growth", 1)[0]
    with pytest.raises(ToolError, match="--scale: in the phase 'joining', members is per ring"):
        scaled(read_scenario("direct"), 100)


@pytest.mark.parametrize("name", builtin_names())
def test_a_built_in_scenario_parses_fits_the_worker_pool_and_is_documented(name):
    for group in group_phases(read_scenario(name).phases):
        WorkerPool(phase.state for phase in group)
    assert f"| `{name}` |" in MANUAL.read_text()


def test_the_manuals_scenario_parses_and_every_field_and_indicator_is_documented(read):
    text = MANUAL.read_text()
    assert read(re.search("```yaml\n(.*?)```", text, re.DOTALL)[1]).phases[-1].raised
    assert [
        name for name in (*DesiredState.__struct_encode_fields__, *OBJECTIVES) if f"| `{name}` |" not in text
    ] == []
