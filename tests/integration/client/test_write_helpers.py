"""Conditions, status and finalizers: no helper destroys what it did not see, and none loops."""

import asyncio

import pytest

from tests.support import wait_for_async
from tests.support.operators import Account, Things, run_once
from tests.support.proxy import is_watch, silence
from vnodeslice import ApiError, ConfigurationError, PermanentError, Resource, generation_changed

THEIRS = {"type": "Theirs", "status": "True"}


@pytest.fixture
def things(env):
    env.create_ring(slices=1)
    things = Things(env)
    things.create("a")
    return things


def condition_types(thing):
    return [condition["type"] for condition in thing["status"]["conditions"]]


async def test_a_condition_on_a_metadata_only_resource_keeps_the_others_without_the_right_to_get(
    sandbox, env, things
):
    things.merge("a/status", {"status": {"conditions": [THEIRS]}})
    account = Account(sandbox, env)
    account.grant("list watch", "things", group=things.group)
    account.grant("patch", "things/status", group=things.group)
    await run_once(
        env,
        lambda request: request.set_condition("Ours", True, reason="Done"),
        resource=Resource(things.resource, metadata_only=True),
        kubeconfig=account.kubeconfig,
    )
    assert condition_types(things.read("a")) == ["Theirs", "Ours"]


async def test_helpers_read_again_after_a_conflict_but_a_later_patch_still_conflicts(env, things):
    async def handler(request):
        things.merge("a", {"metadata": {"finalizers": ["example.com/theirs"]}})
        await request.add_finalizer("example.com/ours")
        things.merge("a/status", {"status": {"conditions": [THEIRS], "theirs": 1}})
        await asyncio.gather(*(request.set_condition(type, True, reason="Done") for type in "AB"))
        things.merge("a", {"metadata": {"annotations": {"n": "1"}}})
        await request.patch_status({"ours": 1})
        things.merge("a", {"metadata": {"annotations": {"n": "2"}}})
        await request.patch_status({"ours": 2})
        with pytest.raises(ApiError, match="Conflict"):
            await request.patch({"metadata": {"finalizers": []}})
        things.merge("a", {"metadata": {"annotations": {"n": "3"}}})
        await request.remove_finalizer("example.com/ours")

    await run_once(env, handler, resource=things.resource)
    thing = things.read("a")
    assert sorted(condition_types(thing)) == ["A", "B", "Theirs"]
    assert (thing["status"]["theirs"], thing["status"]["ours"]) == (1, 2)
    assert thing["metadata"]["finalizers"] == ["example.com/theirs"]


async def test_helpers_give_up_once_what_the_handler_saw_is_out_of_date(env, things):
    async def handler(request):
        things.merge("a/status", {"status": {"conditions": [THEIRS]}})
        with pytest.raises(ApiError, match="very fields"):
            await request.patch_status({"conditions": []})
        things.merge("a", {"spec": {"size": 2}})
        with pytest.raises(ApiError, match="generation"):
            await request.set_condition("Ours", True, reason="Done")

    await run_once(env, handler, resource=things.resource)
    assert things.read("a")["status"] == {"conditions": [THEIRS]}


async def test_a_write_is_not_skipped_because_the_cache_lacks_the_last_one(env, proxy, things):
    wanted, runs = ["second", "first"], []

    async def reconcile(request):
        await request.set_condition("Ours", True, reason=wanted[len(runs)])
        runs.append(request.key)

    condition = {"type": "Ours", "status": "True", "reason": "first", "observedGeneration": 1}
    things.merge("a/status", {"status": {"conditions": [condition]}})
    proxy.inject("things", silence, is_watch)
    controller = await env.start(reconcile, resource=things.resource, kubeconfig=proxy.kubeconfig)
    await wait_for_async(lambda: runs, "the first run")
    controller.enqueue(runs[0])
    await wait_for_async(lambda: len(runs) == 2, "the second run")
    assert things.read("a")["status"]["conditions"][0]["reason"] == "first"


async def test_a_missing_status_subresource_is_named(env):
    async def handler(request):
        for write in (
            request.set_condition("Ours", True, reason="Done"),
            request.patch_status({"n": 1}),
            request.patch({"status": {"n": 1}}, subresource="status"),
        ):
            with pytest.raises(ConfigurationError, match="things has no 'status' subresource"):
                await write

    env.create_ring(slices=1)
    things = Things(env, subresource=False)
    things.create("a")
    await run_once(env, handler, resource=things.resource)


