"""The chaos run's checkers accept a correct history, and report each kind of violation."""

import json

import pytest

from tests.chaos.etcd_history import EtcdHistory, Selection, Stored
from tests.chaos.work_checker import WorkChecker
from vnodeslice_tools.history import AckedWrite, Freeze, Work

SLICES = Selection("virtualnodeslices")
STREAM = [
    (2, "ADDED", "a"),
    (3, "ADDED", "b"),
    (4, "MODIFIED", "a"),
    (6, "MODIFIED", "b"),
    (7, "DELETED", "a"),
]


@pytest.fixture
def etcd_history():
    etcd_history = EtcdHistory()
    etcd_history.add(SLICES.plural, "a", 2, Stored(2, "Active", "x"))
    etcd_history.add(SLICES.plural, "b", 3, Stored(3, "Active", "y"))
    etcd_history.add(SLICES.plural, "a", 4, Stored(4, "Draining", "x"))
    etcd_history.add("members", "x", 5, Stored(5))
    etcd_history.add(SLICES.plural, "b", 6, Stored(6, "Active", "x"))
    etcd_history.add(SLICES.plural, "a", 7, None)
    return etcd_history


def test_a_stream_must_have_no_gap_repeat_or_reordering(etcd_history):
    assert etcd_history.stream_problem(SLICES, 1, 7, STREAM) is None
    for i in range(len(STREAM)):
        assert etcd_history.stream_problem(SLICES, 1, 7, STREAM[:i] + STREAM[i + 1 :])
        assert etcd_history.stream_problem(SLICES, 1, 7, STREAM[: i + 1] + STREAM[i:])
    assert etcd_history.stream_problem(SLICES, 1, 7, [STREAM[1], STREAM[0], *STREAM[2:]])
    assert etcd_history.events(SLICES._replace(phase="Active"), 2, 5) == [
        (3, "ADDED", "b"),
        (4, "DELETED", "a"),
    ]


def test_a_read_must_be_fresh_and_of_one_revision(etcd_history):
    etcd_history.forget(3)
    assert etcd_history.read_problem(SLICES, 4, 5, {"a": 4, "b": 3}) is None
    assert etcd_history.read_problem(SLICES, 6, 5, {"a": 4, "b": 3})
    assert etcd_history.read_problem(SLICES, 4, 5, {"a": 4, "b": 6})
    assert etcd_history.read_problem(SLICES, 4, 5, {"a": 4})


def test_the_largest_share_counts_only_grants_since_then(etcd_history):
    assert (etcd_history.largest_share(3), etcd_history.largest_share(6)) == (2, 0)


KEY = "chaos/busy-0"


@pytest.fixture
def check_round(tmp_path):
    """Check one round of ended work, given the ledger's new entries as (member, token)."""
    ledger = tmp_path / "ledger"
    checker = WorkChecker(ledger)

    def one_round(works, entries=(), freezes=()):
        with ledger.open("a") as file:
            file.writelines(json.dumps(["write", KEY, *entry]) + "\n" for entry in entries)
        return checker.check(works, [], freezes, checker.read_ledger(), None)

    one_round.counts = checker.counts
    return one_round


@pytest.mark.parametrize(
    ("later", "violation"),
    [
        (Work(KEY, "b", 6, 9, 10, read=20), None),
        (Work(KEY, "b", 6, 9, 10, read=10), "missed an acknowledged write"),
        (Work(KEY, "b", 4, 9, 10, read=20), "a token went back"),
        (Work(KEY, "b", 5, 9, 10, read=20), "shared a token"),
        (Work(KEY, "b", 6, 3.5, 10, read=20), "two members on one key"),
    ],
)
def test_a_round_is_compared_with_much_earlier_rounds(check_round, later, violation):
    assert (
        check_round([Work(KEY, "a", 5, 1, 2, 10, (AckedWrite(20, 1.5, 1.6),)), Work(KEY, "a", 5, 3, 4, 10)])
        == []
    )
    assert check_round([]) == []
    found = check_round([later])
    assert [violation in text for text in found] == [True] if violation else found == []


def test_a_handoff_is_counted_once(check_round):
    check_round([Work(KEY, "a", 5, 1, 2, 10, (AckedWrite(20, 1.5, 1.6),)), Work(KEY, "b", 6, 3, 4, 20)])
    check_round([Work(KEY, "b", 6, 5, 6, 20)])
    assert check_round.counts["handoffs"] == 1


def test_only_a_frozen_member_may_be_refused_by_the_ledger(check_round):
    works = [Work(KEY, "a", 5, 1, 9, 10), Work(KEY, "b", 6, 7, 8, 10)]
    assert check_round(works, [("b", 6), ("a", 5)], [Freeze("a", 1.5, 8.9)]) == []
    assert check_round.counts["their token-checked writes refused"] == 1
    assert "still working" in check_round([], [("a", 5)])[0]
