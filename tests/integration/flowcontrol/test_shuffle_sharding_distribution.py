"""A statistical test of shuffle sharding. It is too slow for the unit tests."""

import math
from collections import Counter

from vnodeslice_server.flowcontrol.shuffle_sharding import deal, flow_hash


def test_flows_are_spread_evenly_over_all_635_376_hands():
    """There are as many flows as hands. If all hands are equally likely, the counts are Poisson."""
    hands, mean = math.comb(64, 4), 1
    assert hands == 635_376
    bit = [1 << card for card in range(64)].__getitem__
    flows = (flow_hash("heartbeats", f"user-{number}") for number in range(mean * hands))
    counts = Counter(sum(map(bit, deal(flow, 64, 4))) for flow in flows)
    assert all(hand.bit_count() == 4 for hand in counts)

    undealt = hands - len(counts)
    chi_squared = (sum((count - mean) ** 2 for count in counts.values()) + undealt * mean**2) / mean
    assert abs(chi_squared - hands) < 4 * math.sqrt(2 * hands)
    expected = hands * math.exp(-mean)
    assert abs(undealt - expected) < 4 * math.sqrt(expected)
