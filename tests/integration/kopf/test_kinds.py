"""Indexes, event handlers and webhooks, and resources and namespaces that come and go."""

import asyncio
import base64

import kopf
import pytest

from tests.support import wait_for_async
from vnodeslice import ConfigurationError

NAMES = [f"item-{number:02}" for number in range(16)]
WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"


async def test_each_replica_indexes_all_objects_before_it_handles_them_and_strips_no_finalizer(env, fleet):
    indexes = {}

    def define(replica):
        @replica.on(kopf.index, id="known")
        async def known(name, labels, **_):
            await asyncio.sleep(0.05)
            return {name: labels.get("round", "")}

        @replica.on(kopf.on.event)
        async def event(name, known, meta, type, **_):
            indexes[replica.name] = known
            replica.note("event", name, (name in known or type == "DELETED", bool(meta.get("finalizers"))))

        @replica.on(kopf.on.delete)
        async def delete(**_):
            pass

    def all_know(names):
        return len(indexes) == 2 and all(sorted(index) == names for index in indexes.values())

    def all_show(label):
        return all(label in index[name] for index in indexes.values() for name in NAMES)

    env.create_ring()
    env.create(*NAMES[:8])
    await fleet.join(define)
    await fleet.join(define)
    env.create(*NAMES[8:])
    await wait_for_async(lambda: all_know(NAMES), "complete indexes")
    await wait_for_async(lambda: len({c.name for c in fleet.calls if c.detail[1]}) == 16, "the finalizers")
    for label in ("1", "2", "3"):  # Each round gives the other replica's watch a chance to strip them.
        for name in NAMES:
            env.api.merge(f"{env.config_maps}/{name}", {"metadata": {"labels": {"round": label}}})
        await wait_for_async(lambda label=label: all_show(label), "the indexes to show the label")
    for name in NAMES:
        finalized = [call.detail[1] for call in fleet.calls if call.name == name]
        assert finalized == sorted(finalized)
        assert env.read(name)["metadata"].get("finalizers")
    env.api.delete(env.config_maps)
    await wait_for_async(lambda: all_know([]), "empty indexes")
    assert all(call.detail[0] for call in fleet.calls)


async def test_events_are_handled_with_the_controller_and_an_adoption_is_no_deletion(env, fleet):
    def define(replica):
        @replica.on(kopf.on.create)
        async def parent(name, **_):
            replica.note("parent", name)

        @replica.on(kopf.on.event, "", "v1", "secrets")
        async def child(name, type, meta, **_):
            replica.note("adopted" if meta.get("ownerReferences") else "orphan", name, type)

    env.create_ring()
    await fleet.join(define)
    await fleet.join(define)
    env.create(*NAMES)
    children = [f"{name}-child" for name in NAMES]
    for child in children:
        env.api.create(env.secrets, {"metadata": {"name": child}})
    await fleet.until("orphan", children)
    for name in NAMES:
        owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": name, "controller": True}
        owner["uid"] = env.read(name)["metadata"]["uid"]
        env.api.merge(f"{env.secrets}/{name}-child", {"metadata": {"ownerReferences": [owner]}})
    await fleet.until("adopted", children)
    await fleet.until("parent", NAMES)
    where = {(call.handler, call.name.removesuffix("-child")): call.replica for call in fleet.calls}
    assert all(where["adopted", name] == where["parent", name] for name in NAMES)
    assert any(where["adopted", name] != where["orphan", name] for name in NAMES)
    assert fleet.names("adopted") == fleet.names("orphan") == children
    assert {call.detail for call in fleet.calls if call.handler == "adopted"} == {"MODIFIED"}


async def test_a_resource_can_have_its_events_handled_on_every_replica(env, fleet):
    def define(replica):
        @replica.on(kopf.on.event)
        async def event(name, **_):
            replica.note("event", name)

    env.create_ring()
    env.create(*NAMES)
    for replica in [fleet.start(define, every_replica=["v1/configmaps"]) for _ in range(2)]:
        await fleet.until("event", NAMES, replica)


