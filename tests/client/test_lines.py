import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vnodeslice._kube.errors import Unreachable, parse_error
from vnodeslice._kube.lines import LineSplitter


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from([b"\n", b"\r", b" ", b"{", b"\xc3", b"x"])).map(b"".join)))
def test_lines_do_not_depend_on_how_the_bytes_are_cut(chunks):
    splitter = LineSplitter()
    lines = [line for chunk in chunks for line in splitter.feed(chunk)]
    *whole, rest = b"".join(chunks).split(b"\n")
    assert lines == [line for line in whole if line.strip()]
    if rest.strip():
        with pytest.raises(Unreachable, match="middle of a line"):
            splitter.finish()
    else:
        splitter.finish()


def test_an_endless_line_is_refused():
    splitter = LineSplitter(max_line_bytes=10)
    splitter.feed(b"x" * 10)
    with pytest.raises(Unreachable, match="more than 10 bytes"):
        splitter.feed(b"x")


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
