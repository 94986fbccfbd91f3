"""Describes the routes, fields and metrics of a running server or member, for `comparison.py`."""

import re

from prometheus_client.parser import text_string_to_metric_families

from tests.support import API

DISCOVERY = ["/apis", "/apis/loadbalance.k8s.io", API, "/openapi/v2", f"/openapi/v3{API}"]
PROBES = ["/livez", "/readyz", "/healthz"]
OTHER_ROUTES = ["/version", "/openapi/v3", "/metrics", f"{API}/metrics"]
STORED_RESOURCES = ["rings", "members", "virtualnodeslices"]
AGGREGATED_DISCOVERY = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
TABLE = "application/json;g=meta.k8s.io;v=v1;as=Table"
# The values of these labels depend on the traffic or on the installation. All other values are pinned.
OPEN_ENDED_LABELS = {"code", "flow_schema", "member", "priority_level", "ring", "ring_namespace", "version"}


def describe_document(value):
    """Drop the prose from a JSON document, and turn its lists into dicts so that they may grow."""
    if isinstance(value, list):
        return {_name_of(item): describe_document(item) for item in value}
    if not isinstance(value, dict):
        return value
    described = {
        name: describe_document(child)
        for name, child in value.items()
        if not (name in ("description", "summary") and isinstance(child, str))
    }
    if isinstance(value.get("required"), list):
        for name in described.pop("required"):
            described["properties"][name]["required"] = True
    return described


def _name_of(item):
    if not isinstance(item, dict):
        return str(item)
    names = [
        item[key] for key in ("name", "resource", "subresource", "$ref", "kind", "version") if key in item
    ]
    names += [item["metadata"]["name"]] if "metadata" in item else []
    return " ".join(names) or repr(describe_document(item))


def describe_shape(value):
    """Keep the names of a JSON document's fields, and drop their values."""
    if isinstance(value, list):
        return {"items": describe_shape(value[0])} if value else {}
    return {name: describe_shape(child) for name, child in value.items()} if isinstance(value, dict) else {}


def describe_metrics(text):
    described = {}
    for family in text_string_to_metric_families(text):
        labels = {}
        for sample in family.samples:
            for label, value in sample.labels.items():
                labels.setdefault(label, {}).update({} if label in OPEN_ENDED_LABELS else {value: {}})
        described[family.name] = {"type": family.type, "labels": labels}
    return described


def describe_routes(api):
    """`api` must go straight to a replica, because kube-apiserver answers some of these paths itself."""

    def accepting(media_type, path):
        reply = api.get(path, headers={"Accept": media_type})
        assert reply.ok, reply.text
        return reply.json()

    described = {path: describe_document(api.read(path)) for path in DISCOVERY}
    described["aggregated discovery"] = describe_document(accepting(AGGREGATED_DISCOVERY, "/apis"))
    for plural in STORED_RESOURCES:
        columns = accepting(TABLE, f"{API}/{plural}")["columnDefinitions"]
        described[f"columns of {plural}"] = describe_document(columns)
    checks = [
        f"{probe}/{name}"
        for probe in PROBES
        for name in re.findall(r"^\[[+-]\](\S+)", api.get(f"{probe}?verbose").text, re.MULTILINE)
    ]
    for path in [*PROBES, *checks, *OTHER_ROUTES]:
        reply = api.get(path)
        described[path] = {"status": reply.status_code, "type": reply.headers["Content-Type"]}
    return described
