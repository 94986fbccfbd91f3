"""Tests the API with the dynamic client and the watch of the `kubernetes` package."""

import pytest
from kubernetes import client, config, dynamic, watch

from tests.integration.conformance.rings import ring
from vnodeslice._api.kinds import API_VERSION, GROUP


@pytest.fixture
def api_client(sandbox):
    with config.new_client_from_config(str(sandbox.kubeconfig)) as api_client:
        yield api_client


def test_dynamic_client(api_client, rings, namespace, tmp_path):
    kube = dynamic.DynamicClient(api_client, cache_file=str(tmp_path / "discovery.json"))
    resource = kube.resources.get(api_version=API_VERSION, kind="Ring")
    created = resource.create(ring("web"), namespace=namespace)
    assert created.spec.shardBy == "Name"
    with pytest.raises(dynamic.exceptions.ConflictError):
        resource.create(ring("web"), namespace=namespace)

    resource.patch({"metadata": {"labels": {"a": "b"}}}, name="web", namespace=namespace)
    applied = resource.server_side_apply(
        ring("web", {"maxSlicesPerMember": 3}), namespace=namespace, field_manager="t"
    )
    assert (applied.spec.maxSlicesPerMember, applied.metadata.labels.a) == (3, "b")
    live = rings.settled("web")
    live["spec"]["paused"] = True
    assert resource.replace(live, namespace=namespace).metadata.generation == 3
    assert [item.spec.paused for item in resource.get(namespace=namespace, label_selector="a=b").items] == [
        True
    ]

    resource.delete(name="web", namespace=namespace)
    events = resource.watch(
        namespace=namespace, resource_version=created.metadata.resourceVersion, timeout=60
    )
    assert next(event["type"] for event in events if event["type"] != "MODIFIED") == "DELETED"
    events.close()
    with pytest.raises(dynamic.exceptions.NotFoundError):
        resource.get(name="web", namespace=namespace)


def test_watch_sends_the_state_and_ends_at_its_timeout(api_client, rings, namespace):
    rings.create("web", {"slices": 3})
    lister = client.CustomObjectsApi(api_client).list_namespaced_custom_object
    events = watch.Watch().stream(lister, GROUP, "v1", namespace, "virtualnodeslices", timeout_seconds=1)
    assert [(event["type"], event["object"]["spec"]["index"]) for event in events] == [
        ("ADDED", n) for n in range(3)
    ]