async def test_a_definition_is_followed_as_it_comes_and_goes_and_holds_up_no_move(env, fleet, things):
    def define(replica):
        @replica.on(kopf.on.create, *things.selector)
        async def create(name, **_):
            replica.note("create", name)

        @replica.on(kopf.on.event)
        async def event(name, **_):
            replica.note("event", name)

    env.create_ring()
    env.create(*NAMES)
    things.define()
    first = await fleet.join(define)
    second = await fleet.join(define)
    things.create("early")
    await fleet.until("create", ["early"])
    things.undefine()
    await wait_for_async(lambda: not things.is_defined(), "the CRD to go")
    await first.stop()
    await fleet.until("event", NAMES, second)
    things.define()
    things.create("late")
    await fleet.until("create", ["early", "late"])


async def test_a_namespace_is_followed_as_it_comes_and_goes(env, fleet):
    def define(replica):
        @replica.on(kopf.daemon)
        async def daemon(name, stopped, **_):
            replica.note("daemon", name)
            await stopped.wait()

    env.create_ring()
    env.create("here")
    await fleet.join(define, namespaces=[f"{env.namespace}*"])
    path = f"/api/v1/namespaces/{env.namespace}-later"
    for name in ("first", "second"):
        env.api.create("/api/v1/namespaces", {"metadata": {"name": f"{env.namespace}-later"}})
        env.api.create(f"{path}/configmaps", {"metadata": {"name": name}})
        await fleet.until("daemon", ["here", name])
        env.api.delete(f"{path}/configmaps")
        await wait_for_async(lambda: not env.api.read(f"{path}/configmaps")["items"], "the object to go")
        # The sandbox has no controller that would finish the deletion.
        assert env.api.put(f"{path}/finalize", json={**env.api.delete(path).json(), "spec": {}}).ok
        await wait_for_async(lambda: env.api.get(path).status_code == 404, "the namespace to go")


async def test_any_replica_admits_any_object_and_an_exiting_one_leaves_the_webhooks(
    env, fleet, things, sandbox
):
    def define(replica):
        pki = sandbox.pki
        replica.settings.admission.managed = things.group
        replica.settings.admission.server = kopf.WebhookServer(
            addr="127.0.0.1",
            certfile=pki.serving.certificate,
            pkeyfile=pki.serving.key,
            cafile=pki.serving_ca.certificate,
        )

        @replica.on(kopf.on.validate, *things.selector, id="check", ignore_failures=True)
        async def check(name, **_):
            replica.note("admit", name)

        @replica.on(kopf.on.create, *things.selector)
        async def create(name, **_):
            replica.note("create", name)

        @replica.on(kopf.on.resume, *things.selector)
        async def resume(name, **_):
            replica.note("resume", name)

    def admitted_by_second():
        for name in NAMES:
            env.api.merge(f"{things.path}/{name}", {"spec": {"calls": len(fleet.calls)}})
        return set(fleet.names("admit", second)) == set(NAMES)

    env.create_ring()
    things.define()
    things.create(*NAMES)
    try:
        first = await fleet.join(define)
        await fleet.until("create", NAMES)
        second = await fleet.join(define)  # Without a Service, the webhook points to the latest replica.
        await wait_for_async(admitted_by_second, "the second replica to admit every object")
        configured = env.api.read(f"{WEBHOOKS}/{things.group}")["webhooks"]
        await first.stop()
        await fleet.until("resume", NAMES, second)
        assert env.api.read(f"{WEBHOOKS}/{things.group}")["webhooks"] == configured
        assert b"CERTIFICATE" in base64.b64decode(configured[0]["clientConfig"]["caBundle"])
    finally:
        for path in (WEBHOOKS, WEBHOOKS.replace("validating", "mutating")):
            env.api.delete(f"{path}/{things.group}")


def self_signed_webhooks(replica):
    replica.settings.admission.managed = "refused.example.com"
    replica.settings.admission.server = kopf.WebhookServer(addr="127.0.0.1")


def change_handler(replica):
    replica.on(kopf.on.create, id="create")(lambda **_: None)


@pytest.mark.parametrize(
    ("define", "options", "message"),
    [
        (self_signed_webhooks, {}, "same certfile="),
        (change_handler, {"every_replica": ["v1/configmaps"]}, "cannot be handled on every replica"),
    ],
)
async def test_what_cannot_work_on_several_replicas_is_refused(env, fleet, define, options, message):
    env.create_ring()
    error = await fleet.start(define, **options).ended()
    assert isinstance(error, ConfigurationError)
    assert message in str(error)
