"""The Events that handlers record."""

from tests.support import wait_for_async
from tests.support.operators import Account, run_once
from tests.support.proxy import answer
from vnodeslice import Resource


def events(env, name, namespace=None):
    path = f"/api/v1/namespaces/{namespace or env.namespace}/events"
    items = env.api.read(path, fieldSelector=f"involvedObject.name={name}")["items"]
    return sorted((each["type"], each["reason"], each["message"], each["count"]) for each in items)


async def test_repeats_are_counted_and_kubectl_shows_them_with_the_object(sandbox, env, proxy):
    def reconcile(request):
        request.event("Synced", "It is\nin sync \udc80")
        if request.object is None:
            request.event("Deleted", "x" * 5000, warning=True)

    env.create_ring(slices=1)
    (key,) = env.create("a")
    proxy.inject("events", answer(503), times=1)
    controller = await env.start(reconcile, kubeconfig=proxy.kubeconfig)
    for count in (1, 2):
        expected = [("Normal", "Synced", "It is\nin sync ?", count)]
        await wait_for_async(lambda expected=expected: events(env, "a") == expected, "the Event")
        if count == 1:
            env.api.delete(f"/api/v1/namespaces/{env.namespace}/events")  # They expire after an hour.
            controller.enqueue(key)
    assert "Synced" in sandbox.kubectl("describe", "configmap", "a", "--namespace", env.namespace).stdout
    env.api.delete(f"{env.config_maps}/a")
    await wait_for_async(lambda: ("Warning", "Deleted", "x" * 1024, 1) in events(env, "a"), "the last Event")


async def test_a_leaving_member_sends_the_events_of_a_cluster_scoped_object(env):
    async def handler(request):
        for _ in range(100):
            request.event("Seen", "again")

    env.create_ring(slices=1)
    resource = Resource("v1/namespaces", field_selector=f"metadata.name={env.namespace}")
    await run_once(env, handler, name=env.namespace, resource=resource)
    assert events(env, env.namespace, "default") == [("Normal", "Seen", "again", 100)]


async def test_an_event_in_a_terminating_namespace_does_not_keep_a_finalizer(env, caplog):
    async def reconcile(request):
        request.event("Cleaned", "up")
        if request.object is not None:
            await request.remove_finalizer("example.com/ours")

    doomed = env.api.create("/api/v1/namespaces", {"metadata": {"generateName": "test-"}})["metadata"]["name"]
    path = f"/api/v1/namespaces/{doomed}/configmaps"
    env.api.create(path, {"metadata": {"name": "a", "finalizers": ["example.com/ours"]}})
    env.api.delete(f"/api/v1/namespaces/{doomed}")
    env.api.delete(f"{path}/a")
    await wait_for_async(
        lambda: env.api.post(path, json={"metadata": {"generateName": "p-"}}).status_code == 403,
        "the namespace to terminate",
    )
    env.create_ring(slices=1)
    caplog.set_level("DEBUG", "vnodeslice")
    await env.start(reconcile, watch_namespace=doomed)
    await wait_for_async(lambda: env.api.get(f"{path}/a").status_code == 404, "the deletion")
    await wait_for_async(lambda: "Dropping an Event" in caplog.text, "the Event to be dropped")
    assert "Cannot record" not in caplog.text


async def test_a_missing_right_is_a_warning(sandbox, env, caplog):
    async def handler(request):
        request.event("Seen", "it")

    account = Account(sandbox, env)
    account.grant("list watch", "configmaps")
    env.create_ring(slices=1)
    env.create("a")
    await run_once(env, handler, kubeconfig=account.kubeconfig)
    assert "without create and patch on events" in caplog.text
