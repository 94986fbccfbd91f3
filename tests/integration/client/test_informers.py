"""An informer on a real kube-apiserver, through every way in which lists and watches fail."""

import base64
import time

import pytest

from tests.support import wait_for_async
from tests.support.proxy import answer, error_event, is_list, is_watch, silence, truncated_line
from vnodeslice import Resource


def versions(values):
    return {value["metadata"]["name"]: value["metadata"]["resourceVersion"] for value in values}


async def equal_to_server(env, informer):
    wanted = versions(env.api.read(env.config_maps)["items"])
    await wait_for_async(lambda: versions(informer.list()) == wanted, "the cache to equal the server")


async def watching(env, proxy, **options):
    env.create_ring(slices=2)
    member = env.member(kubeconfig=proxy.kubeconfig)
    informer, events = member.informer("v1/configmaps", **options), []
    informer.on_event(lambda event: events.append((event.type, event.object["metadata"]["name"])))
    await env.join(member)
    await equal_to_server(env, informer)
    return informer, events


FAULTS = {
    "410 as a status": answer(410, "Expired"),
    "410 in the stream": error_event(410, "Expired"),
    "429": answer(429),
    "plain 503": answer(503),
    "truncated line": truncated_line,
    "silence": silence,
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_after_a_fault_the_cache_equals_the_server_and_deletes_are_reported(
    env, proxy, fault, monkeypatch
):
    if fault == "silence":
        monkeypatch.setattr("vnodeslice._informer.reflector.WATCH_SECONDS", 1.5)
        monkeypatch.setattr("vnodeslice._informer.reflector.SILENCE_MARGIN_SECONDS", 0.5)
    env.create("same", "changed", "deleted")
    informer, events = await watching(env, proxy)
    await wait_for_async(lambda: proxy._streams and proxy.seen("configmaps", is_watch), "the watch")
    events.clear()
    rule = proxy.inject("configmaps", FAULTS[fault], is_watch, times=1)
    await wait_for_async(lambda: proxy.cut_watches("configmaps") or rule["hits"], "the fault", interval=0.005)
    env.api.merge(f"{env.config_maps}/changed", {"data": {"n": "1"}})
    env.api.delete(f"{env.config_maps}/deleted")
    env.create("added")
    await equal_to_server(env, informer)
    assert sorted(events) == [("added", "added"), ("deleted", "deleted"), ("modified", "changed")]


async def test_a_list_honours_retry_after_and_starts_again_after_an_expired_token(env, proxy):
    times = []

    async def throttle(request):
        times.append(time.monotonic())
        return await (answer(429, **{"Retry-After": "1"}) if len(times) == 1 else proxy.forward)(request)

    env.create(*(f"item-{index}" for index in range(30)))
    proxy.inject("configmaps", error_event(500, "InternalError"), lambda r: "sendInitialEvents" in r.query)
    proxy.inject("configmaps", throttle, is_list, times=2)
    expired = proxy.inject("configmaps", answer(410, "Expired"), lambda r: "continue" in r.query, times=1)
    informer, events = await watching(env, proxy, sharded=False)
    assert times[1] - times[0] >= 1
    assert (expired["hits"], len(events)) == (1, 30)
    assert informer.get(f"{env.namespace}/item-3") == env.read("item-3")


async def test_watchlist_is_used_where_the_server_has_it(env, proxy):
    env.create_ring(slices=3)
    member = env.member(kubeconfig=proxy.kubeconfig)
    informer = member.informer("loadbalance.k8s.io/v1/virtualnodeslices", sharded=False)
    await env.join(member)
    await wait_for_async(lambda: len(informer.list()) == 3, "the slices")
    assert proxy.seen("virtualnodeslices", lambda request: "sendInitialEvents" in request.query)
    assert not proxy.seen("virtualnodeslices", is_list)


async def test_objects_of_one_and_a_half_megabytes(env, proxy):
    big = {"binaryData": {"blob": base64.b64encode(bytes(1_000_000)).decode()}, "data": {"pad": "<" * 30_000}}
    env.create("listed", **big)
    informer, _ = await watching(env, proxy)
    env.create("watched", **big)
    await equal_to_server(env, informer)
    assert len(env.api.get(f"{env.config_maps}/watched").content) > 1_500_000
    assert [informer.get(f"{env.namespace}/{name}")["data"] for name in ("listed", "watched")] == [
        big["data"]
    ] * 2


async def test_an_informer_added_later_can_be_awaited_and_can_return_models(env):
    from kubernetes.client import V1Namespace

    env.create_ring()
    (key,) = env.create("a")
    member = await env.join(env.member())
    await wait_for_async(lambda: member.owns(key), "ownership")
    config_maps = member.informer("v1/configmaps")
    namespaces = member.informer(
        Resource("v1/namespaces", field_selector=f"metadata.name={env.namespace}"), sharded=False
    )
    await config_maps.ready()
    await namespaces.ready()
    assert config_maps.get(key) == env.read("a")
    assert namespaces.get(env.namespace, model=V1Namespace).status.phase == "Active"
    assert member.informer("v1/configmaps") is config_maps
