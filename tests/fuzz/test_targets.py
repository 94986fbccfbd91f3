"""Keeps the fuzz targets working between runs of `make fuzz`."""

import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_each_seed_is_accepted_and_the_invariants_hold_with_a_byte_missing(name):
    target = TARGETS[name]
    for seed in target.seeds:
        assert target(seed), "a seed that is rejected gives the fuzzer no coverage"
        for index in range(0, len(seed), 5):
            target(seed[:index] + seed[index + 1 :])
