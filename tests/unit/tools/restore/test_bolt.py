"""Tests the bbolt writer against the reader."""

from hypothesis import given
from hypothesis import strategies as st

from vnodeslice_tools.restore import bolt

VALUES = st.builds(lambda part, times: part * times, st.binary(max_size=9), st.integers(0, 1500))


@given(st.dictionaries(st.binary(min_size=1), st.dictionaries(st.binary(min_size=1), VALUES), max_size=4))
def test_buckets_survive_a_round_trip(buckets):
    assert {
        name: dict(pairs) for name, pairs in bolt.BoltReader(bytes(bolt.encode(buckets))).buckets()
    } == buckets
