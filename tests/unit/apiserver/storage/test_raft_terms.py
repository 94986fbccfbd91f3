import math

import pytest

from vnodeslice_server.storage.raft_terms import IN_FLIGHT_SECONDS, RaftTermTracker


def test_expiries_are_in_doubt_until_after_all_members_agree_and_again_after_each_election():
    tracker = RaftTermTracker()
    assert tracker.doubt_until == math.inf
    tracker.record_poll([1, 2, 3], {1: 7, 2: 7, 3: 7}, 100)
    tracker.observe(7)
    assert (tracker.agreed, tracker.doubt_until) == (True, 100 + IN_FLIGHT_SECONDS)
    tracker.observe(8)
    assert (tracker.agreed, tracker.doubt_until) == (False, math.inf)


@pytest.mark.parametrize(
    ("members", "terms"),
    [([1, 2, 3], {1: 7, 2: 7}), ([1, 2, 3], {1: 7, 2: 7, 3: 6}), ([], {}), ([1], {2: 7})],
)
def test_expiries_stay_in_doubt_while_an_etcd_member_is_silent_or_in_an_old_term(members, terms):
    tracker = RaftTermTracker()
    tracker.record_poll(members, terms, 100)
    assert (tracker.agreed, tracker.doubt_until) == (False, math.inf)


def test_a_single_member_etcd_has_no_deposed_leader():
    tracker = RaftTermTracker()
    tracker.record_poll([1], {1: 7}, 100)
    assert tracker.doubt_until == -math.inf
