"""Informers that are added and closed at run time, their events, and which of several a read comes from."""

import asyncio
import threading

import pytest

from tests.support import wait_for_async
from tests.support.proxy import is_watch, silence
from vnodeslice import ConfigurationError, Controller, NotReady, Resource


def lists(request):
    return request.query.get("limit") != "1"


def create_secret(env, name, parent=None):
    owner = parent and {"apiVersion": "v1", "kind": "ConfigMap", "controller": True, "name": parent}
    references = [{**owner, "uid": env.read(parent)["metadata"]["uid"]}] if parent else []
    return env.api.create(env.secrets, {"metadata": {"name": name, "ownerReferences": references}})


@pytest.mark.parametrize("how", ["awaits it", "just reads it", "blocks on it"])
async def test_a_mistyped_resource_fails_only_the_handler_that_asked_for_it(env, how):
    outcomes = {}

    def informer(request):
        return controller.member.informer(request.object["data"]["kind"], sharded=False)

    def read(request):
        try:
            if how == "blocks on it":
                informer(request).ready()
            outcomes[request.name] = informer(request).get(f"{env.namespace}/s")["kind"]
        except ConfigurationError as error:
            outcomes[request.name] = str(error)

    async def reconcile(request):
        try:
            if how == "awaits it":
                await informer(request).ready()
        except ConfigurationError as error:
            outcomes[request.name] = str(error)
        else:
            read(request)

    env.create_ring(slices=1)
    create_secret(env, "s")
    env.create("bad", data={"kind": "v1/secretz"})
    controller = env.controller(read if how == "blocks on it" else reconcile)
    await env.join(controller.member)
    assert "Did you mean v1/secrets?" in await wait_for_async(lambda: outcomes.get("bad"), "the error")
    env.create("good", data={"kind": "v1/secrets"})
    assert await wait_for_async(lambda: outcomes.get("good"), "other work") == "Secret"
    assert not controller.member.leaving


@pytest.mark.parametrize("sharded", [False, True])
async def test_an_informer_that_does_not_fill_holds_up_nothing_and_reports_nothing_missing(
    env, proxy, sharded
):
    may_list, done = asyncio.Event(), set()

    async def delayed(request):
        await may_list.wait()
        return await proxy.forward(request)

    env.create_ring(slices=2)
    create_secret(env, "s")
    other = await env.join(env.member())
    member = (await env.start(lambda request: done.add(request.key), kubeconfig=proxy.kubeconfig)).member
    await env.settled(member, other)
    await wait_for_async(lambda: member._machine.gate.open_count, "the first slice")
    rule = proxy.inject("secrets", delayed, lists)
    informer = member.informer("v1/secrets", sharded=sharded)
    await wait_for_async(lambda: rule["hits"], "the list")
    other.leave()
    keys = env.create(*"abcdefgh")
    await wait_for_async(lambda: done == set(keys), "work in the old slice and in the new one")
    for read in (informer.list, lambda: informer.get(f"{env.namespace}/s")):
        with pytest.raises(NotReady, match="v1/secrets"):
            read()
    may_list.set()
    await informer.ready()
    assert informer.get(f"{env.namespace}/s")
    assert informer.get(f"{env.namespace}/missing") is None


async def test_a_sharded_informer_is_not_ready_before_a_new_members_first_slices(env):
    env.create_ring(slices=4, settleSeconds=1)
    keys = env.create(*"abcdefgh")
    member = env.member()
    informer = member.informer("v1/configmaps")
    await env.join(member)
    await informer.ready()
    assert all(map(informer.get, keys))


async def test_a_handler_that_awaits_an_informer_does_not_wait_for_another_slices_barrier(env, proxy):
    done = set()

    async def reconcile(request):
        await member.informer("v1/configmaps").ready()
        done.add(request.key)

    env.create_ring(slices=2)
    other = await env.join(env.member())
    member = (await env.start(reconcile, owns=["v1/secrets"], kubeconfig=proxy.kubeconfig)).member
    await env.settled(member, other)
    await wait_for_async(lambda: member._machine.gate.open_count, "the first slice")
    proxy.inject("secrets", silence)
    other._manager.driver.leave(at_once=True)
    await wait_for_async(lambda: member._machine.slices.barrier.waiting, "the second slice")
    wanted = set(filter(member.owns, env.create(*(f"item-{index}" for index in range(24)))))
    await wait_for_async(lambda: done == wanted != set(), "work in the open slice")


async def test_a_controller_added_later_waits_for_its_own_caches_or_fails_alone(env, proxy):
    may_list, seen = asyncio.Event(), []

    async def delayed(request):
        await may_list.wait()
        return await proxy.forward(request)

    env.create_ring(slices=1)
    (key,) = env.create("a")
    create_secret(env, "child", "a")
    member = await env.join(env.member(kubeconfig=proxy.kubeconfig))
    await wait_for_async(lambda: member.owns(key), "the slice")
    with pytest.raises(ConfigurationError, match="v1/podz"):
        await Controller(member=member, resource="v1/podz", reconcile=print).serve(handle_signals=False)
    proxy.inject("secrets", delayed, lists)
    controller = Controller(
        member=member,
        resource="v1/configmaps",
        owns=["v1/secrets"],
        reconcile=lambda request: seen.append(len(request.children("v1/secrets"))),
    )
    await wait_for_async(lambda: controller._dispatcher.queue._not_admitted, "the key to wait")
    may_list.set()
    assert (await wait_for_async(lambda: seen, "the reconcile"))[0] == 1


