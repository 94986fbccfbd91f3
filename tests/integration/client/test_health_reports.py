"""What the Ring and the log say when keys have no worker, and how members recover."""

import asyncio
import logging
import uuid

import pytest

from tests.support import wait_for, wait_for_async
from tests.support.proxy import answer
from vnodeslice import ConfigurationError, PermanentError, Resource

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr("vnodeslice._membership.health.GRACE_SECONDS", 2.0)


async def idle(request):
    return None


def condition(env, name, status):
    conditions = env.api.read(f"{env.base}/rings/web")["status"].get("conditions", [])
    return next((each for each in conditions if (each["type"], each["status"]) == (name, status)), None)


async def wait_for_reason(env, name, status, reason):
    def found():
        return (
            (current := condition(env, name, status)) and current["reason"] == reason and current["message"]
        )

    return await wait_for_async(found, f"{name}={status} for {reason}", interval=0.1)


class Crd:
    def __init__(self, api):
        self.api, self.group = api, f"g{uuid.uuid4().hex[:8]}.example.com"
        self.resource, self.path = f"{self.group}/v1/things", f"{CRDS}/things.{self.group}"

    def versions(self, served=True):
        schema = {"openAPIV3Schema": {"type": "object"}}
        return [
            {"name": n, "served": served or n == "v2", "storage": n == "v2", "schema": schema}
            for n in ("v1", "v2")
        ]

    def create(self, kind="Thing", scope="Namespaced"):
        names = {"plural": "things", "kind": kind}
        spec = {"group": self.group, "scope": scope, "names": names, "versions": self.versions()}
        self.api.create(CRDS, {"metadata": {"name": f"things.{self.group}"}, "spec": spec})
        wait_for(lambda: self.api.get(f"/apis/{self.resource}").ok, "the CRD to be served")
        wait_for(lambda: kind in self.api.get(f"/apis/{self.group}/v1").text, "the CRD to be discovered")

    def serve(self, served):
        self.api.merge(self.path, {"spec": {"versions": self.versions(served)}})

    def delete(self):
        self.api.delete(self.path)
        wait_for(lambda: self.api.get(self.path).status_code == 404, "the CRD to go")


@pytest.fixture
def crd(api):
    crd = Crd(api)
    crd.create()
    yield crd
    crd.delete()


async def test_a_child_resource_that_is_no_longer_served_is_named_until_it_is_back(env, crd, caplog):
    env.create_ring(slices=2, leaseDurationSeconds=4)
    first, second = [(await env.start(idle, owns=[crd.resource])).member for _ in range(2)]
    await env.settled(first, second)
    crd.serve(False)
    await wait_for_async(lambda: "does not serve it" in caplog.text, "the log")
    second._manager.driver.leave(at_once=True)
    await wait_for_async(lambda: first._manager._monitor.health.unopened, "the member to notice")
    assert f"cannot read {crd.resource}" in first._manager._monitor.problem
    message = await wait_for_reason(env, "Ready", "False", "SlicesNotOpen")
    assert "web-0000" in message
    assert crd.resource in message
    crd.serve(True)
    await wait_for_async(lambda: first._machine.gate.open_count == 2, "the slice to open")
    await wait_for_async(lambda: not first._manager._monitor.problem, "the member to recover")


async def test_a_resource_that_comes_back_with_another_kind_and_scope_is_reconciled_again(env, crd, caplog):
    seen = set()

    def reconcile(request):
        seen.add((request.key, request.object["kind"], len(request.children("v1/secrets"))))

    env.create_ring(slices=4, leaseDurationSeconds=4)
    member = (await env.start(reconcile, resource=crd.resource, owns=["v1/secrets"])).member
    await wait_for_async(lambda: member._machine.gate.open_count == 4, "the slices")
    crd.delete()
    assert crd.resource in await wait_for_reason(env, "Ready", "False", "WatchFailing")
    crd.create(kind="Gadget", scope="Cluster")
    thing = {"apiVersion": f"{crd.group}/v1", "kind": "Gadget"}
    uid = env.api.create(f"/apis/{crd.resource}", {**thing, "metadata": {"name": "a"}})["metadata"]["uid"]
    owner = {**thing, "name": "a", "uid": uid, "controller": True}
    env.api.create(env.secrets, {"metadata": {"name": "child", "ownerReferences": [owner]}})
    await wait_for_async(lambda: ("/a", "Gadget", 1) in seen, "the object and its child")
    assert "it is now the cluster-scoped kind Gadget" in caplog.text


