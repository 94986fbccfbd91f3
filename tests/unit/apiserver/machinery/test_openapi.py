import json
import re

import pytest

from vnodeslice._api.kinds import GROUP, Heartbeat, Ring
from vnodeslice_server.machinery import discovery
from vnodeslice_server.machinery.openapi import openapi_v2, openapi_v3
from vnodeslice_server.machinery.resources import ResourceInfo

VERBS = ("get", "list", "watch", "create", "update", "patch", "delete", "deletecollection")
RESOURCES = [
    ResourceInfo(GROUP, "v1", "rings", Ring, VERBS, short_names=("rg",)),
    ResourceInfo(GROUP, "v1", "heartbeats", Heartbeat, ("create",)),
]
BASE = f"/apis/{GROUP}/v1"
v2_and_v3 = pytest.mark.parametrize("generate", [openapi_v2, openapi_v3])


def schemas(document):
    return document.get("definitions") or document["components"]["schemas"]


@v2_and_v3
def test_paths_follow_the_verbs(generate):
    methods = {path: set(item) - {"parameters"} for path, item in generate(RESOURCES)["paths"].items()}
    assert methods == {
        f"{BASE}/rings": {"get"},
        f"{BASE}/namespaces/{{namespace}}/rings": {"get", "post", "delete"},
        f"{BASE}/namespaces/{{namespace}}/rings/{{name}}": {"get", "put", "patch", "delete"},
        f"{BASE}/namespaces/{{namespace}}/heartbeats": {"post"},
    }


@v2_and_v3
def test_references_and_definitions_match_and_identifiers_are_unique(generate):
    document = generate(RESOURCES)
    text = json.dumps(document)
    assert set(re.findall(r'"\$ref": "#[^"]*/([^"/]+)"', text)) == set(schemas(document))
    identifiers = re.findall(r'"operationId": "(\w+)"', text)
    assert len(set(identifiers)) == len(identifiers) == 9


def test_v2_defines_nothing_under_kube_apiservers_names():
    assert [
        name for name in schemas(openapi_v2(RESOURCES)) if not name.startswith("io.k8s.loadbalance.")
    ] == []


def test_a_field_shows_its_bounds_and_default():
    spec = schemas(openapi_v3(RESOURCES))["io.k8s.loadbalance.v1.RingSpec"]["properties"]
    assert spec["slices"]["description"].endswith("From 1 to 65536. Defaults to 256.")
    assert (spec["settleSeconds"]["minimum"], spec["paused"]["default"]) == (0, False)


def test_both_forms_of_discovery_agree():
    legacy = discovery.resource_list(RESOURCES)["resources"]
    (version,) = discovery.aggregated(RESOURCES)["items"][0]["versions"]
    assert [item["name"] for item in legacy] == ["heartbeats", "rings"]
    assert [(item["name"], item["kind"], item["verbs"], item.get("shortNames")) for item in legacy] == [
        (item["resource"], item["responseKind"]["kind"], item["verbs"], item.get("shortNames"))
        for item in version["resources"]
    ]
