import math

import pytest

from vnodeslice_server.storage.leadership import IN_FLIGHT_SECONDS, Leadership


def test_the_doubt_lasts_until_a_while_after_all_agree_and_each_election_renews_it():
    leadership = Leadership()
    assert leadership.doubt_until == math.inf
    leadership.surveyed([1, 2, 3], {1: 7, 2: 7, 3: 7}, 100)
    leadership.saw(7)
    assert (leadership.agreed, leadership.doubt_until) == (True, 100 + IN_FLIGHT_SECONDS)
    leadership.saw(8)
    assert (leadership.agreed, leadership.doubt_until) == (False, math.inf)


@pytest.mark.parametrize(
    ("members", "terms"),
    [([1, 2, 3], {1: 7, 2: 7}), ([1, 2, 3], {1: 7, 2: 7, 3: 6}), ([], {}), ([1], {2: 7})],
)
def test_a_member_that_is_silent_or_behind_may_believe_that_it_leads(members, terms):
    leadership = Leadership()
    leadership.surveyed(members, terms, 100)
    assert (leadership.agreed, leadership.doubt_until) == (False, math.inf)


def test_a_lone_member_has_no_deposed_leader():
    leadership = Leadership()
    leadership.surveyed([1], {1: 7}, 100)
    assert leadership.doubt_until == -math.inf
