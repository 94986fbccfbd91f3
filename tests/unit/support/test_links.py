"""The link injects each of its faults as described."""

import asyncio

import pytest

from tests.support import wait_for_async
from tests.support.links import BOTH, DOWN, HOST, UP, Link


@pytest.fixture
async def linked():
    """Yield a link, both ends of a connection through it, and a function that opens another connection."""
    accepted, writers = asyncio.Queue(), []

    async def connect():
        ends = await asyncio.open_connection(HOST, link.port), await accepted.get()
        writers.extend(writer for _, writer in ends)
        return ends

    server = await asyncio.start_server(lambda *end: accepted.put_nowait(end), HOST, 0)
    async with server, Link(server.sockets[0].getsockname()[1], silence_seconds=600) as link:
        yield link, *await connect(), connect
        for writer in writers:
            writer.close()


async def passes(sender, receiver, data=b"x"):
    sender[1].write(data)
    return await receiver[0].readexactly(len(data)) == data


async def test_a_stall_holds_bytes_back_one_way(linked):
    link, client, server, _ = linked
    with link.fault("stall", UP):
        arrival = asyncio.create_task(passes(client, server))
        assert all([await passes(server, client) for _ in range(20)])
        assert not arrival.done()
    assert await arrival


async def test_a_connection_that_lost_bytes_stays_silent(linked):
    link, client, server, connect = linked
    (pipe,) = link._pipes
    with link.fault("drop", DOWN):
        server[1].write(b"lost")
        await wait_for_async(lambda: pipe.flows["down"].dead, "the bytes to be dropped")
    arrival = asyncio.create_task(passes(server, client))
    assert all([await passes(client, server) for _ in range(20)])
    assert await passes(*reversed(await connect()))
    assert not arrival.done()
    arrival.cancel()


async def test_a_cut_closes_both_ends(linked):
    link, client, server, _ = linked
    with link.fault("cut", BOTH):
        assert await client[0].read() == await server[0].read() == b""
