"""The harness's own parts: each can tell wrong from right."""

import asyncio
import json

import pytest

from tests.chaos.judge import Judge
from tests.chaos.links import BOTH, DOWN, HOST, UP, Link
from tests.chaos.truth import Selection, Stored, Truth
from tests.support import wait_for_async
from vnodeslice_tools.history import AckedWrite, Freeze, Work

SLICES = Selection("virtualnodeslices")
STREAM = [
    (2, "ADDED", "a"),
    (3, "ADDED", "b"),
    (4, "MODIFIED", "a"),
    (6, "MODIFIED", "b"),
    (7, "DELETED", "a"),
]


@pytest.fixture
def truth():
    truth = Truth()
    truth.add(SLICES.plural, "a", 2, Stored(2, "Active", "x"))
    truth.add(SLICES.plural, "b", 3, Stored(3, "Active", "y"))
    truth.add(SLICES.plural, "a", 4, Stored(4, "Draining", "x"))
    truth.add("members", "x", 5, Stored(5))
    truth.add(SLICES.plural, "b", 6, Stored(6, "Active", "x"))
    truth.add(SLICES.plural, "a", 7, None)
    return truth


def test_a_stream_must_have_no_gap_repeat_or_disorder(truth):
    assert truth.stream_problem(SLICES, 1, 7, STREAM) is None
    for i in range(len(STREAM)):
        assert truth.stream_problem(SLICES, 1, 7, STREAM[:i] + STREAM[i + 1 :])
        assert truth.stream_problem(SLICES, 1, 7, STREAM[: i + 1] + STREAM[i:])
    assert truth.stream_problem(SLICES, 1, 7, [STREAM[1], STREAM[0], *STREAM[2:]])
    assert truth.events(SLICES._replace(phase="Active"), 2, 5) == [(3, "ADDED", "b"), (4, "DELETED", "a")]


def test_a_read_must_be_fresh_and_of_one_revision(truth):
    truth.forget(3)
    assert truth.read_problem(SLICES, 4, 5, {"a": 4, "b": 3}) is None
    assert truth.read_problem(SLICES, 6, 5, {"a": 4, "b": 3})
    assert truth.read_problem(SLICES, 4, 5, {"a": 4, "b": 6})
    assert truth.read_problem(SLICES, 4, 5, {"a": 4})


def test_the_largest_share_counts_only_grants_since_then(truth):
    assert (truth.largest_share(3), truth.largest_share(6)) == (2, 0)


KEY = "chaos/busy-0"


@pytest.fixture
def judge(tmp_path):
    """Judges one round of ended work, given the ledger's new entries as (member, token)."""
    ledger = tmp_path / "ledger"
    judge = Judge(ledger)

    def one_round(works, entries=(), freezes=()):
        with ledger.open("a") as file:
            file.writelines(json.dumps(["write", KEY, *entry]) + "\n" for entry in entries)
        return judge.judge(works, [], freezes, judge.read_ledger(), None)

    one_round.counts = judge.counts
    return one_round


@pytest.mark.parametrize(
    ("later", "violation"),
    [
        (Work(KEY, "b", 6, 9, 10, read=20), None),
        (Work(KEY, "b", 6, 9, 10, read=10), "missed an acknowledged write"),
        (Work(KEY, "b", 4, 9, 10, read=20), "a token went back"),
        (Work(KEY, "b", 5, 9, 10, read=20), "shared a token"),
        (Work(KEY, "b", 6, 3.5, 10, read=20), "two members on one key"),
    ],
)
def test_a_round_is_held_against_those_long_before(judge, later, violation):
    assert (
        judge([Work(KEY, "a", 5, 1, 2, 10, (AckedWrite(20, 1.5, 1.6),)), Work(KEY, "a", 5, 3, 4, 10)]) == []
    )
    assert judge([]) == []
    found = judge([later])
    assert [violation in text for text in found] == [True] if violation else found == []


def test_a_handoff_is_counted_once(judge):
    judge([Work(KEY, "a", 5, 1, 2, 10, (AckedWrite(20, 1.5, 1.6),)), Work(KEY, "b", 6, 3, 4, 20)])
    judge([Work(KEY, "b", 6, 5, 6, 20)])
    assert judge.counts["handoffs"] == 1


def test_only_a_frozen_member_may_be_refused_by_the_ledger(judge):
    works = [Work(KEY, "a", 5, 1, 9, 10), Work(KEY, "b", 6, 7, 8, 10)]
    assert judge(works, [("b", 6), ("a", 5)], [Freeze("a", 1.5, 8.9)]) == []
    assert judge.counts["their token-checked writes refused"] == 1
    assert "still at work" in judge([], [("a", 5)])[0]


@pytest.fixture
async def linked():
    """A link, both ends of a connection through it, and a way to make another."""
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
    with link.spoiled("stall", UP):
        arrival = asyncio.create_task(passes(client, server))
        assert all([await passes(server, client) for _ in range(20)])
        assert not arrival.done()
    assert await arrival


async def test_a_connection_that_lost_bytes_stays_silent(linked):
    link, client, server, connect = linked
    (pipe,) = link._pipes
    with link.spoiled("drop", DOWN):
        server[1].write(b"lost")
        await wait_for_async(lambda: pipe.flows["down"].dead, "the bytes to be dropped")
    arrival = asyncio.create_task(passes(server, client))
    assert all([await passes(client, server) for _ in range(20)])
    assert await passes(*reversed(await connect()))
    assert not arrival.done()
    arrival.cancel()


async def test_a_cut_ends_both_ends(linked):
    link, client, server, _ = linked
    with link.spoiled("cut", BOTH):
        assert await client[0].read() == await server[0].read() == b""
