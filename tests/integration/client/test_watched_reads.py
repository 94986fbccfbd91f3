"""`get` and `list`, and the keys that they wake with `watch=True`."""

import asyncio

import pytest
from kubernetes.client import V1Secret

from tests.support import wait_for_async
from tests.support.operators import Account, new_namespace, run_once
from tests.support.proxy import answer, error_event, is_watch
from vnodeslice import ConfigurationError, Resource


def create_secret(env, name, namespace=None, **labels):
    path = f"/api/v1/namespaces/{namespace or env.namespace}/secrets"
    return env.api.create(path, {"metadata": {"name": name, "labels": labels}})


def label(env, name, **labels):
    return env.api.merge(f"{env.secrets}/{name}", {"metadata": {"labels": labels}})


def names(values):
    return [value["metadata"]["name"] for value in values]


def dependents(member):
    return {key: each.store.dependents for key, each in member._manager.informers.dependency_watches.items()}


class Follower:
    """A handler that reads the Secret `source`, and records its `n` label for each key."""

    def __init__(self):
        self.seen = {}

    async def __call__(self, request):
        secret = await request.get("v1/secrets", "source", watch=True)
        self.seen[request.name] = secret and secret["metadata"].get("labels", {}).get("n", "")

    async def sees(self, value, keys="a"):
        await wait_for_async(lambda: self.seen == dict.fromkeys(keys, value), f"{value!r} in {self.seen}")


async def test_reads_come_from_the_api_server(env, monkeypatch):
    monkeypatch.setattr("vnodeslice._controller.reader._PAGE_ITEMS", 2)
    other = new_namespace(env.api)
    for name in ("s1", "s2", "s3"):
        create_secret(env, name, test=env.namespace, odd=str(name != "s2"))
    create_secret(env, "s4", other, test=env.namespace)

    async def handler(request):
        assert (await request.get("v1/secrets", "s1"))["kind"] == "Secret"
        assert await request.get("v1/secrets", "s4") is None
        assert (await request.get("v1/secrets", "s4", namespace=other, model=V1Secret)).type == "Opaque"
        assert (await request.get("v1/namespaces", other))["status"]["phase"] == "Active"
        assert names(await request.list("v1/secrets")) == ["s1", "s2", "s3"]
        assert names(await request.list("v1/secrets", field_selector="metadata.name=s2")) == ["s2"]
        ours = Resource("v1/secrets", label_selector=f"test={env.namespace}", metadata_only=True)
        assert names(await request.list(ours, label_selector="odd=True")) == ["s1", "s3"]
        assert names(await request.list(ours, label_selector={"matchLabels": {"odd": "False"}})) == ["s2"]
        everywhere = await request.list(ours, namespace="")
        assert [sorted(each) for each in everywhere] == [["apiVersion", "kind", "metadata"]] * 4
        assert {each["kind"] for each in everywhere} == {"Secret"}
        with pytest.raises(ValueError, match="pass namespace="):
            await request.get("v1/secrets", f"{other}/s4")
        with pytest.raises(ValueError, match="name must be"):
            await request.get("v1/secrets", "")
        with pytest.raises(ConfigurationError, match="Did you mean v1/secrets"):
            await request.get("v1/secretz", "s1", watch=True)

    env.create_ring(slices=1)
    env.create("a")
    await run_once(env, handler)


async def test_a_key_runs_when_the_object_that_it_read_appears_changes_or_goes(env, proxy):
    env.create_ring(slices=2)
    env.create(*"abc")
    follower = Follower()
    member = (await env.start(follower, kubeconfig=proxy.kubeconfig)).member
    await follower.sees(None, "abc")
    create_secret(env, "source", n="1")
    await follower.sees("1", "abc")
    label(env, "source", n="2")
    await follower.sees("2", "abc")
    env.api.delete(f"{env.secrets}/source")
    await follower.sees(None, "abc")

    (watch,) = proxy.watches("secrets")
    assert "PartialObjectMetadata" in watch.headers["Accept"]
    assert {request.query.get("limit") for request in proxy.seen("secrets")} == {None, "1"}
    env.api.delete(f"{env.config_maps}/a")
    await wait_for_async(lambda: dependents(member) == {("v1/secrets", env.namespace): 2}, "one to go")


async def test_a_list_wakes_a_plain_handler_for_objects_that_join_or_leave_it_and_for_no_others(env):
    runs = []

    def reconcile(request):
        runs.append(names(request.list("v1/secrets", label_selector="for in (a,b)", watch=True)))

    env.create_ring(slices=1)
    env.create("a")
    create_secret(env, "first", **{"for": "a"})
    await env.start(reconcile)
    await wait_for_async(lambda: runs, "the first run")
    create_secret(env, "second")
    label(env, "second", **{"for": "c"})
    label(env, "second", **{"for": "b"})
    await wait_for_async(lambda: len(runs) == 2, "the second run")
    label(env, "first", **{"for": None})
    await wait_for_async(lambda: runs[-1] == ["second"], "the object to leave")
    assert runs == [["first"], ["first", "second"], ["second"]]


