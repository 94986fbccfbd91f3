"""A member that watches several namespaces."""

import pytest

from tests.support import wait_for_async
from tests.support.operators import Account, manifest, new_namespace
from vnodeslice import ConfigurationError, Resource


def create(env, namespace, plural, name):
    env.api.create(f"/api/v1/namespaces/{namespace}/{plural}", {"metadata": {"name": name}})
    return f"{namespace}/{name}"


async def test_two_members_with_roles_in_two_namespaces_reconcile_just_those(sandbox, env):
    first, second, third = (new_namespace(env.api) for _ in range(3))
    children, account = {}, Account(sandbox, env)

    async def reconcile(request):
        if request.object is not None:
            await request.apply(manifest("Secret", request.name))
        children[request.key] = request.object and len(request.children("v1/secrets"))

    options = {"kubeconfig": account.kubeconfig, "watch_namespace": [first, second], "owns": ["v1/secrets"]}
    env.create_ring(slices=4)
    for namespace in (first, second):
        with pytest.raises(ConfigurationError, match=f"in the namespace '{namespace}' this account lacks"):
            await env.start(reconcile, **options)
        account.grant("list watch", "configmaps", namespace=namespace)
        account.grant("list watch create patch", "secrets", namespace=namespace)
    keys = [create(env, each, "configmaps", name) for each in (first, second, third) for name in "abcd"][:8]
    members = [(await env.start(reconcile, **options)).member for _ in range(2)]
    await env.settled(*members)
    await wait_for_async(lambda: children == dict.fromkeys(keys, 1), "every key to see its child")
    informers = [member.informer("v1/configmaps") for member in members]
    await wait_for_async(lambda: sum(len(each.list()) for each in informers) == 8, "the slices to open")
    assert all(sum(each.get(key) is not None for each in informers) == 1 for key in keys)
    env.api.delete(f"/api/v1/namespaces/{second}/configmaps/a")
    await wait_for_async(lambda: children[f"{second}/a"] is None, "the deletion")


async def test_a_cluster_scoped_resource_is_watched_once_and_its_children_in_each_namespace(env, proxy):
    first, second = sorted(new_namespace(env.api) for _ in range(2))
    seen, events = [], []

    async def reconcile(request):
        for namespace in (first, second):
            await request.apply(
                {**manifest("Secret", ""), "metadata": {"name": "copy", "namespace": namespace}}
            )
        seen.append([each["metadata"]["namespace"] for each in request.children("v1/secrets")])

    env.create_ring(slices=1)
    resource = Resource("v1/namespaces", field_selector=f"metadata.name={first}")
    options = {"watch_namespace": {second, first}, "kubeconfig": proxy.kubeconfig}
    member = (await env.start(reconcile, resource=resource, owns=["v1/secrets"], **options)).member
    await wait_for_async(lambda: [first, second] in seen, "both children")
    late = member.informer(resource, sharded=False)
    late.on_event(events.append)
    await late.ready()
    assert len(late.list()) == len(events) == 1
    await wait_for_async(lambda: len(proxy.watches("/namespaces")) == 2, "one watch for each informer")
    assert len(proxy.watches("secrets")) == 2