async def test_closing_an_informer_ends_its_watch_unless_a_controller_needs_it(env, proxy):
    done, events = set(), []
    env.create_ring(slices=1)
    controller = env.controller(lambda request: done.add(request.name), kubeconfig=proxy.kubeconfig)
    member = controller.member
    secrets, config_maps = member.informer("v1/secrets"), member.informer("v1/configmaps")
    config_maps.on_event(events.append)
    await env.join(member)
    await wait_for_async(lambda: proxy.watches("secrets"), "the watch")
    await asyncio.to_thread(secrets.close)
    config_maps.close()
    env.create("a")
    await wait_for_async(lambda: done and not proxy.watches("secrets"), "work, and the end of the watch")
    assert not events
    with pytest.raises(RuntimeError, match="closed"):
        config_maps.get(f"{env.namespace}/a")
    create_secret(env, "s")
    await (again := member.informer("v1/secrets")).ready()
    assert len(again.list()) == 1


@pytest.mark.parametrize("through", ["the watch", "a new list"])
async def test_events_tell_first_sight_from_creation_and_a_move_from_a_deletion(env, proxy, through):
    events = []
    env.create_ring(slices=1)
    env.create("old", data={"parent": "a"})
    member = env.member(kubeconfig=proxy.kubeconfig)
    informer = member.informer(Resource("v1/configmaps", key=lambda value: value["data"]["parent"] or None))
    informer.on_event(lambda e: events.append((e.type, e.key.split("/")[1], e.initial, e.moved)))
    await env.join(member)

    async def expect(*wanted):
        if through == "a new list":
            informer._group.first.store.gap()
        await wait_for_async(lambda: len(events) >= len(wanted), "the events")
        assert tuple(events) == wanted
        events.clear()

    await expect(("added", "old", True, False))
    env.create("new", data={"parent": "a"})
    await expect(("added", "new", through == "a new list", False))
    env.api.merge(f"{env.config_maps}/new", {"data": {"parent": "b"}})
    await expect(("deleted", "new", False, True), ("added", "new", True, True))
    env.api.merge(f"{env.config_maps}/new", {"data": {"parent": ""}})
    await expect(("deleted", "new", False, True))
    env.api.delete(f"{env.config_maps}/old")
    await expect(("deleted", "old", False, False))


async def test_a_child_is_read_from_the_informer_behind_the_barrier_however_the_others_lag(env, proxy):
    seen = []
    lagging = Resource("v1/secrets", field_selector="type=Opaque")

    def reconcile(request):
        reads = {name: request.cached("v1/secrets", name) for name in ("changed", "deleted", "shared")}
        reads["chosen"] = request.cached(lagging, "changed")
        seen.append({name: value and value["metadata"].get("labels", {}) for name, value in reads.items()})

    env.create_ring(slices=1)
    env.create("a")
    for name, parent in (("changed", "a"), ("deleted", "a"), ("shared", None)):
        create_secret(env, name, parent)
    proxy.inject("secrets", silence, lambda request: is_watch(request) and "fieldSelector" in request.query)
    member = env.member(kubeconfig=proxy.kubeconfig)
    member.informer(lagging, sharded=False)
    Controller(member=member, resource="v1/configmaps", owns=["v1/secrets"], reconcile=reconcile)
    await env.join(member)
    env.api.merge(f"{env.secrets}/changed", {"metadata": {"labels": {"n": "1"}}})
    env.api.delete(f"{env.secrets}/deleted")
    wanted = {"changed": {"n": "1"}, "deleted": None, "shared": {}, "chosen": {}}
    await wait_for_async(lambda: seen and seen[-1] == wanted, "the reads")


async def test_a_recreated_object_waits_for_the_cleanup_of_its_old_uid(env):
    may_end, runs = threading.Event(), []

    def reconcile(request):
        runs.append((request.uid, request.object is not None))
        if request.object is None:
            may_end.wait(30)

    env.create_ring(shardBy="UID", slices=1)
    env.create("a")
    old = env.read("a")["metadata"]["uid"]
    queue = (await env.start(reconcile))._dispatcher.queue
    await wait_for_async(lambda: runs, "the first reconcile")
    try:
        env.api.delete(f"{env.config_maps}/a")
        (key,) = env.create("a")
        await wait_for_async(lambda: queue._running.get(key), "the new object to wait")
        assert len(runs) <= 2
    finally:
        may_end.set()
    await wait_for_async(lambda: len(runs) == 3, "the new object's reconcile")
    assert runs == [(old, True), (old, False), (env.read("a")["metadata"]["uid"], True)]
