"""Storage on a real etcd. Each read is tested twice: served from the cache, and served from etcd."""

import asyncio
import time

import pytest

from tests.support.widgets import (
    WIDGETS,
    connect,
    loaded,
    names,
    put,
    reflecting,
    remove,
    select,
    take_events,
    widget,
)
from vnodeslice_server.storage import reflector, renewals
from vnodeslice_server.storage.errors import TooNew, TooOld, UnknownFormat
from vnodeslice_server.storage.records import Deleted, GuardedWrite, Unchanged
from vnodeslice_server.storage.store import LATEST, Match, Version


@pytest.fixture
async def etcd(sandbox):
    etcd = connect(sandbox)
    yield etcd
    await etcd.close()


@pytest.fixture
async def store(etcd):
    async with reflecting(await loaded(etcd)) as store:
        yield store


@pytest.fixture(params=["cache", "etcd"])
async def reader(request, etcd, monkeypatch):
    """A store whose cache is in sync, or one whose cache has stopped, so that reads fall back to etcd."""
    store = await loaded(etcd)
    if request.param == "etcd":
        monkeypatch.setattr(reflector, "CATCH_UP_SECONDS", 0)
        yield store
    else:
        async with reflecting(store):
            yield store


@pytest.fixture
def requests_to(monkeypatch):
    def count(etcd):
        sent, original = [], etcd._range
        monkeypatch.setattr(etcd, "_range", lambda request: sent.append(request) or original(request))
        return sent

    return count


async def pages(store, selection, limit, between=None):
    listing = await store.list(selection, limit=limit)
    found = [await names(listing.batches)]
    while listing.next_key:
        if between:
            await between()
        revision = listing.revision
        listing = await store.list(
            selection, Version(Match.EXACT, revision), start=listing.next_key, limit=limit
        )
        assert listing.revision == revision
        found.append(await names(listing.batches))
    return found


class TestWrites:
    async def test_create_needs_the_key_absent(self, etcd, store):
        revision = await etcd.commit(GuardedWrite("widgets/ns/a", widget("a", "red"), 0))
        assert await etcd.commit(GuardedWrite("widgets/ns/a", widget("a", "blue"), 0)) is None
        obj = (await store.get(WIDGETS, "ns", "a")).obj
        assert (obj.colour, obj.metadata.resource_version) == ("red", str(revision))

    async def test_commit_all_drops_only_the_writes_whose_conditions_fail(self, etcd, store):
        await put(etcd, "w07", "red")
        await store.commit_all(
            [GuardedWrite(f"widgets/ns/w{n:02}", widget(f"w{n:02}", "blue"), 0) for n in range(50)]
        )
        await store.sync()
        assert [entry.obj.colour for entry in store.cache[WIDGETS]] == ["blue"] * 7 + ["red"] + ["blue"] * 42

    async def test_the_version_is_not_stored(self, etcd, store):
        await put(etcd, "a")
        entry = await store.get(WIDGETS, "ns", "a")
        await etcd.commit(entry.replaced_by(entry.obj))
        assert b"resourceVersion" not in (await etcd.range("widgets/", None)).records[0].value

    @pytest.mark.parametrize("value", [widget("a", "green"), None])
    async def test_update_and_delete_are_refused_from_a_stale_version(self, etcd, store, value):
        await put(etcd, "a", "red")
        stale = await store.get(WIDGETS, "ns", "a")
        await put(etcd, "a", "blue")
        assert await etcd.commit(stale.replaced_by(value)) is None
        assert await etcd.commit((await store.get(WIDGETS, "ns", "a")).replaced_by(value))
        result = await store.get(WIDGETS, "ns", "a")
        assert (result and result.obj.colour) == (value and value.colour)

    async def test_guards_on_other_keys(self, etcd):
        async def passes(guard):
            revision = await etcd.commit(GuardedWrite("widgets/ns/probe", widget("probe"), 0, (guard,)))
            return bool(revision and await remove(etcd, "probe"))

        key, created_at = "widgets/ns/a", await put(etcd, "a")
        assert (await passes(Unchanged(key, created_at)), await passes(Deleted(key, created_at))) == (
            True,
            False,
        )
        await put(etcd, "a", "red")
        assert (await passes(Unchanged(key, created_at)), await passes(Deleted(key, created_at))) == (
            False,
            False,
        )
        await remove(etcd, "a")
        assert await passes(Deleted(key, created_at))
        await put(etcd, "a")
        assert await passes(Deleted(key, created_at))

    async def test_an_update_keeps_the_lease_and_a_renewal_writes_nothing(self, etcd, store):
        lease = await etcd.grant(60)
        await etcd.commit(GuardedWrite("widgets/ns/a", widget("a"), 0, lease=lease.id))
        revision = await put(etcd, "a", "red")
        assert await asyncio.gather(*(etcd.renew(id) for id in (lease.id, 12345, lease.id))) == [60, 0, 60]
        assert (await store.get(WIDGETS, "ns", "a")).revision == revision
        await etcd.revoke(lease.id)
        assert await store.get(WIDGETS, "ns", "a") is None

    async def test_more_renewals_at_once_than_the_http2_window_holds_each_get_their_answer(
        self, etcd, monkeypatch
    ):
        monkeypatch.setattr(renewals, "_TIMEOUT_SECONDS", 60)
        leases = [await etcd.grant(seconds) for seconds in (600, 700, 800)] * 2_000
        assert await asyncio.gather(*(etcd.renew(each.id) for each in leases)) == [e.seconds for e in leases]

    async def test_concurrent_renewals_share_iterations_of_the_event_loop(self, etcd, monkeypatch):
        """On a loaded replica each iteration is long, so one iteration per renewal would be too slow."""
        monkeypatch.setattr(renewals, "_TIMEOUT_SECONDS", 60)
        lease, iterations = await etcd.grant(600), 0
        await etcd.renew(lease.id)
        work = asyncio.gather(*(etcd.renew(lease.id) for _ in range(300)))
        while not work.done():
            time.sleep(0.01)
            await asyncio.sleep(0)
            iterations += 1
        assert work.result() == [600] * 300 and iterations < 150