async def test_a_field_that_the_server_prunes_is_an_error(env):
    async def handler(request):
        with pytest.raises(ConfigurationError, match=r"did not keep status\.count\. .*schema"):
            await request.patch_status({"phase": "Done", "count": 0})
        with pytest.raises(ConfigurationError, match="did not keep the message of the condition 'Ours'"):
            await request.set_condition("Ours", True, reason="Done", message="why")
        await request.set_condition("Ours", True, reason="Done")  # The fields that it adds itself may go.

    text = {"type": "string"}
    condition = {"type": "object", "properties": {"type": text, "status": text, "reason": text}}
    fields = {"phase": text, "conditions": {"type": "array", "items": condition}}
    env.create_ring(slices=1)
    things = Things(env, status={"type": "object", "properties": fields})
    things.create("a")
    await run_once(env, handler, resource=things.resource)


@pytest.mark.parametrize("error", [RuntimeError, PermanentError])
async def test_a_failed_keys_own_writes_do_not_cut_its_backoff_short(env, things, error):
    attempts = []

    async def reconcile(request):
        if request.name == "a":
            await request.set_condition("Ready", False, reason="Failed", message=f"attempt {len(attempts)}")
            secret = {"metadata": {"name": "child"}, "stringData": {"attempt": str(len(attempts))}}
            await request.apply({"apiVersion": "v1", "kind": "Secret", **secret})
            attempts.append(request.object["metadata"]["resourceVersion"])
            raise error

    controller = await env.start(reconcile, resource=things.resource, owns=["v1/secrets"], backoff=(600, 600))
    key, dispatcher = f"{env.namespace}/a", controller._dispatcher
    caches = dispatcher.caches
    await wait_for_async(lambda: attempts and not dispatcher.queue.running, "the first attempt to end")
    await wait_for_async(
        lambda: str(caches.primary.entry(key).version) == attempts[0], "its own write's event"
    )
    await wait_for_async(caches.owned[0].readable, "the child's event")
    assert dispatcher.queue.find(key, caches.point(key)).state in ("retrying", "delayed")
    assert len(attempts) == 1
    things.merge("a", {"spec": {"size": 2}})
    await wait_for_async(lambda: len(attempts) == 2, "somebody else's change to wake the key")


async def test_a_key_that_writes_in_a_loop_is_warned_of_and_generation_changed_ends_the_loop(
    env, things, caplog
):
    runs = []

    async def reconcile(request):
        runs.append(request.object["spec"]["size"])
        await request.patch_status({"runs": len(runs)})

    async with env.controller(reconcile, resource=things.resource).member:
        await wait_for_async(lambda: "predicate=generation_changed" in caplog.text, "the warning")
    assert (
        f"The work on '{env.namespace}/a' has changed the Thing '{env.namespace}/a' 20 times" in caplog.text
    )
    runs.clear()
    await env.start(reconcile, resource=things.resource, predicate=generation_changed)
    await wait_for_async(lambda: things.read("a")["status"]["runs"] == 1, "the first run")
    things.merge("a", {"spec": {"size": 2}})
    await wait_for_async(lambda: 2 in runs, "the change")
    assert runs == [1, 2]


async def test_an_object_with_the_finalizer_stays_in_view_and_is_cleaned_up_when_it_loses_its_label(
    env, things
):
    finalizer, seen = "example.com/cleanup", {}

    async def reconcile(request):
        state = "gone" if request.object is None else "deleting" if request.deleting else "wanted"
        if state == "deleting":
            await request.remove_finalizer(finalizer)
        elif state == "wanted":
            await request.add_finalizer(finalizer)
        seen.setdefault(request.name, []).append(state)

    things.create("left-earlier", finalizers=[finalizer])
    for name in ("unlabelled", "deleted"):
        things.create(name, labels={"ours": "yes"})
    resource = Resource(things.resource, label_selector="ours=yes")
    await env.start(reconcile, resource=resource, finalizer=finalizer, predicate=generation_changed)
    await wait_for_async(lambda: len(seen) == 3, "the first runs")
    things.merge("unlabelled", {"metadata": {"labels": None}})
    env.api.delete(f"{things.path}/deleted")
    await wait_for_async(lambda: all(states[-1] == "gone" for states in seen.values()), "the cleanups")
    assert seen == {
        "left-earlier": ["deleting", "gone"],
        "unlabelled": ["wanted", "deleting", "gone"],
        "deleted": ["wanted", "deleting", "gone"],
    }
    remaining = {each["metadata"]["name"]: each["metadata"] for each in env.api.read(things.path)["items"]}
    assert remaining.keys() == {"a", "left-earlier", "unlabelled"}
    assert not any("finalizers" in metadata for metadata in remaining.values())


async def test_a_selector_that_the_member_evaluates_itself_is_still_checked_by_the_server(env):
    env.create_ring(slices=1)
    with pytest.raises(ConfigurationError, match="selector for v1/configmaps is refused"):
        await env.start(print, resource=Resource("v1/configmaps", label_selector="-a=b"), finalizer="a.b/c")
