"""The storage layer while a real etcd is restarted, compacted, frozen, cut off or wiped."""

import asyncio
import os
import shutil
import signal
import socket

import pytest

from tests.support import wait_for_async
from tests.support.links import BOTH, DOWN, HOST, UP, Link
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
from vnodeslice_server.storage import etcd as etcd_module
from vnodeslice_server.storage import reflector, renewals
from vnodeslice_server.storage.errors import OutOfSync, TooOld, Unavailable
from vnodeslice_server.storage.records import GuardedWrite
from vnodeslice_server.storage.store import LATEST, Match, Version


@pytest.fixture(scope="module")
def sandbox(new_module_sandbox):
    return new_module_sandbox(replicas=0)


@pytest.fixture
async def etcd(sandbox):
    etcd = connect(sandbox)
    yield etcd
    await etcd.close()


async def wait_for_etcd(etcd):
    async def answers():
        try:
            return await etcd.revision()
        except Unavailable:
            return None

    await wait_for_async(answers, "etcd")


async def wait_for_revision(store, revision):
    assert await store.wait_until(lambda: store.cache.revision >= revision, 60)


async def test_a_watch_continues_across_a_restart_without_gap_or_repeat(sandbox, etcd, monkeypatch):
    monkeypatch.setattr(reflector, "_OUT_OF_SYNC_SECONDS", 120)
    async with reflecting(await loaded(etcd)) as store:
        with store.subscribe(select(), LATEST, with_state=False) as subscription:
            before = await put(etcd, "a")
            lease = await etcd.grant(60)
            assert await etcd.renew(lease.id)
            await asyncio.to_thread(sandbox.restart, "etcd-0")
            await wait_for_etcd(etcd)
            after = await remove(etcd, "a")
            await wait_for_revision(store, after)
            assert take_events(subscription.watcher) == [("ADDED", "a", before), ("DELETED", "a", after)]
            assert await etcd.renew(lease.id)


async def test_a_delete_at_the_compaction_revision_is_not_lost(sandbox, etcd):
    await put(etcd, "a")
    store = await loaded(etcd)
    with store.subscribe(select(), LATEST, with_state=False) as subscription:
        revision = await remove(etcd, "a")
        sandbox.etcdctl("etcd-0", "compact", "--physical", str(revision))
        async with reflecting(store):
            await wait_for_revision(store, revision)
        assert list(store.cache[WIDGETS]) == []
        assert subscription.watcher.closed, "the watcher missed an event, so it must be closed"


async def test_a_compaction_behind_the_cache_disturbs_no_watch_and_expires_only_what_etcd_would_serve(
    sandbox, etcd
):
    old = await put(etcd, "a")
    await put(etcd, "b")
    store = await loaded(etcd)
    start = store.cache.revision
    with store.subscribe(select(), LATEST, with_state=False) as subscription:
        sandbox.etcdctl("etcd-0", "compact", "--physical", str(start))
        async with reflecting(store):
            revision = await put(etcd, "c")
            await wait_for_revision(store, revision)
            sandbox.etcdctl("etcd-0", "compact", "--physical", str(revision))
            assert await names((await store.list(select(), Version(Match.EXACT, start))).batches) == [
                "a",
                "b",
            ]
            with pytest.raises(TooOld):
                await store.list(select(), Version(Match.EXACT, old))
        assert take_events(subscription.watcher) == [("ADDED", "c", revision)]


async def test_a_replica_that_has_lost_etcd_ends_its_watches_and_refuses_new_ones(sandbox, etcd, monkeypatch):
    monkeypatch.setattr(reflector, "_OUT_OF_SYNC_SECONDS", 2)
    monkeypatch.setattr(etcd_module, "_READ_SECONDS", 0.5)
    pid = sandbox.process("etcd-0").pid
    async with reflecting(await loaded(etcd)) as store:
        with store.subscribe(select(), LATEST, with_state=False) as subscription:
            os.kill(pid, signal.SIGSTOP)
            try:
                await wait_for_async(lambda: subscription.watcher.closed, "the watch to be closed")
                with pytest.raises(OutOfSync):
                    await store.prepare_watch(Version(Match.ANY))
                with pytest.raises(Unavailable):
                    await store.get(WIDGETS, "ns", "a")
            finally:
                os.kill(pid, signal.SIGCONT)
        await wait_for_async(lambda: store.in_sync, "the cache to be in sync again")
        await wait_for_revision(store, await put(etcd, "a"))


