import math

import pytest

from vnodeslice_server.storage.raft_terms import IN_FLIGHT_SECONDS, RaftTermTracker


def test_the_doubt_lasts_until_a_while_after_all_agree_and_each_election_renews_it():
    leadership = RaftTermTracker()
    assert leadership.doubt_until == math.inf
    leadership.record_poll([1, 2, 3], {1: 7, 2: 7, 3: 7}, 100)
    leadership.observe(7)
    assert (leadership.agreed, leadership.doubt_until) == (True, 100 + IN_FLIGHT_SECONDS)
    leadership.observe(8)
    assert (leadership.agreed, leadership.doubt_until) == (False, math.inf)


@pytest.mark.parametrize(
    ("members", "terms"),
    [([1, 2, 3], {1: 7, 2: 7}), ([1, 2, 3], {1: 7, 2: 7, 3: 6}), ([], {}), ([1], {2: 7})],
)
def test_a_member_that_is_silent_or_behind_may_believe_that_it_leads(members, terms):
    leadership = RaftTermTracker()
    leadership.record_poll(members, terms, 100)
    assert (leadership.agreed, leadership.doubt_until) == (False, math.inf)


def test_a_lone_member_has_no_deposed_leader():
    leadership = RaftTermTracker()
    leadership.record_poll([1], {1: 7}, 100)
    assert leadership.doubt_until == -math.inf