class TestReads:
    async def test_a_consistent_read_sees_every_acknowledged_write(self, etcd, reader):
        for number in range(20):
            revision = await put(etcd, "a", str(number))
            assert (await reader.get(WIDGETS, "ns", "a")).revision == revision
            assert (await reader.list(select())).revision >= revision

    async def test_a_namespace_is_not_a_prefix_of_another(self, etcd, reader):
        for key in ("ns/b", "ns/a", "ns-2/c", "ns2/d", "n/e"):
            await put(etcd, key)
        assert await names((await reader.list(select("ns"))).batches) == ["a", "b"]
        assert await names((await reader.list(select())).batches) == ["e", "c", "a", "b", "d"]
        assert await names((await reader.list(select("none"))).batches) == []

    @pytest.mark.parametrize(
        ("selectors", "expected"),
        [
            ({"fields": "colour=red"}, "ac"),
            ({"fields": "colour=red", "namespace": "ns"}, "a"),
            ({"fields": "colour="}, "d"),
            ({"fields": "metadata.name=b", "namespace": "ns"}, "b"),
            ({"fields": "metadata.name=b,colour=red", "namespace": "ns"}, ""),
            ({"fields": "metadata.namespace!=ns"}, "cd"),
            ({"labels": "size in (1,2)"}, "ab"),
        ],
    )
    async def test_selectors(self, etcd, reader, selectors, expected):
        await put(etcd, "ns/a", "red", size="1")
        await put(etcd, "ns/b", "blue", size="2")
        await put(etcd, "other/c", "red")
        await put(etcd, "other/d")
        assert await names((await reader.list(select(**selectors))).batches) == list(expected)

    async def test_pages_show_one_revision_while_writes_go_on(self, etcd, reader):
        for name in "abcde":
            await put(etcd, name)

        async def write_between_pages():
            await put(etcd, "cc")
            await remove(etcd, to_delete.pop())

        to_delete = ["d", "e"]
        assert (await reader.list(select(), limit=2)).remaining == 3
        assert await pages(reader, select(), 2, write_between_pages) == [["a", "b"], ["c", "d"], ["e"]]

    async def test_a_page_is_filled_however_rare_the_matches(self, etcd, reader):
        rare = {0, 290, 299}
        await asyncio.gather(*(put(etcd, f"w{n:03}", rare=str(n in rare)) for n in range(300)))
        assert await pages(reader, select(labels="rare=True"), 2) == [["w000", "w290"], ["w299"]]
        assert await pages(reader, select(labels="rare=False"), 297) == [
            [f"w{n:03}" for n in range(300) if n not in rare],
            [],
        ]

    async def test_an_exact_list_is_of_that_revision(self, etcd, reader):
        revisions = [await put(etcd, "a", "red"), await put(etcd, "b", "red"), await put(etcd, "a", "blue")]
        reds = [
            await reader.list(select("ns", fields="colour=red"), Version(Match.EXACT, r)) for r in revisions
        ]
        assert [await names(listing.batches) for listing in reds] == [["a"], ["a", "b"], ["b"]]
        assert [listing.revision for listing in reds] == revisions

    async def test_a_replica_that_started_later_continues_a_paginated_list_from_etcd(self, etcd, store):
        for name in "abc":
            await put(etcd, name)
        first = await store.list(select(), limit=1)
        await remove(etcd, "b")
        rest = await (await loaded(etcd)).list(
            select(), Version(Match.EXACT, first.revision), start=first.next_key
        )
        assert await names(rest.batches) == ["b", "c"]

    @pytest.mark.parametrize("match", [Match.EXACT, Match.NOT_OLDER])
    async def test_a_future_revision_is_too_new(self, store, match, monkeypatch):
        monkeypatch.setattr(reflector, "CATCH_UP_SECONDS", 0.01)
        with pytest.raises(TooNew):
            await store.list(select(), Version(match, 10**12))

    async def test_a_read_waits_for_the_cache_to_reach_its_revision(self, etcd):
        store = await loaded(etcd)
        revision = await put(etcd, "a")
        assert await store.get(WIDGETS, "ns", "a", Version(Match.ANY)) is None
        reading = asyncio.create_task(store.get(WIDGETS, "ns", "a", Version(Match.NOT_OLDER, revision)))
        async with reflecting(store):
            assert (await reading).revision == revision

    async def test_pages_and_past_revisions_are_served_from_the_cache(self, etcd, store, requests_to):
        revisions = [await put(etcd, name) for name in "abcd"]
        sent = requests_to(etcd)
        assert len(await pages(store, select(), 1)) == 4
        assert await names((await store.list(select(), Version(Match.EXACT, revisions[0]))).batches) == ["a"]
        assert sent
        assert all(request.count_only for request in sent)

    async def test_waiting_reads_share_one_request_but_never_one_that_was_already_sent(
        self, etcd, requests_to
    ):
        store = await loaded(etcd)
        sent = requests_to(etcd)
        early = [asyncio.create_task(store._reflector.latest_revision()) for _ in range(50)]
        while not sent:
            await asyncio.sleep(0)
        late = [asyncio.create_task(store._reflector.latest_revision()) for _ in range(50)]
        await asyncio.gather(*early, *late)
        assert len(sent) == 2


