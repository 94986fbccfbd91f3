"""Tests namespace deletion and garbage collection with the real kube-controller-manager."""

import asyncio
import re

import pytest

from tests.integration.conformance.rings import ring
from tests.support import wait_for, wait_for_async
from vnodeslice import Controller
from vnodeslice._api.kinds import API_VERSION


@pytest.fixture(scope="module")
def sandbox(new_module_sandbox):
    return new_module_sandbox(controller_manager=True)


@pytest.fixture(autouse=True)
def no_errors_in_the_log(sandbox):
    yield
    lines = sandbox.log("kube-controller-manager").read_text().splitlines()
    assert lines
    ours = re.compile("loadbalance|rings|members|virtualnodeslices|heartbeats|PartialObjectMetadata")
    assert [line for line in lines if line[:1] in "EW" and ours.search(line)] == []


def owned_by(owner, api_version, kind):
    metadata = owner["metadata"]
    reference = {"name": metadata["name"], "uid": metadata["uid"], "blockOwnerDeletion": True}
    return [{"apiVersion": api_version, "kind": kind, **reference}]


def test_a_ring_is_collected_with_its_owner(api, rings, namespace):
    config_maps = f"/api/v1/namespaces/{namespace}/configmaps"
    owner = api.create(config_maps, {"metadata": {"name": "owner"}})
    rings.create("owned", ownerReferences=owned_by(owner, "v1", "ConfigMap"))
    rings.create("free")
    assert api.delete(f"{config_maps}/owner").ok
    wait_for(lambda: rings.names() == ["free"], "the ring to be collected", timeout=90)


@pytest.mark.parametrize("policy", ["Background", "Foreground", "Orphan"])
def test_a_rings_dependents_follow_the_propagation_policy(api, rings, namespace, policy):
    owner = api.create(rings.path, ring("owner"))
    config_maps = f"/api/v1/namespaces/{namespace}/configmaps"
    references = owned_by(owner, API_VERSION, "Ring")
    # The collector orphans only what it has seen. It has seen `dependent` once it collects `stray`.
    api.create(config_maps, {"metadata": {"name": "dependent", "ownerReferences": references}})
    stray = [{**references[0], "name": "missing", "uid": "missing"}]
    api.create(config_maps, {"metadata": {"name": "stray", "ownerReferences": stray}})
    wait_for(lambda: api.get(f"{config_maps}/stray").status_code == 404, "the collector", timeout=90)

    assert api.delete(rings.at("owner"), json={"propagationPolicy": policy}).ok
    rings.wait_until_deleted("owner")
    if policy == "Orphan":
        assert "ownerReferences" not in api.read(f"{config_maps}/dependent")["metadata"]
    else:
        wait_for(lambda: api.get(f"{config_maps}/dependent").status_code == 404, "the dependent's deletion")


async def test_a_namespace_with_live_members_can_be_deleted(sandbox, api, rings, namespace, monkeypatch):
    async def reconcile(request):
        return None

    def owners():
        slices = api.read(f"{rings.base}/virtualnodeslices")["items"]
        return {item["status"].get("owner", {}).get("identity") for item in slices}

    monkeypatch.setenv("KUBECONFIG", str(sandbox.kubeconfig))
    rings.create("web", {"slices": 4, "leaseDurationSeconds": 600})
    async with asyncio.timeout(120), asyncio.TaskGroup() as members:
        for identity in ("a", "b"):
            controller = Controller(
                ring="web", namespace=namespace, resource="v1/secrets", reconcile=reconcile, identity=identity
            )
            members.create_task(controller.serve())
        await wait_for_async(lambda: owners() == {"a", "b"}, "both members to own slices", interval=0.2)
        assert api.delete(f"/api/v1/namespaces/{namespace}").ok
    wait_for(lambda: api.get(f"/api/v1/namespaces/{namespace}").status_code == 404, "its deletion", 90)
    for plural in ("rings", "members", "virtualnodeslices"):
        assert api.read(f"{rings.base}/{plural}")["items"] == []
