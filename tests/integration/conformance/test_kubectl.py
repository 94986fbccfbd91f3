"""Tests the API with the real kubectl."""

import json
import subprocess

import pytest
import yaml

from tests.integration.conformance.rings import ring
from tests.support import API, wait_for

LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


@pytest.fixture
def kubectl(sandbox, api, namespace):
    wait_for(lambda: api.get(f"/openapi/v3{API}").ok, "kube-apiserver to serve our OpenAPI")

    def run(command, *more, document=None, check=True):
        source = ["-f", "-"] if document else []
        text = yaml.safe_dump(document) if document else None
        result = sandbox.kubectl("-n", namespace, *command.split(), *more, *source, input=text, check=check)
        assert not check or result.stderr == ""
        return result.stdout if check else result

    return run


def rows(text):
    return [line.split() for line in text.splitlines()]


def test_get(kubectl, rings, namespace):
    rings.create("db", {"slices": 5})
    web = rings.create("web", labels={"tier": "y"})
    assert [row[:-1] for row in rows(kubectl("get rings"))] == [
        ["NAME", "MEMBERS", "SLICES", "MOVING", "READY"],
        ["db", "0", "0/5", "0", "False"],
        ["web", "0", "0/1", "0", "False"],
    ]
    assert kubectl("get rings -l tier=y -o name") == "ring.loadbalance.k8s.io/web\n"
    assert [namespace, "web"] in [row[:2] for row in rows(kubectl("get rings -A"))]
    assert yaml.safe_load(kubectl("get ring web -o yaml --show-managed-fields")) == web
    chunked = rows(kubectl("get vns --chunk-size 2 --field-selector spec.ring=db --no-headers"))
    assert [row[0] for row in chunked] == [f"db-0000{index}" for index in range(5)]
    wide = dict(zip(*rows(kubectl("get vns web-00000 -o wide")), strict=True))
    assert (wide["PHASE"], wide["START"], wide["END"]) == ("Pending", "0x" + "0" * 16, "0x1" + "0" * 16)


