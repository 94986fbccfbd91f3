"""Text, numbers, times and models stay the same on the way to the real kube-apiserver and back."""

import asyncio
import re
from datetime import UTC, datetime, timedelta, timezone

import pytest
from kubernetes import client

from tests.support import wait_for
from vnodeslice import ApiError
from vnodeslice._informer.models import to_model
from vnodeslice._informer.plain import MICRO_TIME_FIELDS, to_plain
from vnodeslice_tools.cluster import Cluster

DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
NOON = datetime(2030, 1, 2, 12, tzinfo=UTC)

# These are all characters of the basic plane, and the first and last two of each other plane.
POINTS = [*range(0xD800), *range(0xE000, 0x10000)]
POINTS += [plane << 16 | low for plane in range(1, 17) for low in (0, 1, 0xFFFE, 0xFFFF)]
TEXTS = ["".join(map(chr, POINTS[start : start + 256])) for start in range(0, len(POINTS), 256)]
TEXTS += [f" a {c} b{c}{c}--- {c}" for c in "\t\r\n\x7f\x85\xa0\u2028\u2029\ufeff\U0001f600"]
TEXTS += ["", "<<", "~", "null", "yes", "0x10", "1e3", "2030-01-02", "\\", "\\\x85", "\\u0085", '":', "? a"]
TEXTS += [c * length for c in "k\xe9" for length in range(1020, 1026)] + ['":' * 600, "\x85" * 200]
NUMBERS = [0, 2**53 + 1, 2**63 - 1, -(2**63), 10**20, 12345678901234567000]
NUMBERS += [1.0, 1e3, 0.1, 1e-7, 1e16, 1e22, 5e-324, 1.7976931348623157e308, 0.30000000000000004]


@pytest.fixture
def handle(env):
    async def run(body, **fields):
        """Return the outcome of `body` as the handler of a ConfigMap."""
        outcome = asyncio.get_running_loop().create_future()

        async def reconcile(request):
            if not outcome.done():
                try:
                    outcome.set_result(await body(request))
                except BaseException as error:
                    outcome.set_exception(error)

        env.create_ring(slices=1)
        env.create("a", **fields)
        await env.start(reconcile)
        return await asyncio.wait_for(outcome, 60)

    return run


@pytest.fixture
def note(api, namespace):
    """`note(name, **fields)` is a manifest of a custom resource that keeps any field."""
    group = f"{namespace}.example.org"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"plural": "notes", "kind": "Note"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    api.create(DEFINITIONS, {"metadata": {"name": f"notes.{group}"}, "spec": spec})
    wait_for(lambda: api.get(f"/apis/{group}/v1").ok and api.get(f"/apis/{group}/v1/notes").ok, "the CRD")
    yield lambda name, **fields: manifest(f"{group}/v1", "Note", name, **fields)
    api.delete(f"{DEFINITIONS}/notes.{group}")


def manifest(api_version, kind, name, **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}


async def test_each_kind_of_write_keeps_text_keys_and_numbers(handle, note):
    spec = {"texts": TEXTS, "keys": dict.fromkeys(TEXTS, 1), "numbers": NUMBERS}
    data = {f"k{index}": text for index, text in enumerate(TEXTS)}

    async def body(request):
        assert request.object["data"] == request.model(client.V1ConfigMap).data == {"all": "".join(TEXTS)}
        operation = {"op": "add", "path": "/spec", "value": spec}
        return (await request.patch({"data": data}, strategic=True))["data"], {
            "create": await request.create(note("create", spec=spec)),
            "apply": await request.apply(note("apply", spec=spec)),
            "merge": await request.patch({"spec": spec}, of=await request.create(note("merge"))),
            "json": await request.patch([operation], of=await request.create(note("json"))),
        }

    strategic, stored = await handle(body, data={"all": "".join(TEXTS)})
    assert [key for key in data if strategic[key] != data[key]] == []
    for verb, each in stored.items():
        assert each["spec"]["numbers"] == NUMBERS, verb
        assert [a for a, b in zip(TEXTS, each["spec"]["texts"], strict=True) if a != b] == [], verb
        assert each["spec"]["keys"].keys() ^ set(TEXTS) == set(), verb


def test_the_commands_apply_keeps_text(sandbox, namespace):
    item = manifest("v1", "ConfigMap", "a", data={"a": "\U0001f600 \x85"})
    item["metadata"]["namespace"] = namespace
    with Cluster(sandbox.kubeconfig) as cluster:
        assert cluster.apply(item)["data"] == item["data"]


