"""The `continue` token of a paginated list."""

import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vnodeslice_server.endpoints.continuation import Continuation
from vnodeslice_server.machinery.errors import StatusError

seeded = settings(derandomize=True, deadline=None, max_examples=300)
tokens = st.builds(
    Continuation,
    st.integers(1, 2**63 - 1) | st.just(-1),
    st.from_regex(r"([a-z0-9-]{1,63}/)?[a-z0-9][a-z0-9.-]{0,252}\x00", fullmatch=True),
)


def token(**fields):
    return base64.urlsafe_b64encode(
        json.dumps({"v": "meta.k8s.io/v1", "rv": 1, "start": "a", **fields}).encode()
    ).decode()


@seeded
@given(tokens)
def test_a_token_round_trips(sent):
    assert "=" not in sent.encode()
    assert Continuation.decode(sent.encode()) == sent


@seeded
@given(tokens, st.integers(0, 100), st.integers(0, 5), st.text(max_size=5))
def test_a_corrupted_token_is_a_400_or_stays_inside_the_collection(sent, at, cut, inserted):
    text = sent.encode()
    try:
        read = Continuation.decode(text[:at] + inserted + text[at + cut :])
    except StatusError as error:
        assert error.code == 400
    else:
        assert read.revision
        assert not {"", ".", ".."} & set(read.start.split("/"))


@pytest.mark.parametrize(
    "fields",
    [
        {"rv": 0},
        {"rv": 2**63},
        {"rv": "1"},
        {"v": "v2"},
        {"start": ""},
        {"start": "../rings"},
        {"start": "a//b"},
        {"start": "//a"},
        {"start": "a/./b"},
        {"start": "a/"},
        {"start": "\ud800"},
    ],
)
def test_invalid_tokens_are_rejected(fields):
    assert Continuation.decode(token()) == (1, "a")
    with pytest.raises(StatusError, match="invalid continue token"):
        Continuation.decode(token(**fields))
