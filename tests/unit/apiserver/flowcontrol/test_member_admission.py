from collections import Counter

import pytest

from vnodeslice_server.flowcontrol.member_admission import Applicant, MemberAdmission

NEWCOMER = Applicant("big", 500, 600, returning=False)
RETURNING = NEWCOMER._replace(returning=True)
OF_SMALL_NAMESPACE = Applicant("small", 3, 600, returning=False)


def probed(*round_trips):
    """The last probe ends at the time 0."""
    admission = MemberAdmission()
    for seconds in round_trips:
        admission.probe_sent(-seconds)
        admission.probe_ended(600, 0)
    return admission


def reasons(admission, now):
    refusals = [admission.admit(each, now) for each in (NEWCOMER, RETURNING, OF_SMALL_NAMESPACE)]
    return [refusal and refusal.reason for refusal in refusals]


@pytest.mark.parametrize(
    ("round_trips", "expected"),
    [
        ([], [None, None, None]),
        ([0.002, 0.01, 0.01, 0.01], [None, None, None]),
        ([0.002, 0.002, 1.5, 0.002], [None, None, None]),  # One pause is no overload.
        ([0.4, 0.4, 0.41, 0.4], [None, None, None]),  # Nor is a distant kube-apiserver.
        ([0.002, 0.1, 0.1, 0.1], ["full", "overloaded", None]),
        ([0.002, 0.4, 0.4, 0.4], ["full", "overloaded", "overloaded"]),
    ],
)
def test_newcomers_of_large_namespaces_are_the_first_to_wait(round_trips, expected):
    assert reasons(probed(*round_trips), 0) == expected


def test_a_quiet_moment_ends_an_overload_but_admits_no_newcomer():
    admission = probed(0.002, 0.4, 0.4, 0.002, 0.002)
    assert reasons(admission, 4) == ["full", None, None]
    assert reasons(admission, 5) == [None, None, None]


def admitted_in_ten_seconds(members_at_each_fill, members):
    """The server fills up every 10 s. Afterwards, a newcomer applies every 50 ms."""
    admission, now, count = probed(0.002), 0, 0
    for filled_by in members_at_each_fill:
        for seconds in (0.1, 0.1, 0.002, 0.002):
            admission.probe_sent(now - seconds)
            admission.probe_ended(filled_by, now)
        now += 10
    for step in range(200):
        if admission.admit(NEWCOMER._replace(members=members), now + step / 20) is None:
            admission.finished("big")
            count += 1
    return count


def test_a_server_that_growth_fills_again_and_again_almost_stops_growing():
    counts = [admitted_in_ten_seconds(range(600, 600 + fills), 700) for fills in (1, 3, 5)]
    assert counts[0] >= 100 and 5 < counts[1] < 20 and counts[2] <= 2


def test_neither_replacements_nor_delays_without_growth_slow_admission_down():
    assert admitted_in_ten_seconds(range(600, 605), 590) == 200
    assert admitted_in_ten_seconds([600] * 5, 700) >= 100


def test_a_probe_without_an_answer_shows_an_overload_before_it_times_out():
    admission = probed(0.002)
    admission.probe_sent(1)
    assert reasons(admission, 1.1) == [None, None, None]
    assert reasons(admission, 1.3) == ["overloaded"] * 3


def test_a_server_with_few_members_only_limits_a_burst():
    admission = probed(0.002, 0.4, 0.4, 0.4)
    first = Applicant("ns", 0, 0, returning=True)
    assert sum(admission.admit(first, 0) is None for _ in range(500)) == 32


def test_a_burst_of_one_namespace_leaves_room_for_another():
    admission = probed()
    assert sum(admission.admit(NEWCOMER, 0) is None for _ in range(500)) == 4
    assert admission.admit(OF_SMALL_NAMESPACE, 0) is None
    admission.finished("big")
    assert admission.admit(NEWCOMER, 0) is None
    assert admission.admit(NEWCOMER, 0).reason == "concurrency"


def test_those_who_wait_are_spread_over_half_a_minute():
    admission = probed(0.002, 0.1, 0.1, 0.1)
    waits = Counter(admission.admit(NEWCOMER, 0).retry_after_seconds for _ in range(58))
    assert waits.keys() == set(range(1, 30))
    assert max(waits.values()) <= 3
    assert max(admission.admit(NEWCOMER, 0).retry_after_seconds for _ in range(1000)) == 30
