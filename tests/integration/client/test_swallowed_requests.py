"""A member whose first request of every kind is swallowed, and whose slice watch dies silently."""

import asyncio

from tests.support import wait_for_async
from tests.support.proxy import is_watch, silence

HOUR = 3600


async def swallow(request):
    await asyncio.Event().wait()


async def test_a_member_joins_replaces_its_dead_watch_and_leaves_before_any_timeout(env, proxy, monkeypatch):
    monkeypatch.setattr("vnodeslice._membership.ring_client._TIMEOUT_SECONDS", HOUR)
    monkeypatch.setattr("vnodeslice._informer.collection_reader._PAGE_SECONDS", HOUR)
    env.create_ring(drainTimeoutSeconds=2 * HOUR)  # This makes the slice watch's own timeout an hour.
    rules = [
        proxy.inject("rings", swallow, times=1),
        proxy.inject("members", swallow, lambda request: request.method == "POST", times=1),
        proxy.inject("heartbeats", swallow, times=1),
        proxy.inject("virtualnodeslices", swallow, times=1),
        proxy.inject("virtualnodeslices", silence, is_watch, times=1),
    ]
    async with env.member(kubeconfig=proxy.kubeconfig) as member:
        await wait_for_async(lambda: proxy.seen("virtualnodeslices", is_watch)[1:], "a second slice watch")
        await env.settled(member)
        other = await env.join(env.member())
        await env.settled(member, other)
    assert [rule["hits"] for rule in rules] == [1] * len(rules)
    assert len(env.api.read(f"{env.base}/members")["items"]) == 1
