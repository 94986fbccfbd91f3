"""Lease renewals, on streams that the test answers by hand."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.support import wait_for_async
from vnodeslice_server.storage import renewals
from vnodeslice_server.storage.errors import Unavailable
from vnodeslice_server.storage.grpc_stream import StreamEnded


class Stream:
    def __init__(self, address):
        self.address, self.requests, self.ended = address, [], False
        self._responses = asyncio.Queue()

    def send(self, lease):
        self.requests.append(lease)

    def answer(self, lease, seconds=10):
        self._responses.put_nowait(SimpleNamespace(ID=lease, TTL=seconds))

    def refuse(self):
        self._responses.put_nowait(None)

    async def responses(self, metadata):
        try:
            while response := await self._responses.get():
                yield response
            raise StreamEnded("no leader")
        finally:
            self.ended = True


class Cluster:
    def __init__(self):
        self.streams, self.moves, self.refusing = [], [], ""
        self.renewals = renewals.Renewals(lambda: "abc", self._connect, int, (), self.moves.append)

    def renew(self, lease):
        return asyncio.create_task(self.renewals.renew(lease))

    async def stream(self, number):
        await wait_for_async(lambda: len(self.streams) > number, "a stream", interval=0.001)
        return self.streams[number]

    def _connect(self, address):
        self.streams.append(stream := Stream(address))
        if address in self.refusing:
            stream.refuse()
        return stream


@pytest.fixture
async def cluster(monkeypatch):
    """The renewals are on a stream to the member a, which has answered once."""
    monkeypatch.setattr(renewals, "_TICK_SECONDS", 0.005)
    monkeypatch.setattr(renewals, "_TIMEOUT_SECONDS", 600)
    cluster = Cluster()
    first = cluster.renew(1)
    (await cluster.stream(0)).answer(1)
    assert await first == 10
    del cluster.streams[1:]
    yield cluster
    cluster.renewals.close()


async def test_a_silent_stream_is_replaced_by_the_first_that_answers(cluster):
    waiting = [cluster.renew(lease) for lease in (2, 3, 4)]
    await cluster.stream(3)
    silent, _, winner, _ = cluster.streams[:4]
    assert [(each.address, each.requests) for each in cluster.streams[1:4]] == [
        ("b", [4]),
        ("c", [4]),
        ("a", [4]),
    ]
    for lease in (4, 2, 3):
        winner.answer(lease, seconds=lease)
    assert await asyncio.gather(*waiting) == [2, 3, 4]
    assert (cluster.moves, silent.ended) == (["a", "c"], True)


async def test_a_stream_that_was_only_slow_is_kept(cluster):
    waiting = cluster.renew(2)
    hedge = await cluster.stream(1)
    cluster.streams[0].answer(2)
    assert await waiting == 10
    await wait_for_async(lambda: hedge.ended, "the hedge to be closed")
    assert (cluster.moves, cluster.streams[0].ended) == (["a"], False)


async def test_a_renewal_is_not_answered_by_an_earlier_request_for_the_same_lease(cluster):
    """A member counts its deadline from its hedge, which may be later than etcd's renewal for the first."""
    first, hedge = cluster.renew(2), cluster.renew(2)
    await asyncio.sleep(0)
    cluster.streams[0].answer(2)
    await first
    assert (cluster.streams[0].requests, hedge.done()) == ([1, 2, 2], False)
    cluster.streams[0].answer(2, seconds=0)
    assert await hedge == 0


async def test_renewals_wait_out_an_election_while_the_lost_leader_is_silent(cluster):
    cluster.refusing = "bc"
    waiting = cluster.renew(2)
    await cluster.stream(8)
    cluster.refusing = ""
    (await cluster.stream(len(cluster.streams))).answer(2)
    assert await waiting == 10


async def test_renewals_fail_without_a_timeout_once_every_member_has_refused(cluster):
    cluster.refusing = "abc"
    cluster.streams[0].refuse()
    with pytest.raises(Unavailable, match="no leader"):
        await cluster.renew(2)


async def test_a_renewal_that_nobody_answers_times_out(cluster, monkeypatch):
    monkeypatch.setattr(renewals, "_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(Unavailable, match="in time"):
        await cluster.renew(2)
    await wait_for_async(lambda: cluster.streams[0].ended, "the silent stream to be closed")
