"""A member of a release and a current one place every key alike, and serve the same health port.

The two share rings of two slices, and each reports the work that it is given. The rules of placement are
written out again here, apart from the client's code, and pinned by literal hashes. One key in the right slice
could be luck, so each rule is tried on many keys.
"""

import hashlib
import json
import time
from types import SimpleNamespace

import pytest
import requests

from tests.compatibility.comparison import breaking_changes
from tests.compatibility.http_surface import describe_metrics, describe_shape
from tests.compatibility.releases import PROGRAMS
from tests.support import API, Api, wait_for
from vnodeslice_tools.fleet.replicas import Fleet

MODES = ["Name", "Namespace", "UID"]
RBAC = "rbac.authorization.k8s.io/v1"
COPIES = 12
PINNED_HASHES = [
    ("Name", "default/web-0", "0x53842afe623a6f1e"),
    ("Name", "/node-1", "0xdb740b02bdd2653b"),
    ("Name", "node-1", "0xdb740b02bdd2653b"),
    ("Name", "default/grüße-世界", "0x1706385098b440b7"),
    ("Namespace", "default", "0x37a8eec1ce19687d"),
    ("Namespace", "default/web-0", "0x37a8eec1ce19687d"),
    ("Namespace", "/node-1", "0xe3b0c44298fc1c14"),
    ("Namespace", "grüße/世界", "0x8285d1ad84c6b6e4"),
    ("UID", "3f2504e0-4f89-41d3-9a0c-0305e82c3301", "0x3fde1cd4be7e9771"),
    ("UID", "grüße-世界", "0xb6535d3436c05279"),
]
# Each is used as the key of `Member.hold`, and as the name of a singleton.
KEYS = [
    key
    for number in range(COPIES)
    for key in (f"{number}-bare", f"{number}-ns/a", f"/{number}-b", f"{number}-ü/世界")
]


def hash_of(shard_by, text):
    if shard_by != "UID":
        return int(hashlib.sha256(text.encode()).hexdigest()[:16], 16)
    value = 0xCBF29CE484222325
    for byte in text.encode():
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value


def hash_of_singleton(shard_by, name):
    return hash_of(shard_by, name.partition("/")[0] if shard_by == "Namespace" else name)


def hash_of_hold_key(shard_by, key):
    """Unlike a singleton's name, a key without a slash stands for a cluster-scoped object."""
    return hash_of_singleton(shard_by, f"/{key}" if shard_by == "Name" and "/" not in key else key)


def hash_of_object(shard_by, metadata):
    return hash_of_hold_key(shard_by, metadata["uid"] if shard_by == "UID" else key_of(metadata))


def key_of(metadata):
    return f"{metadata.get('namespace', '')}/{metadata['name']}"


def create_parents(api, prefix):
    """Create Roles and ClusterRoles, whose names may be any text. Each has one child of each sort."""
    parents, labels = [], {"placement": prefix}
    for number in range(COPIES):
        namespace = api.create("/api/v1/namespaces", {"metadata": {"name": f"{prefix}-{number}"}})
        scope = f"namespaces/{namespace['metadata']['name']}"
        for path, name in [
            (f"{scope}/roles", "plain"),
            (f"{scope}/roles", "grüße-世界"),
            ("clusterroles", f"{prefix}-{number}-ü"),
        ]:
            parent = api.create(f"/apis/{RBAC}/{path}", {"metadata": {"name": name, "labels": labels}})
            metadata, child = parent["metadata"], {"generateName": "child-", "labels": labels}
            owner = {"apiVersion": RBAC, "kind": parent["kind"], "name": name, "uid": metadata["uid"]}
            by_reference = child | {"ownerReferences": [owner | {"controller": True}]}
            by_key = child | {"annotations": {"parent": key_of(metadata)}}
            api.create(f"/api/v1/{scope}/configmaps", {"metadata": by_reference})
            api.create(f"/api/v1/namespaces/{prefix}/secrets", {"metadata": by_key})
            parents.append(metadata)
    return parents