async def test_the_watch_fails_over_from_a_silent_etcd_member_together_with_other_calls(sandbox, monkeypatch):
    monkeypatch.setattr(etcd_module, "_READ_SECONDS", 1)
    monkeypatch.setattr(reflector, "_PROBE_SECONDS", 600)  # The probe would notice too, but seconds later.
    port = sandbox.process("etcd-0").port
    async with Link(port, silence_seconds=600) as link:
        linked = connect(sandbox, addresses=[f"{HOST}:{link.port}", f"{HOST}:{port}"])
        try:
            async with reflecting(await loaded(linked)) as store:
                await wait_for_revision(store, await put(linked, "before"))
                with link.fault("drop", BOTH):
                    await wait_for_etcd(linked)
                    await wait_for_revision(store, await put(linked, "after"))
        finally:
            await linked.close()


async def test_a_renewal_gets_past_a_silent_etcd_member_and_other_calls_follow_it(sandbox, monkeypatch):
    monkeypatch.setattr(etcd_module, "_READ_SECONDS", 600)
    monkeypatch.setattr(renewals, "_TIMEOUT_SECONDS", 600)
    port = sandbox.process("etcd-0").port
    async with Link(port, silence_seconds=600) as link, asyncio.timeout(60):
        linked = connect(sandbox, addresses=[f"{HOST}:{link.port}", f"{HOST}:{port}"])
        try:
            lease = await linked.grant(600)
            assert await linked.renew(lease.id)
            with link.fault("drop", BOTH):
                assert await linked.renew(lease.id) == 600
                assert await linked.revision()
        finally:
            await linked.close()


@pytest.mark.parametrize("directions", [UP, DOWN, BOTH], ids="+".join)
async def test_a_connection_whose_packets_are_dropped_is_replaced(sandbox, etcd, monkeypatch, directions):
    """TCP would take a quarter of an hour to give up on such a connection."""
    monkeypatch.setattr(etcd_module, "_READ_SECONDS", 1)
    async with Link(sandbox.process("etcd-0").port, silence_seconds=600) as link:
        linked = connect(sandbox, addresses=[f"{HOST}:{link.port}"])
        try:
            async with reflecting(await loaded(linked)) as store:
                lease = await linked.grant(600)
                with link.fault("drop", directions), pytest.raises(Unavailable):
                    await linked.revision()
                await wait_for_etcd(linked)
                assert await linked.renew(lease.id)
                await wait_for_revision(store, await put(etcd, "a"))
        finally:
            await linked.close()


async def test_a_write_that_certainly_was_not_sent_is_retried_on_the_next_endpoint(sandbox):
    with socket.socket() as not_listening:
        not_listening.bind((HOST, 0))
        ports = not_listening.getsockname()[1], sandbox.process("etcd-0").port
        etcd = connect(sandbox, addresses=[f"{HOST}:{port}" for port in ports])
        try:
            assert await etcd.commit(GuardedWrite("widgets/ns/a", widget("a"), 0))
        finally:
            await etcd.close()


async def test_a_write_of_unknown_outcome_is_not_retried(sandbox, monkeypatch):
    """A retry would fail its own condition, and so report an applied write as refused."""
    monkeypatch.setattr(etcd_module, "_WRITE_SECONDS", 1)
    port = sandbox.process("etcd-0").port
    async with Link(port, silence_seconds=600) as link:
        etcd = connect(sandbox, addresses=[f"{HOST}:{link.port}", f"{HOST}:{port}"])
        try:
            await etcd.revision()
            with link.fault("drop", DOWN), pytest.raises(Unavailable):
                await etcd.commit(GuardedWrite("widgets/ns/a", widget("a"), 0))
            assert [record.key for record in (await etcd.range("widgets/", None)).records] == ["widgets/ns/a"]
        finally:
            await etcd.close()


async def test_a_wiped_etcd_is_noticed_and_listed_again(sandbox, etcd):
    for number in range(10):
        await put(etcd, f"old{number}")
    async with reflecting(await loaded(etcd)) as store:
        await asyncio.to_thread(sandbox.stop, "etcd-0")
        for folder in (sandbox.directory / "data").glob("etcd-0*"):
            shutil.rmtree(folder)
        await asyncio.to_thread(sandbox.restart, "etcd-0")
        await wait_for_etcd(etcd)
        await put(etcd, "new")
        assert await names((await store.list(select())).batches) == ["new"]
        await wait_for_async(
            lambda: [e.obj.metadata.name for e in store.cache[WIDGETS]] == ["new"], "the relist"
        )
