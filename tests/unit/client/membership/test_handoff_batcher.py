"""How many warm slices a target reports as ready at a time."""

import pytest

from vnodeslice._membership.handoff_batcher import MAX_BATCHING_SECONDS, HandoffBatcher, Progress


def batcher_of(count, *, by_list=False, warm_timeout=120):
    batcher, warming, progress = HandoffBatcher(), [f"s{index}" for index in range(count)], {}

    def requested(now, reached=None):
        """Return how many slices are requested, once all earlier ones have reached that point."""
        progress.update(dict.fromkeys(batcher.requested, reached) if reached else {})
        batcher.advance(
            now,
            warming,
            is_warm=bool,
            progress=lambda name: progress.get(name, Progress.REQUESTED),
            proofs_need_lists=by_list,
            warm_timeout=warm_timeout,
        )
        return len(batcher.requested)

    return batcher, requested


@pytest.mark.parametrize(("by_list", "size"), [(False, 4), (True, 32)])
def test_warm_slices_are_requested_in_batches_that_one_slow_slice_does_not_block(by_list, size):
    batcher, requested = batcher_of(128, by_list=by_list)
    assert (requested(0), requested(0.08, Progress.DRAINING), requested(0.16)) == (size, size, size)
    assert requested(0.16, Progress.DONE) == 2 * size
    assert batcher.wake_at < 0.5
    assert requested(batcher.wake_at) == 3 * size


@pytest.mark.parametrize(("warm_timeout", "limit"), [(120, MAX_BATCHING_SECONDS), (4, 1)])
def test_slices_at_the_barrier_delay_the_next_batch_for_a_limited_time(warm_timeout, limit):
    batcher, requested = batcher_of(128, warm_timeout=warm_timeout)
    assert (requested(0), requested(0.1, Progress.AT_BARRIER), requested(limit - 0.01)) == (4, 4, 4)
    assert batcher.wake_at == limit
    assert requested(limit) == 128
