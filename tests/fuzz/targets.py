"""Fuzz targets: the invariants of each of our parsers for any input, with seed inputs."""

import base64
import copy
import itertools
import json
import re

import msgspec

from vnodeslice._api.hashing import fnv1a
from vnodeslice._api.kinds import API_VERSION, Ring
from vnodeslice._api.meta import ObjectMeta
from vnodeslice._kube.errors import Unreachable
from vnodeslice._kube.lines import LineSplitter
from vnodeslice_server.endpoints.continuation import LATEST, Continuation
from vnodeslice_server.machinery import field_manager, patches, yaml_dialect
from vnodeslice_server.machinery.bodies import decode_json, decode_yaml
from vnodeslice_server.machinery.errors import StatusError
from vnodeslice_server.machinery.limits import MAX_DEPTH, measure
from vnodeslice_server.machinery.schema import schema_of
from vnodeslice_server.machinery.selectors import parse_fields, parse_labels
from vnodeslice_server.machinery.shard_selector import parse_shards
from vnodeslice_server.registry import documents
from vnodeslice_server.registry.rings import RINGS
from vnodeslice_server.registry.strategy import as_document

TARGETS = {}
_MAX_MESSAGE = 100_000
_SCHEMA = schema_of(Ring)
_NOW = "2026-01-01T00:00:00Z"
_OWNER = {"apiVersion": "v1", "kind": "Pod", "name": "a", "uid": "1"}
_METADATA = {"labels": {"a": "b"}, "finalizers": ["a.io/x", "a.io/y"], "ownerReferences": [_OWNER]}
_SENT = {
    "apiVersion": API_VERSION,
    "kind": "Ring",
    "metadata": {"name": "web", "namespace": "ns", **_METADATA},
    "spec": {"slices": 4, "paused": True},
}
_LIVE = field_manager.record_update(_SCHEMA, None, _SENT, manager="first", now=_NOW)


def target(*seeds):
    """Register a target, which returns whether its input was accepted. An error must be a printable 4xx."""

    def register(function):
        def run(data):
            try:
                function(data)
            except StatusError as error:
                assert 400 <= error.code < 500, error.code
                # As in kube-apiserver, a conflict message lists each field on its own line.
                listed = error.message.replace("\n- .", "") if error.code == 409 else error.message
                assert listed.isprintable(), error.message
                assert len(error.message) < _MAX_MESSAGE
                msgspec.json.encode(error.status())
                return False
            return True

        run.seeds = [(seed if isinstance(seed, str) else json.dumps(seed)).encode() for seed in seeds]
        TARGETS[function.__name__] = run
        return function

    return register


def _text(data):
    return data.decode(errors="replace")  # Query parameters are decoded in the same way.


def _same(one, other):
    """Unlike ==, this treats true, 1 and 1.0 as different."""
    return json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)


@target("a=b,c!=d", "!a.io/b, c in (d,e,),f notin ()", "a>5,b<007,c,d==")
def label_selector(data):
    def formatted(requirement):
        key, values = requirement.key, ",".join(sorted(requirement.values))
        return {
            "exists": key,
            "absent": f"!{key}",
            "in": f"{key} in ({values})",
            "notin": f"{key} notin ({values})",
        }.get(requirement.operator, f"{key}{requirement.operator}{values}")

    selector = parse_labels(_text(data))
    assert parse_labels(",".join(map(formatted, selector.requirements))) == selector
    for each in selector.requirements:
        assert each.matches({}) == (each.operator in ("absent", "notin"))
        for value in each.values:
            assert each.matches({each.key: value}) == (each.operator == "in")


@target("metadata.name=a", r"a!=b\,c\=\\,,d==")
def field_selector(data):
    def escaped(value):
        return value.replace("\\", "\\\\").replace(",", "\\,").replace("=", "\\=")

    terms = parse_fields(_text(data))
    # A field's name has no escapes, so only a plain one can be formatted again.
    plain = tuple(term for term in terms if not set(term.field) & set("\\!"))
    formatted = (f"{term.field}{'!=' if term.negated else '='}{escaped(term.value)}" for term in plain)
    assert parse_fields(",".join(formatted)) == plain


@target(
    "shardRange(object.metadata.uid, '0x0000000000000000', '0x8000000000000000')",
    '(shardRange(object.metadata.namespace,"0x4000000000000000","0x10000000000000000"))'
    "|| shardRange( object.metadata.namespace , '0x2000000000000000', '0xa000000000000000' )",
)
def shard_selector(data):
    if (selector := parse_shards(_text(data))) is None:
        assert not data
        return
    again = parse_shards(selector.text)
    assert (again, again.text) == (selector, selector.text)
    written = [int(bound, 16) for bound in re.findall(rb"0x[0-9a-f]+", data)]
    for value in (f"{letter * 3}-{len(data)}-object" for letter in "abcdefgh"):
        point = fnv1a(value.encode())
        inside = any(start <= point < end for start, end in zip(written[::2], written[1::2], strict=True))
        assert selector.matches(ObjectMeta(uid=value, namespace=value)) == inside


@target(Continuation(7, "ns/a\0").encode(), {"v": "meta.k8s.io/v1", "rv": -1, "start": "/a/b\0"})
def continue_token(data):
    """Input that looks like JSON is encoded here, as coverage cannot guide the fuzzer through base64."""
    token = Continuation.decode(_base64(data) if data.startswith(b"{") else _text(data))
    assert token.revision > 0 or token.revision == LATEST
    assert not {"", ".", ".."} & set(token.start.split("/")), "the token points outside its collection"
    token.start.encode()
    assert Continuation.decode(token.encode()) == token


