"""Bad requests through kube-apiserver: each gets a 4xx Status that names the cause, and changes nothing."""

import base64
import json

import pytest

from tests.integration.conformance.rings import APPLY, JSON_PATCH, MERGE_PATCH, STRATEGIC_PATCH, Rings, ring
from tests.support import Api
from vnodeslice_server.machinery.limits import MAX_BODY_BYTES, MAX_DEPTH

JSON, YAML = "application/json", "application/yaml"
DEEP = '{"spec":' * (MAX_DEPTH + 1) + "1" + "}" * (MAX_DEPTH + 1)
BOMB = "a0: &a0 x\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))
MANY_LABELS = {f"label-{number}": "" for number in range(20_000)}


def new(spec=None, **metadata):
    return json.dumps(ring("new", spec, **metadata))


def token(**content):
    return base64.urlsafe_b64encode(json.dumps({"v": "meta.k8s.io/v1", **content}).encode()).rstrip(b"=")


@pytest.fixture(scope="module")
def rings(sandbox):
    with Api(sandbox) as api:
        namespace = api.create("/api/v1/namespaces", {"metadata": {"generateName": "test-"}})
        rings = Rings(api, namespace["metadata"]["name"])
        rings.web = rings.create("web")
        yield rings


def check(rings, reply, code, cause):
    status = reply.json()
    assert (reply.status_code, status["kind"], status["code"]) == (code, "Status", code), reply.text[:500]
    assert cause in status["message"]
    assert status["message"].isprintable()
    assert len(reply.content) < 200_000
    assert rings.api.read(rings.path)["items"] == [rings.web]


CREATES = {
    "too large": (JSON, " " * MAX_BODY_BYTES + "{}", 413, "limit is 3145728"),
    "too deep": (JSON, DEEP, 400, "nested"),
    "far too deep": (JSON, "[" * 1_000_000, 400, "nested"),
    "too deep in YAML": (YAML, "- " * 100_000, 400, "nested"),
    "alias bomb": (YAML, BOMB, 413, "values"),
    "too many values": (JSON, json.dumps({"spec": [{}] * 500_000}), 413, "values"),
    "too many labels": (JSON, new(labels=MANY_LABELS), 413, "values"),
    "empty": (JSON, "", 400, "JSON"),
    "cut short": (JSON, new()[:-5], 400, "JSON"),
    "not an object": (JSON, "[]", 400, "object"),
    "not UTF-8": (JSON, b'{"a": "\xff"}', 400, "UTF-8"),
    "lone surrogate": (JSON, new(annotations={"a": "\ud800"}), 400, "surrogate"),
    "NaN": (JSON, new({"slices": float("nan")}), 400, "NaN"),
    "huge number": (JSON, '{"spec": {"slices": ' + "9" * 10_000 + "}}", 400, "out of range"),
    "past int64": (JSON, new(generation=2**64), 422, "metadata.generation"),
    "protobuf": ("application/vnd.kubernetes.protobuf", "k8s\0", 415, "application/json"),
    "other kind": (JSON, '{"kind": "Member"}', 400, "Member"),
    "metadata of the wrong type": (JSON, '{"metadata": []}', 400, "metadata"),
    "name with a slash": (JSON, json.dumps(ring("../a")), 422, "metadata.name"),
    "name with a newline": (JSON, json.dumps(ring("a\n")), 422, "metadata.name"),
    "long name": (JSON, json.dumps(ring("a" * 58)), 422, "57"),
    "enormous name": (JSON, json.dumps(ring("a" * 1_000_000)), 422, "57"),
    "bad prefix": (JSON, json.dumps(ring("", generateName="Bad_")), 422, "metadata.generateName"),
    "resourceVersion": (JSON, new(resourceVersion="1"), 400, "resourceVersion"),
    "no slices": (JSON, new({"slices": 0}), 422, "spec.slices"),
    "large annotations": (JSON, new(annotations={"a": "x" * 300_000}), 422, "metadata.annotations"),
}
PATCHES = {
    "10,001 operations": (
        JSON_PATCH,
        [{"op": "test", "path": "/kind", "value": "Ring"}] * 10_001,
        413,
        "10000",
    ),
    "copy bomb": (
        JSON_PATCH,
        [{"op": "copy", "from": "", "path": f"/{n}"} for n in range(99)],
        422,
        "copies",
    ),
    "not a list": (JSON_PATCH, {}, 400, "array"),
    "replaces the object": (JSON_PATCH, [{"op": "replace", "path": "", "value": 1}], 422, "object"),
    "removes the metadata": (JSON_PATCH, [{"op": "remove", "path": "/metadata"}], 400, "name"),
    "not an object": (MERGE_PATCH, None, 400, "object"),
    "wrong type": (MERGE_PATCH, {"metadata": {"labels": [1]}}, 422, "metadata.labels"),
    "too many labels": (MERGE_PATCH, {"metadata": {"labels": MANY_LABELS}}, 413, "values"),
    "unknown directive": (STRATEGIC_PATCH, {"$patch": "\x1b[2J"}, 400, "patch type"),
    "applies a wrong type": (APPLY, ring("web", {"paused": {"a": []}}), 422, "spec.paused"),
    "applies an item without its key": (APPLY, ring("web", ownerReferences=[{}]), 422, "uid"),
    "applies an item twice": (APPLY, ring("web", finalizers=["a.io/b"] * 2), 400, "duplicate"),
    "applies too many labels": (APPLY, ring("web", labels=MANY_LABELS), 413, "values"),
    "applies no kind": (APPLY, {"metadata": {"name": "web"}}, 400, "kind"),
    "plain JSON": (JSON, {}, 415, MERGE_PATCH),
}
QUERIES = {
    "mangled token": ({"continue": "%%%"}, "continue"),
    "token without a version": ({"continue": token(rv=0, start="a\0")}, "continue"),
    "token with path traversal": ({"continue": token(rv=1, start="../../a\0")}, "continue"),
    "token with a huge version": ({"continue": token(rv=10**30, start="a\0")}, "continue"),
    "token with a lone surrogate": ({"continue": token(rv=1, start="\ud800")}, "continue"),
    "label selector": ({"labelSelector": "a in (\n"}, "unable to parse"),
    "expensive selector": (
        {"watch": "1", "labelSelector": ",".join(f"!a{n}" for n in range(999))},
        "64 terms",
    ),
    "field selector": ({"fieldSelector": "a=b=c"}, "selector"),
    "unknown field": ({"fieldSelector": "spec.\x1b=1"}, "spec."),
    "version": ({"resourceVersion": "soon"}, "soon"),
    "negative version": ({"resourceVersion": "-1"}, "-1"),
    "huge version": ({"resourceVersion": "9" * 5000}, "999"),
    "version of a watch": ({"watch": "1", "resourceVersion": "²"}, "ersion"),
    "limit": ({"limit": "1e3"}, "limit"),
    "timeout of a watch": ({"watch": "1", "timeoutSeconds": "9" * 400}, "timeoutSeconds"),
}
DELETES = {
    "not JSON": ("{", 400, "JSON"),
    "not an object": ("[]", 400, "object"),
    "preconditions of the wrong type": ('{"preconditions": {"uid": 1}}', 400, "uid"),
    "dryRun of the wrong type": ('{"dryRun": "All"}', 400, "dryRun"),
    "unknown policy": ('{"propagationPolicy": "Sideways"}', 422, "propagationPolicy"),
}


