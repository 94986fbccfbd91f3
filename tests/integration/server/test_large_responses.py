"""The memory and the event loop time of one large response, measured in process with 65,536 slices."""

import asyncio
import tracemalloc
from functools import partial
from urllib.parse import parse_qsl

import pytest
from starlette.requests import Request

from tests.support.model_ring import ModelRing
from vnodeslice_server.balancer.plan import phases
from vnodeslice_server.endpoints import reads, rendering
from vnodeslice_server.endpoints.request_context import Call, RequestInfo
from vnodeslice_server.registry.registry import Registry
from vnodeslice_server.registry.slices import SLICES
from vnodeslice_server.storage.entries import CacheEntry
from vnodeslice_server.storage.records import Record
from vnodeslice_server.storage.store import Store

SIZE = 65_536
TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"
WATCH_LIST = "watch=1&resourceVersion=0&allowWatchBookmarks=1"


@pytest.fixture(scope="module")
def entries():
    model = ModelRing(slices=SIZE)
    writes = (phases.create_slice(model.ring, index, f"{index:036}", model.as_of) for index in range(SIZE))
    return [CacheEntry.of(write.key, write.value, 5) for write in writes]


@pytest.fixture
def registry(entries, monkeypatch):
    """These reads are served from the cache, so the store needs no etcd."""
    monkeypatch.setattr(Store, "in_sync", True)
    store = Store(None, [SLICES.stored])
    store.cache.reset(entries, [], 5, 0)
    return Registry(SLICES, store, None)


async def serve(registry, query, send, disconnected, **headers):
    scope = {
        "type": "http",
        "headers": [(k.replace("_", "-").encode(), v.encode()) for k, v in headers.items()],
    }
    Call(RequestInfo("list", "", namespace="ns"), dict(parse_qsl(query))).attach(scope)

    async def receive():
        await disconnected.wait()
        return {"type": "http.disconnect"}

    read = partial(reads.watch, budget=None, departures=None) if "watch" in query else reads.list_
    response = await read(registry, Request(scope))
    await response(scope, receive, send)


@pytest.mark.parametrize(
    ("query", "headers"),
    [
        ("resourceVersion=0", {}),
        ("resourceVersion=0", {"accept_encoding": "gzip"}),
        ("resourceVersion=5&limit=65000", {}),
        ("resourceVersion=0", {"accept": TABLE}),
        (WATCH_LIST, {}),
    ],
)
async def test_a_large_response_takes_under_2_mb_and_lets_other_tasks_run(registry, query, headers):
    sent, iterations, disconnected = [], 0, asyncio.Event()

    async def send(message):
        sent.append(len(message.get("body", b"")))
        if b"initial-events-end" in message.get("body", b""):
            disconnected.set()

    tracemalloc.start()
    try:
        serving = asyncio.create_task(serve(registry, query, send, disconnected, **headers))
        while not serving.done():
            iterations += 1
            await asyncio.sleep(0)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    await serving
    assert sum(sent) > SIZE * (10 if "accept_encoding" in headers else 300)
    assert peak < 2_000_000
    assert iterations > SIZE / 200


async def test_a_yaml_list_lets_other_tasks_run_after_each_item(registry):
    async def send(message):
        pass

    query, iterations = "resourceVersion=5&limit=300", 0
    serving = asyncio.create_task(serve(registry, query, send, asyncio.Event(), accept="application/yaml"))
    while not serving.done():
        iterations += 1
        await asyncio.sleep(0)
    await serving
    assert iterations > 300


async def test_an_event_is_encoded_once_for_each_representation(registry, entries, monkeypatch):
    encoded, original = [], rendering._line
    monkeypatch.setattr(rendering, "_line", lambda *args: encoded.append(args) or original(*args))
    messages, disconnected = asyncio.Queue(), asyncio.Event()
    accepts = ["application/json", "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"] * 20
    watches = [
        asyncio.create_task(
            serve(registry, "watch=1&resourceVersion=5", messages.put, disconnected, accept=accept)
        )
        for accept in accepts
    ]
    for _ in accepts:
        assert (await messages.get())["status"] == 200
    registry.store.cache.apply([Record(entries[0].key, None, 6)], 6, 0)
    bodies = [(await messages.get())["body"] for _ in accepts]
    disconnected.set()
    await asyncio.gather(*watches)
    assert len(encoded) == len(set(bodies)) == 2
    assert len(registry.store.cache[SLICES.stored].watchers) == 0
