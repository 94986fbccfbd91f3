"""One controller on a real control plane: the queue, gated writes, children and the health port."""

import asyncio
import logging
import socket
import threading
from collections import Counter, defaultdict

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import wait_for_async
from vnodeslice import ApiError, Controller, NotOwned, PermanentError, Requeue, Resource


def secret(name, **fields):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, **fields}


async def run_in_handler(env, body, **options):
    """Run `body` once as the handler of the ConfigMap `a`, and return or raise its outcome."""
    outcome = asyncio.get_running_loop().create_future()

    async def reconcile(request):
        if request.name == "a" and not outcome.done():
            try:
                outcome.set_result(await body(request))
            except Exception as error:
                outcome.set_exception(error)

    env.create_ring()
    env.create("a")
    await env.start(reconcile, **options)
    return await asyncio.wait_for(outcome, 30)


async def test_no_exception_stops_the_controller(env, caplog):
    calls = Counter()
    errors = {"value": ValueError("x\ny"), "exit": SystemExit(3), "cancelled": asyncio.CancelledError()}

    async def reconcile(request):
        calls[request.name] += 1
        if request.name == "permanent":
            raise PermanentError("no such image")
        if request.name == "requeue":
            return Requeue(after=0.01)
        if calls[request.name] < 3:
            if request.name == "answer":
                return "done"
            raise errors[request.name]
        return None

    env.create_ring()
    env.create("permanent", "requeue", "answer", *errors)
    await env.start(reconcile)
    await wait_for_async(lambda: all(calls[name] == 3 for name in ("answer", *errors)), "retries")
    assert calls["permanent"] == 1
    assert calls["requeue"] > 3
    assert "must return None or a Requeue" in caplog.text
    assert "ValueError: x\\ny" in caplog.text
    env.api.merge(f"{env.config_maps}/permanent", {"data": {"image": "other"}})
    await wait_for_async(lambda: calls["permanent"] == 2, "a change to trigger another reconcile")


async def test_a_plain_function_runs_on_a_thread_and_writes_through_the_gate(env):
    seen = []

    def reconcile(request):
        if request.object and "data" not in request.object:
            request.add_finalizer("example.com/x")
            stored = request.patch({"data": {"token": str(request.token)}})
            request.apply(secret("child"))
            seen.append((threading.current_thread(), stored))

    env.create_ring()
    env.create("a")
    await env.start(reconcile)
    ((thread, stored),) = await wait_for_async(lambda: seen, "the handler")
    assert thread is not threading.main_thread()
    assert stored == env.read("a")
    assert int(stored["data"]["token"]) in {status["epoch"] for status in env.slices()}
    assert env.api.read(f"{env.secrets}/child")["metadata"]["ownerReferences"][0]["name"] == "a"


async def test_each_kind_of_write(env, proxy):
    from kubernetes.client import V1ConfigMap, V1ObjectMeta, V1Secret

    async def body(request):
        # Changing the handler's copy does not affect preconditions.
        request.object["metadata"]["resourceVersion"] = "1"
        await request.patch({"data": {"merge": "1"}})
        await request.patch([{"op": "add", "path": "/data/json", "value": "2"}])
        await request.patch({"data": {"strategic": "3"}}, strategic=True)
        await request.apply(
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {"apply": "4"}}
        )
        made = await request.create(
            V1Secret(api_version="v1", kind="Secret", metadata=V1ObjectMeta(generate_name="m-"))
        )
        await request.patch({"stringData": {"k": "v"}}, of=made)
        await request.delete(made)  # The precondition is the version that our own patch made.
        await request.create(secret("free"), owned=False)
        with pytest.raises(ValueError, match="outside its namespace"):
            await request.apply({**secret("x"), "metadata": {"name": "x", "namespace": "default"}})
        with pytest.raises(ValueError, match="slash"):
            await request.delete(
                {**made, "metadata": {"name": "../configmaps/a", "namespace": request.namespace}}
            )
        return request, made, request.model(V1ConfigMap)

    request, made, model = await run_in_handler(env, body, kubeconfig=proxy.kubeconfig)
    stored = env.read("a")
    assert model.data == stored["data"] == {"merge": "1", "json": "2", "strategic": "3", "apply": "4"}
    assert "ownerReferences" not in stored["metadata"]
    (owner,) = made["metadata"]["ownerReferences"]
    assert (owner["uid"], owner["controller"]) == (stored["metadata"]["uid"], True)
    (free,) = env.api.read(env.secrets)["items"]
    assert "ownerReferences" not in free["metadata"]
    writes = [
        r for plural in ("configmaps", "secrets") for r in proxy.seen(plural, lambda r: r.method != "GET")
    ]
    assert len(writes) == 8
    assert all(int(write.query["timeout"].removesuffix("ms")) <= 4500 for write in writes)
    with pytest.raises(NotOwned, match="has ended"):
        await request.patch({"data": {"late": "yes"}})


