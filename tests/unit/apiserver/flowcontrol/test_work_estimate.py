"""The seats that lists and writes are charged."""

import pytest

from vnodeslice_server.flowcontrol.work_estimate import ONE_SEAT, WorkEstimate, estimate_list, estimate_write


def test_work_estimates():
    assert [estimate_list(size, 10).seats for size in (0, 100_000, 100_001, 10**9)] == [1, 1, 2, 10]
    assert estimate_write(0, 9, 10) == ONE_SEAT
    assert estimate_write(0, 25, 10) == WorkEstimate(1, 3, pytest.approx(0.005))
    assert estimate_write(0, 400, 10) == WorkEstimate(1, 10, pytest.approx(0.02))
    assert [estimate_write(size, 0, 10).seats for size in (16_384, 16_385, 10**6)] == [1, 2, 10]
    assert estimate_write(10**6, 25, 10) == WorkEstimate(10, 3, pytest.approx(0.005))
