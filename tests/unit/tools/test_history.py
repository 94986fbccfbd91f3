"""Tests the history checker on fixed and generated histories."""

import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vnodeslice_tools.history import AckedWrite, Freeze, Kind, Settled, WatchedRead, Work, check


def kinds(history, **options):
    return [finding.kind for finding in check(history, **options).findings]


OLD = Work("k", "a", 1, 0, 2, read=10, writes=(AckedWrite(11, began=0.5, acknowledged=1),))
NEW = Work("k", "b", 2, 3, 4, read=11)


def test_a_clean_handoff_has_no_finding_and_its_pause_is_measured():
    verdict = check([NEW, OLD], settled=Settled({"k": 11}, {"k": "b"}, {"a": {}, "b": {"k": 11}}))
    assert verdict.findings == []
    assert [(handoff.before, handoff.after, handoff.pause) for handoff in verdict.handoffs] == [(OLD, NEW, 1)]


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([OLD, Work("k", "b", 2, 1.9, 4)], [Kind.OVERLAP]),
        ([Work("k", "a", 1, 0, math.inf, finished=False), NEW], [Kind.OVERLAP]),
        ([Work("k", "a", 1, 0, 9), Work("k", "a", 1, 1, 2), NEW], [Kind.OVERLAP]),
        ([OLD, Work("k", "b", 2, 2, 4)], []),
        ([OLD, Work("other", "b", 1, 0, 2)], []),
        ([OLD, NEW, Work("k", "a", 1, 5, 6)], [Kind.TOKEN_WENT_BACK]),
        ([OLD, Work("k", "b", 1, 3, 4)], [Kind.TOKEN_SHARED]),
        ([OLD, Work("k", "b", 2, 3, 4, read=10)], [Kind.MISSED_WRITE]),
        ([OLD, NEW, Work("k", "c", 3, 5, 6, read=10)], [Kind.MISSED_WRITE]),
        ([OLD, Work("k", "a", 1, 3, 4, read=10)], []),
    ],
)
def test_safety(history, expected):
    assert kinds(history) == expected


@pytest.mark.parametrize(
    ("history", "settled", "expected"),
    [
        ([NEW], Settled({"k": 11}, {}, {}), [Kind.UNOWNED]),
        ([NEW], Settled({"k": 12}, {"k": "b"}, {}), [Kind.UNRECONCILED]),
        ([], Settled({"k": 11}, {"k": "b"}, {}), [Kind.UNRECONCILED]),
        (
            [Work("k", "b", 2, 3, 4, read=11, finished=False)],
            Settled({"k": 11}, {"k": "b"}, {}),
            [Kind.UNRECONCILED],
        ),
        ([NEW], Settled({"k": 11}, {"k": "b"}, {"b": {"k": 10}}), [Kind.CACHE_DIFFERS]),
        ([NEW], Settled({"k": 11}, {"k": "b"}, {"b": {}}), [Kind.CACHE_DIFFERS]),
        ([NEW], Settled({"k": 11}, {"k": "b"}, {"b": {"k": 11, "deleted": 5}}), [Kind.CACHE_DIFFERS]),
        ([NEW], Settled({"k": 11}, {"k": "b"}, {"a": {"k": 11}}), [Kind.CACHE_DIFFERS]),
    ],
)
def test_liveness(history, settled, expected):
    assert kinds(history, settled=settled) == expected


FREEZE = [Freeze("a", 1, 8)]


def test_frozen_work_is_reported_separately():
    frozen = Work("k", "a", 1, 0, 9)
    verdict = check([frozen, NEW], freezes=FREEZE)
    assert (verdict.findings, verdict.woke_late) == ([], [frozen])


@pytest.mark.parametrize("freeze", [Freeze("b", 1, 8), Freeze("a", 5, 8), Freeze("a", -5, -1)])
def test_a_freeze_excuses_only_the_overlap_that_it_caused(freeze):
    assert kinds([Work("k", "a", 1, 0, 9), NEW], freezes=[freeze]) == [Kind.OVERLAP]


def test_work_begun_after_a_freeze_ends_is_not_excused():
    assert kinds([NEW, Work("k", "a", 1, 8.5, 9)], freezes=FREEZE) == [Kind.TOKEN_WENT_BACK]


@pytest.mark.parametrize(
    ("late", "successor_writes", "expected"),
    [
        (AckedWrite(12, began=8.1, acknowledged=8.2), (), [Kind.STALE_WRITE]),
        (AckedWrite(12, began=0.9, acknowledged=8.2), (), []),
        (AckedWrite(12, began=8.1, acknowledged=8.2, gated=False), (), []),
        (AckedWrite(13, began=0.9, acknowledged=8.2), (AckedWrite(12, 3.1, 3.2),), [Kind.STALE_WRITE]),
        (AckedWrite(12, began=0.5, acknowledged=0.9), (), [Kind.MISSED_WRITE] * 2),
    ],
)
def test_a_frozen_members_writes_are_still_checked(late, successor_writes, expected):
    history = [
        Work("k", "a", 1, 0, 9, read=11, writes=(late,)),
        Work("k", "b", 2, 3, 4, read=11, writes=successor_writes),
        Work("k", "b", 2, 10, 11, read=11),
    ]
    assert kinds(history, freezes=FREEZE) == expected


def test_work_that_ends_before_it_starts_is_rejected():
    with pytest.raises(ValueError, match="ends before it starts"):
        check([Work("k", "a", 1, 2, 1)])


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 30), st.integers(1, 6)), max_size=8))
def test_overlaps_agree_with_comparing_every_pair(spans):
    history = [Work("k", member, 1, start, start + length) for member, start, length in spans]
    pairs = itertools.combinations(history, 2)
    expected = any(a.member != b.member and a.start < b.end and b.start < a.end for a, b in pairs)
    assert (Kind.OVERLAP in kinds(history)) == expected


def test_a_key_is_forgotten_if_what_it_last_read_has_changed():
    def work(start, version, finished=True):
        read = WatchedRead("get", {"source": version})
        return Work("key", "a", 1, start, start + 1, 5, finished=finished, watched=(read,))

    settled = Settled({"key": 5}, {"key": "a"}, {}, {"get": {"source": 2}})
    assert not check([work(0, 1), work(1, 2)], settled=settled).findings
    (finding,) = check([work(0, 1), work(1, 2, finished=False)], settled=settled).findings
    assert finding.kind is Kind.UNRECONCILED
