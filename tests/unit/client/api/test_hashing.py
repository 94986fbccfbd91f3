import pytest
from hypothesis import given
from hypothesis import strategies as st

from vnodeslice._api.hashing import SPACE, format_bound, hash_key, parse_bound, shard_key, slice_range
from vnodeslice._api.kinds import MAX_SLICES

UID = "3f2504e0-4f89-41d3-9a0c-0305e82c3301"
sizes = st.integers(1, MAX_SLICES)


@pytest.mark.parametrize(
    ("shard_by", "expected"),
    [("Name", 0x53842AFE623A6F1E), ("Namespace", 0x37A8EEC1CE19687D), ("UID", 0x3FDE1CD4BE7E9771)],
)
def test_hashes_are_the_documented_ones(shard_by, expected):
    assert hash_key(shard_by, shard_key(shard_by, "default", "web-0", UID)) == expected


def test_a_cluster_scoped_key_starts_with_a_slash():
    assert shard_key("Name", "", "node-1", UID) == "/node-1"


@given(sizes, st.data())
def test_ranges_divide_the_hash_space_evenly_without_gaps(slices, data):
    index = data.draw(st.integers(0, slices - 1))
    start, end = slice_range(index, slices)
    assert end - start in (SPACE // slices, SPACE // slices + 1)
    assert start == (slice_range(index - 1, slices)[1] if index else 0)
    assert slice_range(slices - 1, slices)[1] == SPACE


@given(sizes, st.integers(0, SPACE - 1))
def test_the_slice_of_a_hash_can_be_computed_by_division(slices, value):
    start, end = slice_range(value * slices // SPACE, slices)
    assert start <= value < end


@given(st.integers(0, SPACE))
def test_bounds_round_trip_through_their_text_form(bound):
    text = format_bound(bound)
    assert parse_bound(text) == bound
    assert len(text) == (19 if bound == SPACE else 18)


def test_similar_names_spread_over_the_ring():
    used = {hash_key("Namespace", f"team-{n}") * 256 // SPACE for n in range(1000)}
    assert len(used) > 240