async def test_a_blocked_event_loop_makes_the_ring_not_ready_and_its_key_is_named(env, caplog):
    env.create_ring(slices=1, leaseDurationSeconds=4)
    member = await env.join(env.member())
    async with member.hold("any/key", wait=True):
        wait_for(lambda: condition(env, "Ready", "True"), "the Ring to be ready")
        message = wait_for(lambda: condition(env, "Ready", "False"), "the report")["message"]
        wait_for(lambda: "'any/key'. Its thread is at:" in caplog.text, "the stack in the log")
    assert "event loop has been blocked for over 2 s, by the work on 'any/key'" in message


async def test_an_informer_added_later_that_stops_being_served_degrades_the_ring(env, crd):
    env.create_ring(slices=1, leaseDurationSeconds=4)
    informer = (await env.join(env.member())).informer(crd.resource, sharded=False)
    await informer.ready()
    crd.serve(False)
    await wait_for_reason(env, "Degraded", "True", "KeysFailing")
    assert condition(env, "Ready", "True")
    with pytest.raises(ConfigurationError, match=crd.resource):
        await informer.ready()


async def test_members_that_watch_different_namespaces_are_named(env, caplog):
    env.create_ring(leaseDurationSeconds=4)
    for selector in ("a in (1,2),b=3", "b=3, a in (1,2)"):
        await env.start(idle, resource=Resource("v1/configmaps", label_selector=selector))
    await wait_for_async(lambda: env.api.read(f"{env.base}/rings/web")["status"]["members"] == 2, "both")
    assert condition(env, "MembersDiffer", "False")
    other = await env.start(idle, watch_namespace="kube-public")
    await wait_for_async(lambda: "members differ" in caplog.text, "the log")
    assert "v1/configmaps in the namespace kube-public" in caplog.text
    assert "kube-public" in condition(env, "MembersDiffer", "True")["message"]
    other.member.leave()
    await wait_for_async(lambda: condition(env, "MembersDiffer", "False"), "the members to agree")


async def test_failing_keys_are_reported_and_a_healthy_member_writes_nothing(env, proxy):
    def reconcile(request):
        raise PermanentError("no such\nregion\udc80")

    def stored():
        return env.api.read(f"{env.base}/members/{member.name}")

    env.create_ring(slices=1, leaseDurationSeconds=2)
    member = (await env.start(reconcile, kubeconfig=proxy.kubeconfig)).member
    before = stored()
    await wait_for_async(lambda: len(proxy.seen("heartbeats")) > 4, "heartbeats")
    assert stored() == before
    (key,) = env.create("a")
    await wait_for_reason(env, "Degraded", "True", "KeysFailing")
    error = "PermanentError: no such\\nregion\\udc80"
    assert stored()["status"]["health"]["failing"] == [
        {"key": key, "controller": "v1/configmaps", "error": error}
    ]
    assert condition(env, "Ready", "True")


@pytest.mark.parametrize("what", ["Member", "Ring"])
async def test_the_log_says_what_was_deleted(env, caplog, what):
    caplog.set_level(logging.INFO, "vnodeslice")
    env.create_ring(slices=1)
    member = await env.join(env.member())
    env.api.delete(f"{env.base}/members/{member.name}" if what == "Member" else f"{env.base}/rings/web")
    await asyncio.wait_for(member.wait(), 30)
    cause = f"its Member {member.name}" if what == "Member" else f"the Ring {env.namespace}/web"
    assert f"Leaving the ring, as {cause} was deleted" in caplog.text


async def test_create_ring_makes_a_new_ring_once_the_old_one_is_gone(env, caplog):
    old = env.create_ring(slices=1)["metadata"]["uid"]
    env.api.merge(f"{env.base}/rings/web", {"metadata": {"finalizers": ["example.com/wait"]}})
    env.api.delete(f"{env.base}/rings/web")
    joining = asyncio.create_task(env.join(env.member(create_ring=True)))
    await wait_for_async(lambda: "the old one is being deleted" in caplog.text, "the wait")
    wait_for(
        lambda: len(env.api.read(f"{env.base}/rings/web")["metadata"]["finalizers"]) == 1, "the teardown"
    )
    env.api.merge(f"{env.base}/rings/web", {"metadata": {"finalizers": None}})
    await asyncio.wait_for(joining, 30)
    assert env.api.read(f"{env.base}/rings/web")["metadata"]["uid"] != old


async def test_a_page_that_fails_is_asked_for_again_without_starting_the_list_again(env, proxy):
    env.create_ring(slices=1)
    env.create(*(f"item-{index}" for index in range(30)))
    proxy.inject("configmaps", answer(422, "Invalid"), lambda request: "sendInitialEvents" in request.query)
    failures = proxy.inject("configmaps", answer(503), lambda request: "continue" in request.query, times=2)
    member = env.member(kubeconfig=proxy.kubeconfig)
    informer = member.informer("v1/configmaps", sharded=False)
    await env.join(member)
    assert (len(informer.list()), failures["hits"], informer._group.first.reflector.lists) == (30, 2, 1)
