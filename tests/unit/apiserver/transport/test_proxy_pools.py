import pytest

from vnodeslice_server.transport.proxy_pools import ProxyPools


def pools_after(discards, *, idle_for=0.0, connections=20):
    pools = ProxyPools()
    for _ in range(connections):
        pools.add("a")
        pools.add("b")
    for _ in range(discards):
        pools.closed_by_client("a", 100 - idle_for, 100)
    return pools


def test_only_the_address_that_discards_is_paced_and_only_for_some_seconds():
    pools = pools_after(10)
    assert [pools.is_paced(address, 104) for address in ("a", "b", "")] == [True, False, False]
    assert not pools.is_paced("a", 105)


@pytest.mark.parametrize(("discards", "idle_for"), [(9, 0), (25, 90)], ids=["a few", "an idle timeout"])
def test_ordinary_closes_are_no_reason_to_pace(discards, idle_for):
    assert not pools_after(discards, idle_for=idle_for).is_paced("a", 100)


def test_a_pool_whose_connections_have_gone_to_watches_gets_new_ones_at_once():
    pools = pools_after(10, connections=8)
    assert pools.is_paced("a", 100)
    pools.remove("a")
    assert not pools.is_paced("a", 100)
