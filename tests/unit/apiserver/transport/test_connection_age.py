from random import Random

from vnodeslice_server.transport.connection_age import ConnectionAge


def ages():
    return [ConnectionAge(1000, Random(seed)) for seed in range(50)]


def test_busy_connections_end_after_different_numbers_of_requests():
    counts = {next(count for count in range(1, 999) if age.is_last(1000)) for age in ages()}
    assert len(counts) > 30
    assert 200 <= min(counts) < max(counts) <= 400


def test_quiet_connections_end_after_five_to_ten_minutes():
    ended = [sum(age.is_last(1000 + seconds) for age in ages()) for seconds in (299, 450, 600)]
    assert 0 == ended[0] < ended[1] < ended[2] == 50
