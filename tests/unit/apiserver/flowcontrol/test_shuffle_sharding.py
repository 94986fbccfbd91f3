"""Dealing hands of queues to flows."""

import math

from hypothesis import given
from hypothesis import strategies as st

from vnodeslice_server.flowcontrol.shuffle_sharding import deal, flow_hash


@given(st.integers(0, 2**64 - 1), st.integers(1, 512), st.integers(1, 8))
def test_a_hand_holds_no_queue_twice(entropy, queues, size):
    size = min(size, queues)
    hand = deal(entropy, queues, size)
    assert len(set(hand)) == size
    assert all(0 <= card < queues for card in hand)


def test_a_small_deck_deals_every_order_of_every_hand_once():
    assert len({tuple(deal(entropy, 9, 4)) for entropy in range(math.perm(9, 4))}) == math.perm(9, 4)


def test_the_flow_hash_separates_the_schema_from_the_distinguisher():
    assert flow_hash("ab", "c") != flow_hash("a", "bc")
