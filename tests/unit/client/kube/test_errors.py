"""Parsing error responses."""

import pytest

from vnodeslice._kube.errors import parse_error


@pytest.mark.parametrize(
    ("body", "header", "text", "retry_after"),
    [
        (b"service unavailable\n", None, "503: service unavailable", None),
        (b"\x1b[2J\xff\nforged", "3", "503: \\x1b[2J\ufffd\\nforged", 3),
        (b'{"kind":"Status","code":429,"reason":"R","details":{"retryAfterSeconds":2}}', "soon", "429 R", 2),
        (b"[]", None, "503: []", None),
    ],
)
def test_errors_are_read_from_any_body(body, header, text, retry_after):
    error = parse_error(body, 503, header)
    assert (str(error), error.retry_after) == (text, retry_after)
