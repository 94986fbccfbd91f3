"""The Retry-After of rejected requests."""

from vnodeslice_server.flowcontrol.retry_after import RetryAfter


def test_retry_after_doubles_under_sustained_rejections_and_falls_by_one():
    retry_after = RetryAfter(0)
    delays = [retry_after.record_rejection(tenths / 10) for tenths in range(1_000)]
    assert list(dict.fromkeys(delays)) == [1, 2, 4, 8, 16, 32]
    assert [retry_after.record_rejection(now) for now in (128, 160, 191, 10_000)] == [32, 31, 30, 1]
    assert {retry_after.record_rejection(20_000 + second) for second in range(100)} == {1}
