"""The summary that the demo prints."""

import pytest

from vnodeslice_tools.demo.walkthrough import Kill, summarize
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.history import Settled, Work, check


def print_summary(history, versions):
    owners = dict.fromkeys(versions, "c")
    summarize(list(versions), history, check(history, settled=Settled(versions, owners, {})), Kill("b", 5))


def test_the_figures_tell_a_handoff_from_a_failover(capsys):
    print_summary(
        [Work("k", "a", 1, 0, 1), Work("k", "b", 2, 1.25, 5), Work("k", "c", 3, 12, 13, read=1)], {"k": 1}
    )
    shown = capsys.readouterr().out
    assert "median 250 ms, p99 250 ms, in 1 moves" in shown
    assert "7.0 s from the kill" in shown


@pytest.mark.parametrize(
    ("history", "figure"),
    [
        ([Work("k", "a", 1, 0, 2), Work("k", "c", 2, 1, 3, read=1)], "overlaps       1"),
        ([], "keys covered   0 of 1"),
    ],
)
def test_an_overlap_or_a_forgotten_key_fails_the_demo(capsys, history, figure):
    with pytest.raises(ToolError, match=r"the history has [0-9]+ violations"):
        print_summary(history, {"k": 1})
    assert figure in capsys.readouterr().out