class TestWatches:
    async def test_state_then_changes_without_gap_or_repeat(self, etcd, store):
        await put(etcd, "a")
        await store.prepare_watch(LATEST)
        with store.subscribe(select(), LATEST, with_state=True) as subscription:
            added, removed = await put(etcd, "b"), await remove(etcd, "a")
            await store.sync()
            assert await names(subscription.state) == ["a"]
            assert take_events(subscription.watcher) == [("ADDED", "b", added), ("DELETED", "a", removed)]
        assert len(store.cache[WIDGETS].watchers) == 0

    async def test_from_a_past_revision(self, etcd, store):
        first, second = await put(etcd, "a"), await put(etcd, "b")
        await store.sync()
        with store.subscribe(select(), Version(Match.EXACT, first), with_state=False) as subscription:
            assert [event.revision for event in subscription.past] == [second]

    async def test_from_before_the_cache_was_filled(self, etcd):
        first, _ = await put(etcd, "a"), await put(etcd, "b")
        store = await loaded(etcd)
        with pytest.raises(TooOld), store.subscribe(select(), Version(Match.EXACT, first), with_state=False):
            pass

    async def test_a_write_under_another_prefix_advances_only_the_revision(self, sandbox, store):
        other = connect(sandbox)
        revision = await put(other, "a")
        await other.close()
        assert await store._reflector.wait_for_revision(revision)
        assert list(store.cache[WIDGETS]) == []

    async def test_a_catch_up_larger_than_the_default_grpc_message_limit(self, etcd):
        store = await loaded(etcd)
        for number in range(6):
            revision = await put(etcd, f"w{number}", "x" * 1_000_000)
        async with reflecting(store):
            assert await store.wait_until(lambda: store.cache.revision >= revision, 30)


async def test_data_of_another_format_is_refused_at_the_start_and_later(etcd):
    store = await loaded(etcd)
    marker = store.cache.control_keys["format"]
    assert marker.value == b"1"
    await etcd.commit(GuardedWrite("format", b"2", marker.revision))
    with pytest.raises(UnknownFormat, match="format '2'"):
        await loaded(etcd)
    with pytest.RaisesGroup(UnknownFormat, flatten_subgroups=True):
        await store.run()