@pytest.mark.parametrize("change", ["changed", "recreated"])
async def test_a_write_based_on_an_old_object_is_a_conflict(env, change):
    async def body(request):
        if change == "recreated":
            env.api.delete(f"{env.config_maps}/a")
            env.create("a")
        env.api.merge(f"{env.config_maps}/a", {"data": {"by": "another"}})
        mine = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {"by": "me"}}
        writes = [
            request.apply(mine),  # This goes first, before the cache can catch up.
            request.patch({"data": {"by": "me"}}),
            request.patch([{"op": "add", "path": "/data/by", "value": "me"}]),
            request.delete(),
        ]
        codes = [error.code for error in await asyncio.gather(*writes, return_exceptions=True)]
        await request.patch({"data": {"blind": "yes"}}, precondition=False)
        return codes

    assert await run_in_handler(env, body) == [409] * 4
    assert env.read("a")["data"] == {"by": "another", "blind": "yes"}


async def test_a_conflict_is_retried_without_a_warning(env, caplog):
    calls = []

    async def reconcile(request):
        calls.append(request.key)
        if len(calls) == 1:
            raise ApiError(409, "Conflict")

    env.create_ring()
    env.create("a")
    await env.start(reconcile)
    await wait_for_async(lambda: len(calls) == 2, "a second attempt")
    assert not [
        record
        for record in caplog.records
        if record.levelno >= logging.WARNING and "Reconcil" in record.message
    ]


@pytest.mark.parametrize("shard_by", ["Name", "Namespace", "UID"])
async def test_a_change_to_a_child_enqueues_its_parent_and_children_come_from_the_cache(env, shard_by):
    seen = {}

    async def reconcile(request):
        children = request.children("v1/secrets")
        seen[request.name] = (
            [child["metadata"]["name"] for child in children],
            request.cached("v1/secrets", "a-child"),
        )
        if request.object and not children:
            await request.create(secret(f"{request.name}-child"))

    env.create_ring(shardBy=shard_by)
    env.create("a", "b")
    env.api.create(env.secrets, secret("unowned"))
    controller = await env.start(reconcile, owns=["v1/secrets"])
    await wait_for_async(
        lambda: [seen.get(name, [0])[0] for name in "ab"] == [["a-child"], ["b-child"]], "children"
    )
    del seen["b"]  # The last reconcile of `b` may have come before the other object's child.
    controller.enqueue(f"{env.namespace}/b")
    await wait_for_async(lambda: "b" in seen, "another run")
    assert seen["a"][1]["kind"] == "Secret"
    # The child is in the same slice as `b` only when the ring is sharded by namespace.
    assert (seen["b"][1] is None) == (shard_by != "Namespace")
    uid = seen["a"][1]["metadata"]["uid"]
    env.api.delete(f"{env.secrets}/a-child")
    await wait_for_async(lambda: seen["a"][1] and seen["a"][1]["metadata"]["uid"] != uid, "a new child")