@pytest.mark.parametrize("case", CREATES)
def test_bad_create(rings, case):
    media_type, body, *expected = CREATES[case]
    check(rings, rings.api.post(rings.path, data=body, headers={"Content-Type": media_type}), *expected)


def test_a_chunked_body_is_limited_too(rings):
    chunks = (b" " * 65_536 for _ in range(MAX_BODY_BYTES // 65_536 + 1))
    check(rings, rings.api.post(rings.path, data=chunks, headers={"Content-Type": JSON}), 413, "limit")


@pytest.mark.parametrize("case", PATCHES)
def test_bad_patch(rings, case):
    media_type, body, *expected = PATCHES[case]
    path = rings.at("web") + "?fieldManager=test"
    check(
        rings, rings.api.patch(path, data=json.dumps(body), headers={"Content-Type": media_type}), *expected
    )


@pytest.mark.parametrize("case", QUERIES)
def test_bad_query(rings, case):
    params, cause = QUERIES[case]
    check(rings, rings.api.get(rings.path, params=params), 400, cause)


@pytest.mark.parametrize("case", DELETES)
def test_bad_delete(rings, case):
    body, *expected = DELETES[case]
    check(rings, rings.api.delete(rings.at("web"), data=body, headers={"Content-Type": JSON}), *expected)


@pytest.mark.parametrize(
    "spec", [None, [], {"member": {"name": "a"}}, {"member": 1, "ready": [None]}], ids=repr
)
def test_bad_heartbeat(rings, spec):
    check(rings, rings.api.post(f"{rings.base}/heartbeats", json={"spec": spec}), 422, "spec")


def test_warnings_about_unknown_fields_are_escaped_and_bounded(rings):
    unknown = {f'x{number}"\r\nSet-Cookie: é' + "y" * 200: 1 for number in range(2000)}
    reply = rings.api.post(rings.path, json=ring("new", unknown), params={"dryRun": "All"})
    assert reply.status_code == 201
    assert "Set-Cookie" not in reply.headers
    assert reply.headers["Warning"].startswith('299 - "unknown field \\"spec.x0')
    assert len(reply.headers["Warning"]) < 16_384
