"""Handlers that fail in unusual ways, and the preconditions of their writes."""

import asyncio
from collections import Counter

from tests.support import wait_for_async
from vnodeslice import ApiError


class Falsy(Exception):
    def __len__(self):
        return 0


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("cannot be printed")

    __repr__ = __str__


def config_map(name, **fields):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, **fields}


async def test_a_key_is_retried_after_any_unusual_exception(env, caplog):
    calls = Counter()
    errors = {
        "stop": StopIteration(),
        "falsy": Falsy(),
        "unprintable": Unprintable(),
        "base": BaseException(),
    }

    def reconcile(request):
        calls[request.name] += 1
        if calls[request.name] > 1:
            return None
        if request.name == "answer":
            return [Unprintable()]
        raise errors[request.name]

    env.create_ring()
    env.create("answer", *errors)
    await env.start(reconcile)
    await wait_for_async(lambda: calls == dict.fromkeys(["answer", *errors], 2), "a retry of each")
    assert "StopIteration" in caplog.text


async def test_applying_to_its_own_object_does_not_recreate_it_after_deletion(env):
    outcome = asyncio.get_running_loop().create_future()

    async def reconcile(request):
        if request.object is not None and not outcome.done():
            env.api.delete(f"{env.config_maps}/a")
            await wait_for_async(lambda: request.cached("v1/configmaps", "a") is None, "the cached delete")
            applying = request.apply(config_map("a", data={"by": "me"}))
            outcome.set_result((await asyncio.gather(applying, return_exceptions=True))[0])

    env.create_ring()
    env.create("a")
    await env.start(reconcile)
    error = await asyncio.wait_for(outcome, 30)
    assert isinstance(error, ApiError)
    assert error.reason == "Conflict"
    assert not env.api.read(env.config_maps)["items"]


async def test_a_key_without_a_slash_has_the_same_owner_as_its_cluster_scoped_object(env):
    env.create_ring(slices=64)
    members = [env.member() for _ in range(2)]
    informers = [member.informer("v1/namespaces") for member in members]
    for member in members:
        await env.join(member)
    await env.settled(*members)
    names = [f"name-{index}" for index in range(40)]
    await wait_for_async(lambda: all(any(m.owns(f"/{n}") for m in members) for n in names), "all to open")
    assert [members[0].owns(name) for name in names] == [members[0].owns(f"/{name}") for name in names]
    await wait_for_async(lambda: any(member.owns("default") for member in members), "its slice to open")
    assert [bool(informer.get("default")) for informer in informers] == [m.owns("default") for m in members]


async def test_a_singleton_may_take_no_argument(env):
    ran = []
    env.create_ring(slices=1)
    controller = env.controller(print)
    controller.singleton("once", lambda: ran.append(True))
    await env.join(controller.member)
    await wait_for_async(lambda: ran, "the singleton")
