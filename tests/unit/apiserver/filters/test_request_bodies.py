"""Which bodies are read ahead of flow control, and how a tenant's large writes take turns."""

import asyncio

import pytest

from tests.support import wait_for_async
from tests.support.model_ring import ModelRing
from vnodeslice_server.endpoints.request_context import Call, RequestInfo, User
from vnodeslice_server.filters.request_bodies import MAX_SERVER_BYTES, MAX_TENANT_BYTES, RequestBodies
from vnodeslice_server.machinery.errors import StatusError


class Server:
    """Its app keeps each request until `finish` is set."""

    def __init__(self):
        self.model, self.entered, self.finish, self.tasks = ModelRing(), [], asyncio.Event(), []
        self.filter = RequestBodies(self._app, self.model.cache)

    async def _app(self, scope, receive, send):
        self.entered.append(Call.of(scope))
        await self.finish.wait()

    async def send(self, account, size, resource="rings", name="", *, stalled=False, headers=None):
        headers = headers or {"content-length": str(size)}
        scope = {"headers": [(key.encode(), value.encode()) for key, value in headers.items()]}
        info = RequestInfo("patch" if name else "create", "", resource=resource, namespace="ns", name=name)
        Call(info, {}, User(f"system:serviceaccount:{account}")).attach(scope)
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": b"x" * size, "more_body": stalled})
        self.tasks.append(asyncio.create_task(self.filter(scope, messages.get, None)))
        await asyncio.sleep(0)
        return self.tasks[-1]


@pytest.fixture
async def server():
    server = Server()
    yield server
    for task in server.tasks:
        task.cancel()
    await asyncio.gather(*server.tasks, return_exceptions=True)
    await wait_for_async(lambda: not server.filter._tenants, "every tenant to be forgotten")
    assert server.filter._held_bytes == 0


async def test_a_slow_heartbeat_or_large_body_does_not_reach_flow_control(server):
    await server.send("a:x", 10, "heartbeats", stalled=True)
    await server.send("a:x", 20_000, stalled=True)
    assert server.entered == []


async def test_the_accounts_of_a_namespace_take_turns_at_large_writes_only(server):
    for account, size in (("a:x", 20_001), ("a:y", 20_002), ("a:y", 3), ("b:x", 20_004)):
        await server.send(account, size)
    await server.send("a:x", 20_005, "heartbeats")
    assert [call.write_bytes for call in server.entered] == [20_001, 3, 20_004, 20_005]
    server.finish.set()
    await wait_for_async(lambda: len(server.entered) == 5, "the second large write")


async def test_a_write_is_charged_for_its_object_for_yaml_and_for_a_body_of_unknown_length(server):
    server.model.annotate(server.model.ring, {"a": "x" * 50_000})
    await server.send("a:x", 10, name="web")
    await server.send("b:x", 2_000, headers={"content-length": "2000", "content-type": "application/yaml"})
    await server.send("c:x", 30_000, headers={"transfer-encoding": "chunked"})
    assert [call.write_bytes for call in server.entered] == [
        len(server.model.ring.encoded) + 10,
        20_000,
        30_000,
    ]


async def test_the_bytes_in_progress_are_limited_for_each_tenant_and_for_the_server(server):
    size = MAX_TENANT_BYTES // 3
    for _ in range(2):
        assert not (await server.send("a:x", size)).done()
    with pytest.raises(StatusError, match='large writes of "system:serviceaccount:a"') as refusal:
        await (await server.send("a:y", size))
    assert refusal.value.code == 429
    others = [await server.send(f"t{number}:x", size) for number in range(MAX_SERVER_BYTES // size)]
    assert not others[0].done()
    with pytest.raises(StatusError, match="large writes on this replica"):
        await others[-1]
