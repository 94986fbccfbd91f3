"""`shard_selector=True` against our own server, which filters, and kube-apiserver 1.34, which does not."""

import asyncio
import itertools

import pytest

from tests.support import API, wait_for_async
from vnodeslice import ConfigurationError, Resource
from vnodeslice._api.hashing import fnv1a, parse_bound
from vnodeslice._api.ranges import Range
from vnodeslice._informer.shard_selector import cover
from vnodeslice._informer.store import InformerStore
from vnodeslice_server.machinery.shard_selector import parse_shards


@pytest.mark.parametrize("filters", [True, False])
async def test_ranges_change_under_writes_without_a_gap(env, api, proxy, monkeypatch, filters):
    env.create_ring(shardBy="UID")
    elsewhere = api.create("/api/v1/namespaces", {"metadata": {"generateName": "test-"}})["metadata"]["name"]
    prefix, plural, body = (
        (API, "rings", {"spec": {"slices": 1}}) if filters else ("/api/v1", "configmaps", {})
    )
    path, resource = f"{prefix}/namespaces/{elsewhere}/{plural}", f"{prefix.split('/', 2)[2]}/{plural}"
    names = [f"o{number}" for number in range(24)]
    for name in names:
        api.create(path, {"metadata": {"name": name, "labels": {"n": "0"}}, **body})
    acknowledged, stale, foreign, informers = dict.fromkeys(names, 0), [], [], {}

    def apply(store, event, real=InformerStore.apply, **kind):
        if store.watched_ranges and store.cache.segments.at(event.point) is None:
            foreign.append(event.key)
        real(store, event, **kind)

    def count(value):
        return int(value["metadata"]["labels"]["n"])

    async def reconcile(request):
        """Each write triggers the next, so a single lost event would stop that object for good."""
        if count(request.object) < acknowledged[request.name]:
            if request.token != tokens.get(request.name):
                stale.append(request.name)
        elif writing:
            tokens[request.name], following = request.token, count(request.object) + 1
            await asyncio.sleep(0.3)
            await request.patch({"metadata": {"labels": {"n": str(following)}}})
            acknowledged[request.name] = following

    async def start(identity):
        options = {"watch_namespace": elsewhere, "kubeconfig": proxy.kubeconfig, "shard_selector": True}
        member = (
            await env.start(reconcile, resource=resource, identity=identity, workers=24, **options)
        ).member
        informers[member] = member.informer(resource)
        await env.settled(*informers)
        return member

    async def wait_for_more_writes():
        before = dict(acknowledged)
        await wait_for_async(lambda: all(acknowledged[n] > before[n] + 1 for n in names), "all to be written")

    def watched_ranges():
        """Return the ranges that the open watches ask for."""
        selectors = (request.query["shardSelector"] for request in proxy.watches(f"{elsewhere}/{plural}"))
        return sorted(parse_shards(selector).bounds for selector in selectors)

    def owned(member):
        slices = api.read(f"{env.base}/virtualnodeslices", fieldSelector=f"member={member.name}")["items"]
        spans = (Range(parse_bound(s["spec"]["start"]), parse_bound(s["spec"]["end"])) for s in slices)
        return tuple(itertools.chain(*cover(spans)))

    monkeypatch.setattr(InformerStore, "apply", apply)
    writing, tokens = True, {}
    first, _, _ = [await start(identity) for identity in "abc"]
    first.leave()
    await first.wait()
    del informers[first]
    await env.settled(*informers)
    await wait_for_async(lambda: watched_ranges() == sorted(map(owned, informers)), "the watches to narrow")
    foreign.clear()
    await wait_for_more_writes()
    assert bool(foreign) != filters
    writing = False

    def cached():
        values = [value for informer in informers.values() for value in informer.list()]
        return sorted((value["metadata"]["name"], count(value)) for value in values)

    def stored():
        return sorted((value["metadata"]["name"], count(value)) for value in api.read(path)["items"])

    await wait_for_async(lambda: cached() == stored(), "the caches to equal the server, and not to overlap")
    assert not stale
    for member, informer in informers.items():
        bounds = owned(member)
        for value in informer.list():
            assert sum(bound <= fnv1a(value["metadata"]["uid"].encode()) for bound in bounds) % 2
    reads = proxy.seen(plural, lambda r: r.path == path and r.query.get("limit") != "1")
    assert all("shardSelector" in request.query for request in reads)


async def test_only_objects_that_are_placed_by_their_own_uid_are_filtered(env, proxy):
    options = {"kubeconfig": proxy.kubeconfig, "shard_selector": True, "create_ring": True}
    controller = env.controller(lambda request: None, owns=["v1/secrets"], **options)
    controller.member.informer("v1/services", sharded=False)
    controller.member.informer(Resource("v1/pods", key=lambda pod: None))
    await env.join(controller.member)
    assert env.api.read(f"{env.base}/rings/web")["spec"]["shardBy"] == "UID"
    plurals = ("configmaps", "secrets", "services", "pods")
    await wait_for_async(lambda: all(map(proxy.watches, plurals)), "all to be watched")
    assert [p for p in plurals if proxy.seen(p, lambda r: "shardSelector" in r.query)] == ["configmaps"]


async def test_a_ring_that_is_not_sharded_by_uid_is_refused(env):
    env.create_ring()
    with pytest.raises(ConfigurationError, match=r"needs a Ring with shardBy: UID, .* by Name"):
        await env.join(env.member(shard_selector=True))
