"""Tests the checks that `vnodeslice load` makes before it starts any process."""

import pytest

from tests.support.commands import call
from vnodeslice_tools.errors import ToolError


@pytest.mark.parametrize(
    ("scenario", "more", "message"),
    [
        ("phases: [{lease: 0}]", [], r"plan.yaml:1: phases\[0\].lease"),
        ("phases: [{restart: kill}]", ["--context=any"], "restart needs a sandbox"),
        ("phases: [{}]", ["-n", "web"], "--namespace needs an existing cluster"),
        ("phases: [{members: 5000, objects: 1}]", [], "generator processes"),
    ],
)
def test_an_invalid_run_is_rejected_before_anything_starts(tmp_path, scenario, more, message):
    (tmp_path / "plan.yaml").write_text(scenario)
    with pytest.raises(ToolError, match=message):
        call("load", tmp_path / "plan.yaml", f"--results={tmp_path / 'out'}", *more)
    assert not list(tmp_path.glob("out/*"))
