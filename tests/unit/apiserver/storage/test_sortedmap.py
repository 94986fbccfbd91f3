import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vnodeslice_server.storage import sortedmap
from vnodeslice_server.storage.sortedmap import SortedMap

keys = st.text("abc", max_size=3)


@settings(derandomize=True, deadline=None)
@given(
    st.dictionaries(keys, st.integers()),
    st.lists(st.tuples(keys, st.none() | st.integers()), max_size=60),
    keys,
    keys,
)
def test_every_version_stays_equal_to_its_dict(first, changes, start, end):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sortedmap, "_LEAF_SIZE", 2)
        versions = [(SortedMap.of(first), first)]
        for key, value in changes:
            items, model = versions[-1]
            if value is None:
                versions.append((items.remove(key), {k: v for k, v in model.items() if k != key}))
            else:
                versions.append((items.set(key, value), {**model, key: value}))
    for items, model in versions:
        inside = [model[key] for key in sorted(model) if start <= key < end]
        assert [value for chunk in items.chunks(start, end) for value in chunk] == inside
        assert items.count(start, end) == len(inside)
        assert items.get(start) == model.get(start)


def test_a_version_does_not_copy_the_collection():
    items = SortedMap.of({f"{number:05d}": number for number in range(65_536)})
    tracemalloc.start()
    try:
        versions = [items := items.set(f"{number * 600:05d}x", 0) for number in range(100)]
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert used / len(versions) < 65_536 * 8 / 20