def test_get_watch(sandbox, api, rings, namespace):
    rings.create("first")
    command = [sandbox.directory / "bin" / "kubectl", "--kubeconfig", sandbox.kubeconfig, "-n", namespace]
    command += [
        "--cache-dir",
        sandbox.directory / "run" / "kubectl",
        "get",
        "rings",
        "-w",
        "--output-watch-events",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            lines = (line.split()[:2] for line in process.stdout)
            assert [next(lines), next(lines)] == [["EVENT", "NAME"], ["ADDED", "first"]]
            api.create(rings.path, ring("second"))
            assert next(lines) == ["ADDED", "second"]
            api.delete(rings.at("first"))
            assert next(line for line in lines if line[0] != "MODIFIED") == ["DELETED", "first"]
        finally:
            process.kill()


def test_describe_and_api_resources(kubectl, rings):
    rings.create("web")
    described = rows(kubectl("describe ring web"))
    assert ["Shard", "By:", "Name"] in described
    assert ["Type:", "Ready"] in described
    listed = rows(kubectl("api-resources --api-group loadbalance.k8s.io --no-headers"))
    assert [row[0] for row in listed] == ["heartbeats", "members", "rings", "virtualnodeslices"]


@pytest.mark.parametrize("output", ["plaintext", "plaintext-openapiv2"])
def test_explain(kubectl, api, output):
    wait_for(lambda: "loadbalance" in api.get("/openapi/v2").text, "kube-apiserver to merge our OpenAPI")
    explained = " ".join(kubectl("explain ring.spec --output", output).split())
    assert "slices <integer> How many slices the hash space is cut into." in explained
    assert "Defaults to 256." in explained
    assert "member <" in kubectl("explain heartbeat.spec --output", output).replace("\t", " ")


def test_kube_apiservers_own_definitions_are_left_alone(api):
    wait_for(lambda: "loadbalance" in api.get("/openapi/v2").text, "kube-apiserver to merge our OpenAPI")
    definitions = api.read("/openapi/v2")["definitions"]
    assert "selfLink" in definitions["io.k8s.apimachinery.pkg.apis.meta.v1.ObjectMeta"]["properties"]
    assert [name for name in definitions if name.endswith("_v2")] == []


def test_client_side_apply_and_diff(kubectl, api, rings):
    first = ring("web", {"paused": True}, labels={"a": "1"}, finalizers=["a.io/a", "a.io/b"])
    second = ring("web", {"leaseDurationSeconds": 20}, finalizers=["a.io/c", "a.io/a"])
    assert kubectl("apply", document=first).endswith(" created\n")
    assert kubectl("apply", document=first).endswith(" unchanged\n")
    rings.settled("web")
    assert kubectl("diff", document=first) == ""
    difference = kubectl("diff", document=second, check=False)
    assert (difference.returncode, difference.stderr) == (1, "")
    assert "+  leaseDurationSeconds: 20" in difference.stdout

    kubectl("patch ring web -p", json.dumps({"metadata": {"finalizers": ["a.io/theirs"]}}))
    assert kubectl("apply", document=second).endswith(" configured\n")
    live = api.read(rings.at("web"))
    assert (live["spec"]["paused"], live["spec"]["leaseDurationSeconds"]) == (False, 20)
    assert sorted(live["metadata"]["finalizers"]) == ["a.io/a", "a.io/c", "a.io/theirs"]
    assert "labels" not in live["metadata"]


def test_server_side_apply(kubectl, api, rings):
    kubectl("apply --server-side --field-manager helm", document=ring("web", {"leaseDurationSeconds": 20}))
    other = ring("web", {"leaseDurationSeconds": 30})
    refused = kubectl("apply --server-side", document=other, check=False)
    assert 'conflict with "helm": .spec.leaseDurationSeconds' in refused.stderr
    kubectl("apply --server-side --force-conflicts", document=other)
    assert rings.settled("web")["spec"]["leaseDurationSeconds"] == 30
    assert kubectl("diff --server-side", document=other) == ""
    kubectl("apply --server-side", document=ring("web"))
    assert api.read(rings.at("web"))["spec"]["leaseDurationSeconds"] == 10


def test_moving_from_client_side_to_server_side_apply(kubectl, api, rings):
    kubectl("apply", document=ring("web", {"leaseDurationSeconds": 20}, labels={"dropped": "later"}))
    rings.settled("web")
    kubectl("apply --server-side", document=ring("web", {"leaseDurationSeconds": 30}))
    metadata = api.read(rings.at("web"))["metadata"]
    assert "labels" not in metadata
    assert json.loads(metadata["annotations"][LAST_APPLIED])["spec"]["leaseDurationSeconds"] == 30


def test_validation(kubectl, rings):
    misspelt = ring("web", {"slice": 4})
    assert 'unknown field "spec.slice"' in kubectl("create", document=misspelt, check=False).stderr
    warned = kubectl("create --validate=warn --dry-run=server", document=misspelt, check=False)
    assert (warned.returncode, warned.stderr) == (0, 'Warning: unknown field "spec.slice"\n')
    invalid = kubectl("apply", document=ring("web", {"slices": 0}), check=False)
    assert invalid.stderr.startswith('The Ring "web" is invalid: spec.slices: Invalid value: 0')
    assert rings.names() == []


def test_patch_label_wait_and_delete(kubectl, api, rings):
    rings.create("web", {"leaseDurationSeconds": 3600})
    kubectl("patch ring web -p", '{"spec": {"warmTimeoutSeconds": 7}}')
    kubectl("patch ring web --type merge -p", '{"spec": {"drainTimeoutSeconds": 8}}')
    kubectl(
        "patch ring web --type json -p", '[{"op": "replace", "path": "/spec/maxSlicesPerMember", "value": 9}]'
    )
    spec = api.read(rings.at("web"))["spec"]
    assert (spec["warmTimeoutSeconds"], spec["drainTimeoutSeconds"], spec["maxSlicesPerMember"]) == (7, 8, 9)
    kubectl("label vns web-00000 hot=yes")
    assert kubectl("get vns -l hot=yes -o name") == "virtualnodeslice.loadbalance.k8s.io/web-00000\n"

    assert "timed out" in kubectl("wait ring/web --for condition=Ready --timeout 1s", check=False).stderr
    uid = rings.join("web", "m")["metadata"]["uid"]
    kubectl("wait ring/web --for condition=Ready --timeout 60s")
    kubectl("delete member m --wait=false")
    kubectl("wait member/m --for jsonpath={.status.phase}=Leaving --timeout 60s")
    api.create(f"{rings.base}/heartbeats", {"spec": {"member": {"name": "m", "uid": uid}, "stopped": True}})
    kubectl("delete ring web --timeout 60s")
    assert kubectl("get rings,members,vns -o name") == ""
