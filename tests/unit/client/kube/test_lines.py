"""Splitting a watch response into lines."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vnodeslice._kube.errors import Unreachable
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
