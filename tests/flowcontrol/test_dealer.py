import math
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from vnodeslice_server.flowcontrol.shuffle_sharding import deal, flow_hash


@given(st.integers(0, 2**64 - 1), st.integers(1, 512), st.integers(1, 8))
def test_a_hand_holds_no_card_twice(entropy, queues, size):
    size = min(size, queues)
    hand = deal(entropy, queues, size)
    assert len(set(hand)) == size
    assert all(0 <= card < queues for card in hand)


def test_a_small_deck_deals_every_order_of_every_hand_once():
    assert len({tuple(deal(entropy, 9, 4)) for entropy in range(math.perm(9, 4))}) == math.perm(9, 4)


def test_flows_are_spread_evenly_over_all_635_376_hands():
    """As many real flow names as hands. If all hands are equally likely, the counts are Poisson."""
    hands, mean = math.comb(64, 4), 1
    assert hands == 635_376
    bit = [1 << card for card in range(64)].__getitem__
    flows = (flow_hash("heartbeats", f"user-{number}") for number in range(mean * hands))
    counts = Counter(sum(map(bit, deal(flow, 64, 4))) for flow in flows)
    assert all(hand.bit_count() == 4 for hand in counts)

    never = hands - len(counts)
    chi_squared = (sum((count - mean) ** 2 for count in counts.values()) + never * mean**2) / mean
    assert abs(chi_squared - hands) < 4 * math.sqrt(2 * hands)
    expected = hands * math.exp(-mean)
    assert abs(never - expected) < 4 * math.sqrt(expected)


def test_the_schema_and_the_distinguisher_cannot_be_confused():
    assert flow_hash("ab", "c") != flow_hash("a", "bc")