async def test_selectors_keys_predicates_and_enqueueing(env):
    calls = defaultdict(list)

    async def reconcile(request):
        calls[request.name].append((request.object and dict(request.object), request.children("v1/secrets")))
        if request.object:
            request.object.clear()

    env.create_ring()
    key, _ = env.create("a", "b", labels={"mine": "yes"}, data={"n": "0"})
    env.create("other")
    controller = await env.start(
        reconcile,
        resource=Resource("v1/configmaps", label_selector="mine in (yes)"),
        owns=[
            Resource(
                "v1/secrets", metadata_only=True, key=lambda value: value["metadata"]["annotations"]["for"]
            )
        ],
        predicate=lambda old, new: not (old and new) or old["data"] != new["data"],
    )
    await wait_for_async(lambda: len(calls) == 2, "the first reconcile of each object")
    env.api.merge(f"{env.config_maps}/a", {"metadata": {"annotations": {"filtered": "out"}}})
    env.api.merge(f"{env.config_maps}/b", {"data": {"n": "1"}})
    await wait_for_async(lambda: len(calls["b"]) == 2, "the later change")
    assert len(calls["a"]) == 1
    await asyncio.to_thread(controller.enqueue, key)
    await wait_for_async(lambda: len(calls["a"]) == 2, "enqueue")
    assert calls["a"][1][0]["data"] == {"n": "0"}  # The first call emptied only its own copy.
    controller.enqueue_all()
    await wait_for_async(lambda: (len(calls["a"]), len(calls["b"])) == (3, 3), "enqueue_all")

    env.api.create(env.secrets, secret("its-key-function-fails"))
    env.api.create(
        env.secrets, {"metadata": {"name": "s", "annotations": {"for": key}}, "stringData": {"k": "v"}}
    )
    (child,) = await wait_for_async(lambda: calls["a"][-1][1], "the keyed child")
    assert set(child) == {"apiVersion", "kind", "metadata"}
    env.api.merge(f"{env.config_maps}/b", {"metadata": {"labels": None}})
    await wait_for_async(lambda: calls["b"][-1][0] is None, "leaving the selector to count as deletion")
    assert set(calls) == {"a", "b"}


async def test_controllers_share_a_member_and_its_informers(env, proxy):
    calls = Counter()
    env.create_ring()
    env.create("a")
    member = env.member(kubeconfig=proxy.kubeconfig)

    def controller(name, **options):
        return Controller(
            member=member,
            name=name,
            resource="v1/configmaps",
            reconcile=lambda _: calls.update([name]),
            **options,
        )

    serving = asyncio.gather(controller("first").serve(), controller("resyncing", resync=0.05).serve())
    await wait_for_async(lambda: calls["first"] and calls["resyncing"] > 3, "both controllers to reconcile")
    controller("late")
    await wait_for_async(lambda: calls["late"], "a controller made while the member runs")
    assert calls["first"] == 1
    assert len(proxy.seen("configmaps", lambda request: "resourceVersion" in request.query)) == 1
    serving.cancel()
    with pytest.raises(asyncio.CancelledError):
        await serving
    await wait_for_async(lambda: not env.api.read(f"{env.base}/members")["items"], "the Member's deletion")


async def test_the_health_port(env):
    async def reconcile(request):
        raise PermanentError("bad \x1b[31m<b>spec")

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (key,) = env.create("a")
    controller = env.controller(reconcile, health_port=port, health_host="127.0.0.1")
    joining = asyncio.create_task(env.join(controller.member))
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:

        async def get(path, expected, **params):
            async def matching_body():
                try:
                    async with session.get(path, params=params) as reply:
                        return expected in (text := f"{reply.status} {await reply.text()}") and text[4:]
                except aiohttp.ClientConnectorError:
                    return None

            return await wait_for_async(matching_body, f"{expected!r} on {path}")

        await get("/readyz", "503 Waiting for the Ring")
        await get("/livez", "200 ok")
        await get("/key", "not this member's", key=key)
        env.create_ring()
        await joining
        await get("/readyz", "200 ok")
        assert "\x1b" not in await get("/key", "bad \\x1b[31m<b>spec", key=key)
        await get("/key", "400 ")
        page = await (await session.get("/key", params={"key": key, "format": "json"})).json()
        text = await get("/metrics", 'vnodeslice_slices{stage="open"} 8.0')
        assert (await session.post("/key")).status == 405

    stored = env.api.read(f"{env.base}/virtualnodeslices/{page['slice']['name']}")
    assert (
        stored["spec"]["start"] <= page["hash"] < stored["spec"]["end"].replace("0x10000000000000000", "0xg")
    )
    assert page["gate"] == {"open": True, "stage": "open", "token": stored["status"]["epoch"], "reason": ""}
    assert page["barrier"] == [{"resource": "v1/configmaps", "warm": True, "fresh": True, "error": ""}]
    assert page["controllers"][0]["state"] == "failed"
    samples = {s.name: s.value for family in text_string_to_metric_families(text) for s in family.samples}
    assert samples["vnodeslice_reconciles_total"] == samples["vnodeslice_cached_objects"] == 1
    assert samples["vnodeslice_handoff_pause_seconds_count"] == 8
    assert 0 < samples["vnodeslice_deadline_seconds"] <= 9
    assert env.api.read(f"{env.base}/members")["items"][0]["spec"]["address"] == f"127.0.0.1:{port}"