async def test_a_change_between_the_read_and_the_start_of_the_watch_is_not_missed(env, proxy):
    may_watch, follower = asyncio.Event(), Follower()

    async def late(request):
        await may_watch.wait()
        return await proxy.forward(request)

    env.create_ring(slices=1)
    env.create("a")
    create_secret(env, "source", n="1")
    proxy.inject("secrets", late, is_watch)
    await env.start(follower, kubeconfig=proxy.kubeconfig)
    await follower.sees("1")
    label(env, "source", n="2")
    may_watch.set()
    await follower.sees("2")


async def test_a_failing_watch_is_reported_and_a_gap_wakes_the_keys(env, proxy, monkeypatch):
    monkeypatch.setattr("vnodeslice._membership.health.GRACE_SECONDS", 1.0)
    env.create_ring(slices=1)
    env.create(*"ab")
    create_secret(env, "source", n="1")
    follower = Follower()
    monitor = (await env.start(follower, kubeconfig=proxy.kubeconfig)).member._manager._monitor
    await follower.sees("1", "ab")
    await wait_for_async(lambda: proxy.watches("secrets"), "the watch")
    outage = proxy.inject("secrets", answer(503), is_watch)
    proxy.cut_watches("secrets")
    label(env, "source", n="2")
    await wait_for_async(lambda: "cannot read v1/secrets" in monitor.problem, "the report")
    assert follower.seen == {"a": "1", "b": "1"}
    proxy.inject("secrets", error_event(410, "Expired"), is_watch, times=1)
    outage["times"] = 0
    await follower.sees("2", "ab")
    await wait_for_async(lambda: not monitor.problem, "the report to end")


async def test_dependencies_go_with_their_slice_and_an_unused_watch_ends(env, monkeypatch):
    monkeypatch.setattr("vnodeslice._controller.dependency_watches.IDLE_SECONDS", 0.5)
    keys = "abcdefgh"
    env.create_ring(slices=4)
    env.create(*keys)
    create_secret(env, "source", n="1")
    follower = Follower()
    first = (await env.start(follower)).member
    await follower.sees("1", keys)
    second = (await env.start(follower)).member
    await env.settled(first, second)
    await wait_for_async(
        lambda: sum(sum(dependents(each).values()) for each in (first, second)) == 8, "one for each key"
    )
    label(env, "source", n="2")
    await follower.sees("2", keys)
    env.api.merge(f"{env.base}/members/{first.name}", {"spec": {"weight": 0}})
    await env.settled(second)
    label(env, "source", n="3")
    await follower.sees("3", keys)
    await wait_for_async(lambda: not dependents(first), "the unused watch to end")


async def test_a_watch_needs_rights_in_just_the_namespace_and_names_those_it_lacks(sandbox, env, caplog):
    account = Account(sandbox, env)
    account.grant("list watch", "configmaps", namespace="")
    account.grant("get list", "secrets")
    env.create_ring(slices=1)
    env.create("a", labels={"test": env.namespace})
    follower, resource = Follower(), Resource("v1/configmaps", label_selector=f"test={env.namespace}")
    options = {"kubeconfig": account.kubeconfig, "watch_namespace": None, "backoff": (0.1, 0.5)}
    member = (await env.start(follower, resource=resource, **options)).member
    failure = await wait_for_async(
        lambda: next((each.message for each in caplog.records if "Reconciling" in each.message), None),
        "the error",
    )
    assert f"in the namespace '{env.namespace}' this account lacks watch on secrets" in failure
    account.grant("watch", "secrets")
    await follower.sees(None)
    create_secret(env, "source", n="1")
    await follower.sees("1")
    assert list(dependents(member)) == [("v1/secrets", env.namespace)]


async def test_only_a_reconcile_can_watch(env):
    env.create_ring(slices=1)
    create_secret(env, "s")
    member = await env.join(env.member())
    async with member.hold("any", wait=True) as held:
        assert await held.get("v1/secrets", "s", namespace=env.namespace)
        with pytest.raises(ValueError, match="pass namespace="):
            await held.get("v1/secrets", "s")
        with pytest.raises(ValueError, match="only a reconcile"):
            await held.list("v1/secrets", watch=True)


async def test_cached_warns_once_of_another_keys_object_and_cached_list_needs_a_whole_cache(env, caplog):
    done = asyncio.Event()

    async def reconcile(request):
        if request.name == "a":
            assert request.cached("v1/secrets", "child-to-come") is None
            assert "request.get" not in caplog.text
            assert [request.cached("v1/configmaps", name) for name in ("b", "missing")] == [None, None]
            assert names(request.cached_list("v1/serviceaccounts")) == ["x", "y"]
            with pytest.raises(LookupError, match=r"request\.list"):
                request.cached_list("v1/secrets")
            done.set()

    env.create_ring(slices=1)
    env.create("a", "b")
    for name in "yx":
        env.api.create(f"/api/v1/namespaces/{env.namespace}/serviceaccounts", {"metadata": {"name": name}})
    controller = env.controller(reconcile, owns=["v1/secrets"])
    controller.member.informer("v1/serviceaccounts", sharded=False)
    await env.join(controller.member)
    await asyncio.wait_for(done.wait(), 30)
    assert caplog.text.count("Read it with request.get") == 1