def _base64(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _check_plain(value):
    """Check that the value is within the limits, and survives a round trip through JSON and YAML."""
    assert measure(value)[1] <= MAX_DEPTH
    assert _same(json.loads(msgspec.json.encode(value)), value)
    assert _same(decode_yaml(yaml_dialect.dump(value)).value, value)


@target(_SENT, '{"a": [1e3, -0, 1.5, "\\ud83d\\ude00", null], "a": {"b": true, "b": "0x1F"}}')
def json_body(data):
    value = decode_json(data).value
    assert _same(value, json.loads(data.decode().removeprefix("\ufeff")))
    _check_plain(value)


@target(
    yaml_dialect.dump(_SENT).decode(),
    "---\na: &x {b: [0o7, 1_0, y, ~, .5]}\nc:\n  <<: *x\n  d: !!binary YQ==\n",
    "? e\n: |\n  f\n1: !!float 1\n",
)
def yaml_body(data):
    _check_plain(decode_yaml(data).value)


def _patch(patch, apply):
    """Apply a patch and convert the result to a typed object, as a request does."""
    live, sent = copy.deepcopy(_LIVE), copy.deepcopy(patch)
    try:
        result = apply(live, patch)
    finally:
        assert _same([live, patch], [_LIVE, sent]), "an argument was changed"
    ring = _typed(result)
    assert msgspec.json.decode(msgspec.json.encode(ring), type=Ring) == ring, (
        "the result cannot be decoded again"
    )


def _typed(document):
    documents.check_values(document)
    return documents.typed(RINGS.info, Ring, document)


def _accepted(value):
    return documents.accept(RINGS.info, value, "ns", "web", documents.FieldCheck(in_patch=True))


def _tracked(live, patched):
    new = as_document(_typed(_accepted(patched)))
    return field_manager.record_update(_SCHEMA, live, new, manager="second", now=_NOW)


@target(
    [
        {"op": "add", "path": "/metadata/finalizers/-", "value": "a.io/z"},
        {"op": "copy", "from": "/metadata/labels", "path": "/metadata/annotations"},
        {"op": "move", "from": "/metadata/labels/a", "path": "/metadata/labels/a.io~1b"},
    ],
    [
        {"op": "test", "path": "/spec/slices", "value": 4},
        {"op": "replace", "path": "/spec/paused", "value": False},
        {"op": "remove", "path": "/metadata/managedFields/0/fieldsV1/f:spec"},
    ],
    [{"op": "replace", "path": "", "value": _SENT}],
)
def json_patch(data):
    _patch(decode_json(data).value, lambda live, patch: _tracked(live, patches.json_patch(live, patch)))


@target({"spec": {"paused": None}, "metadata": {"labels": {"c": "d"}}}, _LIVE)
def merge_patch(data):
    def apply(live, patch):
        patched = patches.merge_patch(live, patch)
        assert _same(patches.merge_patch(patched, patch), patched), "the patch is not idempotent"
        return _tracked(live, patched)

    _patch(decode_json(data).value, apply)


@target(
    {"metadata": {"$deleteFromPrimitiveList/finalizers": ["a.io/x"], "finalizers": ["a.io/z"]}},
    {"metadata": {"$setElementOrder/ownerReferences": [{"uid": "1"}], "ownerReferences": [_OWNER]}},
    {
        "metadata": {"ownerReferences": [{"uid": "1", "$patch": "delete"}]},
        "spec": {"$retainKeys": ["slices"]},
    },
    {"spec": {"$patch": "replace", "slices": 4}, "status": {"conditions": [{"type": "Ready"}]}},
)
def strategic_merge_patch(data):
    _patch(
        decode_json(data).value,
        lambda live, patch: _tracked(live, patches.strategic_merge_patch(_SCHEMA, live, patch)),
    )


@target(_SENT, yaml_dialect.dump(_SENT | {"spec": {"slices": 4, "settleSeconds": 2}}).decode())
def apply_patch(data):
    def apply(live, patch):
        config = _accepted(patch)
        documents.check_values(config)
        documents.check_types(RINGS.info, config)
        return field_manager.apply(
            _SCHEMA, live, config, manager="second", force=len(data) % 2 == 0, now=_NOW
        )

    _patch(decode_yaml(data).value, apply)


@target('\x03\x01\x09\x00{"a":1}\n\n \r\n{"b":2}\r\n', "\x00\x00\x00\x00a\nb")
def watch_lines(data):
    """The first bytes say how the rest is cut into chunks, which must make no difference to the lines."""
    sizes, stream, limit = itertools.cycle([size + 1 for size in data[:4]] or [1]), data[4:], 64
    *whole, rest = stream.split(b"\n")
    expected = [line for line in whole if line.strip()]
    splitter, lines, start = LineSplitter(limit), [], 0
    try:
        while start < len(stream):
            end = start + next(sizes)
            lines += splitter.feed(stream[start:end])
            start = end
    except Unreachable:
        assert max(map(len, [*whole, rest])) > limit
        assert lines == expected[: len(lines)]
        return
    assert (lines, len(rest) <= limit) == (expected, True)
    try:
        splitter.finish()
    except Unreachable:
        assert rest.strip()
    else:
        assert not rest.strip(), "a stream that ended in the middle of a line was accepted"