async def test_times_bytes_and_models_are_written_as_the_server_reads_them(env, handle):
    events = f"/apis/events.k8s.io/v1/namespaces/{env.namespace}/events"
    about = {"kind": "ConfigMap", "name": "a", "namespace": env.namespace}
    env.api.create(
        f"/api/v1/namespaces/{env.namespace}/events", {"metadata": {"name": "old"}, "involvedObject": about}
    )
    old = env.api.read(f"{events}/old")
    assert old["eventTime"] is None

    async def body(request):
        event = to_model(old, client.EventsV1Event)
        assert event.event_time is None
        event.metadata.labels = {"by": "patch"}
        patched = await request.patch(event, of=event)
        assert patched | {"metadata": None} == old | {"metadata": None}
        event.metadata.labels, event.metadata.managed_fields = {"by": "apply"}, None
        assert (await request.apply(event, owned=False))["metadata"]["labels"] == {"by": "apply"}

        # A MicroTime on a whole second must still have its six decimals.
        east = NOON.astimezone(timezone(timedelta(hours=2)))
        lease = await request.apply(
            manifest("coordination.k8s.io/v1", "Lease", "a", spec={"renewTime": east})
        )
        lease = await request.patch([{"op": "add", "path": "/spec/acquireTime", "value": NOON}], of=lease)
        assert lease["spec"] == dict.fromkeys(["renewTime", "acquireTime"], "2030-01-02T12:00:00.000000Z")
        model = to_model(lease, client.V1Lease)
        assert model.spec.renew_time == NOON
        assert await request.patch(model, of=lease) == lease
        with pytest.raises(ApiError, match="2030-01-02T12:00:00"):
            await request.patch({"spec": {"renewTime": NOON.replace(tzinfo=None)}}, of=lease)

        secret = client.V1Secret(**manifest("v1", "Secret", "a", data={"raw": b"\xff\0", "text": "/wA="}))
        assert (await request.apply(secret))["data"] == {"raw": "/wA=", "text": "/wA="}

        role = manifest("rbac.authorization.k8s.io/v1", "Role", "a b:c?d#e+\xe9\n")
        stored = await request.patch({"rules": []}, of=await request.apply(role))
        assert (await request.delete(stored))["details"]["name"] == role["metadata"]["name"]

    await handle(body)


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def test_the_objects_of_a_cluster_are_the_same_after_being_models(api, namespace):
    probe = {"httpGet": {"port": "http"}}
    container = {"name": "a", "image": "a", "livenessProbe": probe, "resources": {"limits": {"cpu": 0.5}}}
    template = {"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [container]}}
    deployment = {"selector": {"matchLabels": {"a": "b"}}, "template": template}
    policy = {"ingress": [{"from": [{"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.0.0.0/9"]}}]}, {}]}
    for group, plural, spec in (
        ("apps", "deployments", deployment),
        ("networking.k8s.io", "networkpolicies", policy),
    ):
        api.create(
            f"/apis/{group}/v1/namespaces/{namespace}/{plural}", {"metadata": {"name": "a"}, "spec": spec}
        )

    versions = [group["preferredVersion"]["groupVersion"] for group in api.read("/apis")["groups"]]
    built_in = [each for each in versions if re.fullmatch(r"(?!loadbalance)(\w+|.*\.k8s\.io)/v1", each)]
    checked = set()
    for root in ["/api/v1", *(f"/apis/{each}" for each in built_in)]:
        for resource in api.read(root)["resources"]:
            kind = resource["kind"]
            prefix = {"/api/v1": "Core", "/apis/events.k8s.io/v1": "Events"}[root] if kind == "Event" else ""
            model = getattr(client, f"{prefix}V1{kind}", None)
            if model and "watch" in resource["verbs"]:
                for item in api.read(f"{root}/{resource['name']}", limit=20)["items"]:
                    assert without_nulls(to_plain(to_model(item, model))) == without_nulls(item)
                    checked.add(kind)
    assert checked >= {"APIService", "ClusterRole", "Deployment", "FlowSchema", "Lease", "NetworkPolicy"}


def test_every_micro_time_of_the_server_is_known(api):
    fields = {
        name
        for definition in api.read("/openapi/v2")["definitions"].values()
        for name, schema in definition.get("properties", {}).items()
        if schema.get("$ref", "").endswith(".MicroTime")
    }
    assert "eventTime" in fields
    assert fields <= MICRO_TIME_FIELDS
