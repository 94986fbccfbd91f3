import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vnodeslice_server.machinery import yaml_dialect
from vnodeslice_server.machinery.bodies import decode_json, decode_yaml
from vnodeslice_server.machinery.errors import StatusError
from vnodeslice_server.machinery.limits import MAX_BODY_BYTES, MAX_DEPTH, MAX_VALUES, MAX_YAML_VALUES

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
json_and_yaml = pytest.mark.parametrize("decode", [decode_json, decode_yaml])


def error_code(decode, data):
    with pytest.raises(StatusError) as raised:
        decode(data)
    assert raised.value.message.isprintable()
    return raised.value.code


@json_and_yaml
def test_duplicate_keys_are_reported_and_the_last_counts(decode):
    decoded = decode(b'{"a": 1, "b": [{}, {"c": 1, "c": 2, "c": 3}], "a": 2}')
    assert decoded.value == {"a": 2, "b": [{}, {"c": 3}]}
    assert decoded.duplicates == ["a", "b[1].c"]


def test_duplicate_yaml_keys_are_reported():
    assert decode_yaml(b"a:\n  b: 1\n  b: 2\n").duplicates == ["a.b"]


@json_and_yaml
@pytest.mark.parametrize(
    "data",
    [
        b"{",
        b'{"a": "\xff"}',
        b'{"a": "\\ud800"}',
        b'{"\\uDC00": 1}',
        b'{"a": NaN}',
        b'{"a": 1e999}',
        b"9" * 5000,
    ],
    ids=lambda data: repr(data[:20]),
)
def test_malformed_bodies_are_bad_requests(decode, data):
    assert error_code(decode, data) == 400


@json_and_yaml
def test_surrogate_pairs_and_a_byte_order_mark_are_read(decode):
    assert decode(b'\xef\xbb\xbf{"a": "\\ud83d\\ude00"}').value == {"a": "\U0001f600"}


@pytest.mark.parametrize(("decode", "prefix"), [(decode_json, b""), (decode_yaml, b"--- ")])
def test_depth_is_limited(decode, prefix):
    def nested(depth):
        return prefix + b"[" * depth + b"]" * depth

    assert json.dumps(decode(nested(MAX_DEPTH)).value).count("[") == MAX_DEPTH
    assert [error_code(decode, nested(depth)) for depth in (MAX_DEPTH + 1, 5000, 1_000_000)] == [400] * 3


@pytest.mark.parametrize(
    ("decode", "prefix", "limit"), [(decode_json, b"", MAX_VALUES), (decode_yaml, b"--- ", MAX_YAML_VALUES)]
)
@pytest.mark.parametrize("item", [b"0", b"{}", b'"\\\\,\\",["'])
def test_the_number_of_values_is_limited(decode, prefix, limit, item):
    def array(length):
        return prefix + b"[" + b", ".join([item] * length) + b"]"

    assert len(decode(array(limit - 1)).value) == limit - 1
    assert error_code(decode, array(limit)) == 413


@json_and_yaml
def test_size_is_limited(decode):
    assert len(decode(b'"' + b"," * (MAX_BODY_BYTES - 2) + b'"').value) == MAX_BODY_BYTES - 2
    assert error_code(decode, b" " * (MAX_BODY_BYTES + 1)) == 413


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a: 2026-01-01T00:00:00Z", {"a": "2026-01-01T00:00:00Z"}),
        ("{1: a, true: b, 1.5: c}", {"1": "a", "true": "b", "1.5": "c"}),
        ("[y, No, on, ~, 'yes', !!str 1, 1:30, =]", [True, False, True, None, "yes", "1", "1:30", "="]),
        ("[010, 0o10, 0x10, 0b10, 1_000, -0, 1e3, .5, 1.2.3]", [8, 8, 16, 2, 1000, 0, 1000.0, 0.5, "1.2.3"]),
        ("a: &x {b: 1, c: 1}\nd: {c: 2, <<: *x}", {"a": {"b": 1, "c": 1}, "d": {"b": 1, "c": 2}}),
        ("---\r\na: !!binary aGk=\r\n---\r\n", {"a": "hi"}),
        ('{"a": 1, b: 2}', {"a": 1, "b": 2}),
        ("a: !!python/name:os.getcwd ''", {"a": ""}),
        ("", None),
    ],
)
def test_yaml_is_read_as_kubernetes_reads_it(text, value):
    assert decode_yaml(text.encode()).value == value


@pytest.mark.parametrize(
    "text",
    [
        "a: .nan",
        "a: *x",
        "&x [*x]",
        "[a]: b",
        "a: 1\n---\nb: 2",
        "a: !!int x",
        "<<: 1",
        'a: "\\ud800"',
        "a: \0",
    ],
)
def test_yaml_that_json_cannot_hold_is_refused(text):
    assert error_code(decode_yaml, text.encode()) == 400


def test_aliases_are_charged_as_if_written_out():
    wide = "a0: &a0 x\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))
    long = f"a: &a {'x' * 1_000_000}\nb: [*a, *a, *a]"
    deep = "a0: &a0 x\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, MAX_DEPTH + 1))
    assert [error_code(decode_yaml, text.encode()) for text in (wide, long, deep)] == [413, 400, 400]


texts = st.text(max_size=5) | st.sampled_from(
    ["y", "1e3", "0o7", "~", "<<", "1_0", "2026-01-01", ".inf", "9" * 99]
)
scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | texts


@seeded
@given(st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=8))
def test_documents_survive_both_encodings(document):
    assert decode_yaml(yaml_dialect.dump(document)).value == document
    assert decode_json(json.dumps(document).encode()).value == document


@seeded
@given(
    st.lists(st.sampled_from([*"{}[]:,-\"'\\\n a1#|>?%", "&a ", "*a", "<<", "!!int ", "---"])).map("".join)
)
def test_any_text_decodes_to_json_or_is_a_bad_request(text):
    for decode in (decode_json, decode_yaml):
        try:
            value = decode(text.encode()).value
        except StatusError as error:
            assert error.code == 400
        else:
            assert json.loads(json.dumps(value)) == value