@pytest.fixture(scope="module")
def rings(sandbox, released, current, tmp_path_factory):
    directory, trees = tmp_path_factory.mktemp("members"), {"released": released, "current": current}
    with Api(sandbox) as api, Fleet(directory / "fleet", sandbox.kubeconfig) as fleet:
        namespace = api.create("/api/v1/namespaces", {"metadata": {"generateName": "p-"}})["metadata"]["name"]
        path = f"{API}/namespaces/{namespace}"
        for shard_by in MODES:
            spec = {"slices": 2, "shardBy": shard_by, "settleSeconds": 0}
            api.create(f"{path}/rings", {"metadata": {"name": shard_by.lower()}, "spec": spec})
        settings = directory / "settings.json"
        settings.write_text(
            json.dumps({"namespace": namespace, "selector": f"placement={namespace}", "keys": KEYS})
        )
        for identity, tree in trees.items():
            program = [PROGRAMS / "report_placement.py", identity, settings]
            fleet.launch(identity, *program, PYTHONPATH=tree.pythonpath)

        def report(identity, shard_by):
            fleet.replicas[identity].send("report")
            return json.loads(fleet.replicas[identity].receive())[shard_by]

        def owned_ranges():
            slices = api.read(f"{path}/virtualnodeslices", fieldSelector="status.phase=Active")["items"]
            ranges = {
                (vslice["spec"]["ring"], vslice["status"]["owner"]["identity"]): vslice["spec"]
                for vslice in slices
            }
            return len(ranges) == 2 * len(MODES) and ranges

        parents = create_parents(api, namespace)
        ranges = wait_for(owned_ranges, "each member to own one slice of each ring", timeout=90, interval=0.2)
        for identity, tree in trees.items():
            tree.assert_imported_by(fleet.replicas[identity].process.pid)
        yield SimpleNamespace(report=report, parents=parents, ranges=ranges)


def get(port, path, **params):
    with requests.Session() as session:
        session.trust_env = False
        return session.get(f"http://127.0.0.1:{port}{path}", params=params, timeout=30)


def expected_work(rings, identity, shard_by):
    spec = rings.ranges[shard_by.lower(), identity]
    owned = range(int(spec["start"], 16), int(spec["end"], 16))
    assert owned in (range(2**63), range(2**63, 2**64))
    children = ["ConfigMap"] if shard_by == "UID" else ["ConfigMap", "Secret"]
    return {
        "reconciled": {
            key_of(each): children for each in rings.parents if hash_of_object(shard_by, each) in owned
        },
        "singletons": sorted(name for name in KEYS if hash_of_singleton(shard_by, name) in owned),
        "held": sorted(key for key in KEYS if hash_of_hold_key(shard_by, key) in owned),
    }


def settled_report(rings, identity, shard_by):
    """Ask until the member reports the expected work, or until time is up."""
    expected, deadline = expected_work(rings, identity, shard_by), time.monotonic() + 20
    while (report := rings.report(identity, shard_by))["work"] != expected and time.monotonic() < deadline:
        pass
    return report


@pytest.mark.parametrize("identity", ["released", "current"])
@pytest.mark.parametrize("shard_by", MODES)
def test_a_member_gets_exactly_the_work_that_hashes_into_its_slice(rings, shard_by, identity):
    report = settled_report(rings, identity, shard_by)
    assert report["work"] == expected_work(rings, identity, shard_by)
    for mode, key, pinned in PINNED_HASHES:
        if mode == shard_by:
            assert get(report["port"], "/key", key=key, format="json").json()["hash"] == pinned, key


@pytest.mark.parametrize(("shard_by", "key", "pinned"), PINNED_HASHES)
def test_the_rules_in_this_file_give_the_pinned_hashes(shard_by, key, pinned):
    assert hash_of_hold_key(shard_by, key) == int(pinned, 16)


def test_the_routes_and_metrics_of_the_health_port_are_kept(rings):
    def describe(identity):
        report = settled_report(rings, identity, "Name")
        port, key = report["port"], next(iter(report["work"]["reconciled"]))
        return {
            **{path: get(port, path).status_code for path in ("/livez", "/healthz", "/readyz")},
            "/key": describe_shape(get(port, "/key", key=key, format="json").json()),
            "/metrics": describe_metrics(get(port, "/metrics").text),
        }

    old = describe("released")
    assert breaking_changes(old, describe("current")) == []
    assert {"success", "error", "permanent_error", "conflict", "requeue"} <= old["/metrics"][
        "vnodeslice_reconciles"
    ]["labels"]["result"].keys()
    assert "epoch" in old["/key"]["slice"]
