import re
from datetime import UTC, datetime, timedelta, timezone

import pytest

from vnodeslice._informer.plain import to_plain

NOON = datetime(2030, 1, 2, 12, tzinfo=UTC)


class Instant(datetime):
    pass


@pytest.mark.parametrize(
    ("value", "written"),
    [
        ({"at": NOON}, {"at": "2030-01-02T12:00:00Z"}),
        (NOON.replace(microsecond=1000), "2030-01-02T12:00:00.001000Z"),
        (NOON.astimezone(timezone(timedelta(hours=5, minutes=30))), "2030-01-02T17:30:00+05:30"),
        (NOON.astimezone(timezone(timedelta(seconds=1172))), "2030-01-02T12:00:00Z"),
        (NOON.replace(tzinfo=None), "2030-01-02T12:00:00"),
        (Instant(2030, 1, 2, 12, tzinfo=UTC), "2030-01-02T12:00:00Z"),
        ({"renewTime": NOON}, {"renewTime": "2030-01-02T12:00:00.000000Z"}),
        ({1: (b"\xff", {2}), NOON: None}, {"1": ["/w==", [2]], "2030-01-02T12:00:00Z": None}),
    ],
)
def test_values_that_json_lacks_are_written_as_kubernetes_reads_them(value, written):
    assert to_plain(value) == written


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (float("nan"), "no number nan"),
        (float("-inf"), "no number -inf"),
        (2**63, "int64"),
        (-(2**63) - 1, "int64"),
        (10**400, "int64"),
        ("a\udc80", "lone surrogate '\\udc80'"),
        ({"a\ud800": 1}, "lone surrogate '\\ud800'"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_value_that_would_not_be_kept_is_refused_with_its_place(value, cause):
    with pytest.raises(ValueError, match=re.escape("['spec']['items'][1]") + ".*" + re.escape(cause)):
        to_plain({"spec": {"items": [0, value]}})
