"""What a kopf operator's handlers, timers and daemons see when their objects move."""

import asyncio
import threading

import kopf
import pytest

import vnodeslice_kopf
from tests.support import wait_for_async
from tests.support.proxy import answer
from vnodeslice import NotOwned

NAMES = [f"item-{number:02}" for number in range(16)]


def has_finalizer(env, name):
    return bool(env.read(name)["metadata"].get("finalizers"))


def remaining(env):
    return env.api.read(env.config_maps)["items"]


@pytest.mark.parametrize("shard_by", ["Name", "UID"])
async def test_a_moved_object_is_resumed_and_neither_created_nor_deleted(env, fleet, shard_by):
    def define(replica):
        for cause in ("create", "resume", "delete"):

            @replica.on(getattr(kopf.on, cause), id=cause, param=cause)
            def handle(name, param, **_):
                replica.note(param, name, vnodeslice_kopf.held().token)

        @replica.on(kopf.on.event)
        async def event(name, type, **_):
            replica.note(f"event {type}", name)

    env.create_ring(shardBy=shard_by)
    first = await fleet.join(define)
    env.create(*NAMES)
    await fleet.until("create", NAMES)
    second = await fleet.join(define)
    await first.stop()
    await fleet.until("resume", NAMES, second)
    assert fleet.names("create") == fleet.names("resume") == fleet.names("event ADDED") == NAMES
    assert fleet.names("delete") == fleet.names("event DELETED") == []
    assert all(has_finalizer(env, name) for name in NAMES)
    tokens = {(call.handler, call.name): call.detail for call in fleet.calls}
    assert all(tokens["resume", name] > tokens["create", name] for name in NAMES)
    env.api.delete(env.config_maps)
    await fleet.until("event DELETED", NAMES)
    assert fleet.names("delete") == NAMES


async def test_a_finalizer_whose_removal_met_a_conflict_is_removed_before_the_move(env, fleet):
    def define(replica):
        @replica.on(kopf.on.delete)
        async def delete(name, **_):
            replica.note("delete", name)
            env.api.merge(f"{env.config_maps}/{name}", {"data": {"changed": replica.name}})
            replica.member.leave()
            await vnodeslice_kopf.held().wait_draining()

    env.create_ring()
    replica = await fleet.join(define, member={"shutdown_timeout": 5})
    env.create("only")
    await wait_for_async(lambda: has_finalizer(env, "only"), "the finalizer")
    env.api.delete(f"{env.config_maps}/only")
    await wait_for_async(lambda: replica.member.leaving, "the delete handler")
    await replica.stop()
    assert (fleet.names("delete"), remaining(env)) == (["only"], [])


async def test_an_event_from_before_the_last_patch_repeats_no_handler(env, fleet):
    def define(replica):
        replica.settings.persistence.consistency_timeout = 0.01

        @replica.on(kopf.on.event)
        async def slow(name, body, **_):
            await asyncio.sleep(0.1)  # kopf would trust the event that has waited this long.
            replica.note("event", name, body.get("data"))

        @replica.on(kopf.on.create)
        async def create(name, **_):
            replica.note("create", name)
            env.api.merge(f"{env.config_maps}/{name}", {"data": {"step": "1"}})

        @replica.on(kopf.on.update)
        async def update(name, **_):
            replica.note("update", name)

    env.create_ring()
    await fleet.join(define)
    env.create("only")
    await fleet.until("update", ["only"])
    assert fleet.names("create") == ["only"]


async def test_a_temporary_error_delays_no_move_and_its_retry_moves_along(env, fleet):
    def define(replica):
        @replica.on(kopf.on.create)
        async def create(name, retry, **_):
            replica.note(f"attempt {retry}", name)
            if retry == 0:
                raise kopf.TemporaryError("not yet", delay=3 if name == "soon" else 3600)

    env.create_ring()
    first = await fleet.join(define)
    env.create(*NAMES)
    await fleet.until("attempt 0", NAMES)
    second = await fleet.join(define)
    env.create("soon")
    await fleet.until("attempt 0", ["soon"])
    await first.stop()
    await fleet.until("attempt 1", ["soon"], second)
    assert (fleet.names("attempt 0"), fleet.names("attempt 1")) == ([*NAMES, "soon"], ["soon"])


async def test_a_new_owner_resumes_an_object_whose_update_is_being_retried(env, fleet):
    def define(replica):
        @replica.on(kopf.on.resume, id="connect")
        @replica.on(kopf.on.create, id="connect")
        async def connect(name, memo, **_):
            @kopf.subhandler(id="inner")
            async def inner(**_):
                memo.connection = replica.name
                replica.note("connect", name)

        @replica.on(kopf.on.resume, id="both")
        @replica.on(kopf.on.update, id="both")
        async def both(name, **_):
            replica.note("both", name)

        @replica.on(kopf.on.update, id="connect", field="data")
        async def finished(name, **_):
            replica.note("finished", name)

        @replica.on(kopf.on.update)
        async def retried(name, memo, **_):
            replica.note("retried", name, memo.get("connection"))
            if replica.name != "c":
                raise kopf.TemporaryError("not yet", delay=0.2)

    def handled():
        return env.read("only")["metadata"].get("annotations", {})

    env.create_ring(slices=1)
    env.create("only")
    creator = await fleet.join(define)
    await wait_for_async(lambda: "last-handled" in str(handled()), "the creation")
    await creator.stop()
    env.api.merge(f"{env.config_maps}/only", {"data": {"changed": "yes"}})
    old = await fleet.join(define)
    await wait_for_async(lambda: len(fleet.names("retried")) > 2, "some retries")
    await old.stop()
    new = await fleet.join(define)
    await fleet.until("retried", ["only"], new)
    await wait_for_async(lambda: len(handled()) == 1, "the progress to be purged")
    assert [call.replica for call in fleet.calls if call.handler == "connect"] == ["a", "b", "c"]
    assert fleet.calls[-1] == ("c", "retried", "only", "c")
    assert fleet.names("finished") == fleet.names("both") == ["only"]


async def test_a_slice_waits_for_its_daemons_and_timers_and_for_their_last_patches(env, fleet):
    may_end = threading.Event()

    def define(replica):
        @replica.on(kopf.daemon)
        def daemon(name, stopped, patch, annotations, **_):
            replica.note("daemon", name, dict(annotations))
            stopped.wait()
            replica.note("stopping", name, stopped.reason)
            may_end.wait()
            patch.metadata.annotations["daemon"] = replica.name

        @replica.on(kopf.timer, interval=3600)
        async def timer(name, patch, **_):
            await wait_for_async(may_end.is_set, "the test")
            patch.metadata.annotations["timer"] = replica.name

    env.create_ring(slices=1)
    env.create("only")
    first = await fleet.join(define)
    await fleet.until("daemon", ["only"])
    second = fleet.start(define)
    try:
        await wait_for_async(lambda: second.member.name, "the second replica")
        (vslice,) = env.api.read(f"{env.base}/virtualnodeslices")["items"]
        env.api.merge(
            f"{env.base}/virtualnodeslices/{vslice['metadata']['name']}", {"spec": {"pinnedTo": "b"}}
        )
        await fleet.until("stopping", ["only"])
        env.api.merge(f"{env.config_maps}/only", {"data": {"changed": "yes"}})
        await wait_for_async(lambda: first.member.owns(f"{env.namespace}/only"), "the move's pause to end")
        assert fleet.names("daemon") == ["only"]
    finally:
        may_end.set()
    await fleet.until("daemon", ["only"], second)
    assert [call.replica for call in fleet.calls] == ["a", "a", "b"]
    assert fleet.calls[1].detail == kopf.DaemonStoppingReason.OPERATOR_PAUSING
    assert fleet.calls[2].detail.items() >= {"daemon": "a", "timer": "a"}.items()


async def test_idle_timers_and_daemons_that_ignore_their_flag_stop_for_a_move_and_a_deletion(env, fleet):
    def define(replica):
        replica.settings.background.cancellation_polling = 0.1

        @replica.on(kopf.timer, idle=0.1)
        async def timer(name, **_):
            replica.note("timer", name)

        @replica.on(kopf.daemon, cancellation_backoff=0.1, cancellation_timeout=1)
        async def daemon(**_):
            await asyncio.Event().wait()

    env.create_ring()
    env.create(*NAMES)
    first = await fleet.join(define)
    await fleet.until("timer", NAMES)
    second = await fleet.join(define)
    await first.stop()
    await fleet.until("timer", NAMES, second)
    await wait_for_async(lambda: all(has_finalizer(env, name) for name in NAMES), "the finalizers")
    env.api.delete(env.config_maps)
    await wait_for_async(lambda: not remaining(env), "the objects to go", interval=0.1)


async def test_all_work_stops_while_the_lease_is_in_doubt_and_returns_without_an_event(env, fleet, proxy):
    def define(replica):
        replica.settings.execution.max_workers = 1

        @replica.on(kopf.daemon)
        async def daemon(name, stopped, **_):
            replica.note("daemon", name)
            await stopped.wait()

        @replica.on(kopf.on.create, labels={"slow": "yes"})
        def create(name, **_):
            replica.note("create", name)
            try:
                vnodeslice_kopf.held().sleep(0 if outage["times"] == 0 else 3600)
            except NotOwned:
                replica.note("refused", name)
                raise

    env.create_ring(leaseDurationSeconds=4)
    outage = proxy.inject("heartbeats", answer(503), when=lambda request: fleet.names("create"))
    await fleet.join(define, kubeconfig=proxy.kubeconfig)
    env.create("quiet")
    await fleet.until("daemon", ["quiet"])
    env.create("running", "queued", labels={"slow": "yes"})
    await wait_for_async(lambda: fleet.names("refused"), "the lease to be in doubt")
    patches = len(proxy.seen("configmaps", lambda request: request.method == "PATCH"))
    hits = outage["hits"]
    await wait_for_async(lambda: outage["hits"] > hits, "another heartbeat")
    assert len(fleet.names("create")) == 1
    assert len(proxy.seen("configmaps", lambda request: request.method == "PATCH")) == patches
    outage["times"] = 0
    await wait_for_async(lambda: fleet.names("daemon").count("quiet") == 2, "the daemon to return")
    await wait_for_async(lambda: len(fleet.names("create")) == 3, "both create handlers, without a backoff")
    assert has_finalizer(env, "quiet")


async def test_a_paused_replica_keeps_only_the_latest_objects_that_came_and_went(
    env, fleet, proxy, monkeypatch, caplog
):
    def define(replica):
        @replica.on(kopf.on.event)
        async def event(name, type, **_):
            replica.note(str(type), name)

    async def lose_the_answer(request):
        await proxy.forward(request)
        return await answer(503)(request)

    caplog.set_level("DEBUG", "vnodeslice.kopf")
    monkeypatch.setattr("vnodeslice_kopf._watch.MAX_UNSEEN_OBJECTS", 2)
    env.create_ring(leaseDurationSeconds=4, slices=1)
    env.create("old")
    replica = await fleet.join(define, kubeconfig=proxy.kubeconfig)
    await fleet.until("None", ["old"])
    outage = proxy.inject("heartbeats", lose_the_answer)
    await wait_for_async(lambda: not replica.member.owns(f"{env.namespace}/old"), "the lease to be in doubt")
    env.create("a", "b", "c", "d")
    for name in ("old", "a", "b", "c", "d"):
        env.api.delete(f"{env.config_maps}/{name}")
    env.create("last")
    await wait_for_async(lambda: caplog.text.count("Dropping the events") == 2, "two objects to be dropped")
    outage["times"] = 0
    await fleet.until("ADDED", ["c", "d", "last"])
    await fleet.until("DELETED", ["c", "d", "old"])
    assert (fleet.names("ADDED"), fleet.names("DELETED")) == (["c", "d", "last"], ["c", "d", "old"])


async def test_a_patch_of_unknown_outcome_keeps_the_slice_until_it_can_no_longer_land(env, fleet, proxy):
    def define(replica):
        replica.settings.networking.error_backoffs = ()

        @replica.on(kopf.on.create)
        async def create(name, annotations, **_):
            replica.note("create", name)

        @replica.on(kopf.on.resume)
        async def resume(name, **_):
            replica.note("resume", name)

    async def land_late(request):
        async def forward():
            first.member.leave()
            await wait_for_async(lambda: not first.member.owns(key), "the slice to close")
            await asyncio.sleep(0.5)  # This is well within the timeout that the server is told.
            await proxy.forward(request)

        await request.read()
        late.append(asyncio.create_task(forward()))
        return await answer(504, "Timeout")(request)

    late = []
    env.create_ring(slices=1)
    first = await fleet.join(define, kubeconfig=proxy.kubeconfig)
    second = fleet.start(define)
    await wait_for_async(lambda: second.member.name, "the second replica")
    proxy.inject("configmaps", land_late, when=lambda request: request.method == "PATCH", times=1)
    (key,) = env.create("only")
    await fleet.until("resume", ["only"], second)
    assert fleet.names("create") == ["only"]
    assert all("timeout" in each.query for each in proxy.seen("only"))


async def test_a_timer_whose_patch_fails_restarts_and_keeps_its_finalizer(env, fleet, proxy):
    def define(replica):
        replica.settings.networking.error_backoffs = ()
        (getattr(replica.settings, "queueing", None) or replica.settings.batching).error_delays = [0.1]

        @replica.on(kopf.timer, interval=3600, initial_delay=0.2)
        async def timer(name, patch, **_):
            replica.note("timer", name)
            patch.metadata.annotations["runs"] = str(len(fleet.calls))

    env.create_ring()
    await fleet.join(define, kubeconfig=proxy.kubeconfig)
    proxy.inject("only", answer(500, "InternalError"), when=lambda request: 0 < len(fleet.calls) < 3)
    env.create("only")
    await wait_for_async(lambda: env.read("only")["metadata"].get("annotations", {}).get("runs"), "a rerun")
    assert has_finalizer(env, "only")


async def test_a_handler_that_raises_a_cancellation_of_its_own_is_retried(env, fleet):
    def define(replica):
        @replica.on(kopf.on.create)
        async def create(name, **_):
            replica.note("create", name)
            if len(fleet.calls) == 1:
                raise asyncio.CancelledError

    env.create_ring()
    await fleet.join(define)
    env.create("only")
    await wait_for_async(lambda: fleet.names("create") == ["only"] * 2, "a second attempt")


@pytest.mark.parametrize("cause", ["RESOURCE_DELETED", "FILTERS_MISMATCH"])
async def test_a_move_leaves_a_daemon_that_is_already_stopping_to_kopfs_rules(env, fleet, monkeypatch, cause):
    monkeypatch.setattr("vnodeslice_kopf._kopf._DAEMON_GRACE_SECONDS", 0)
    may_end = threading.Event()

    def define(replica):
        @replica.on(kopf.daemon, labels={"on": "yes"})
        async def flush(name, stopped, **_):
            replica.note("started", name)
            await stopped.wait()
            replica.note("stopping", name)
            await wait_for_async(may_end.is_set, "the test")
            replica.note("flushed", name, stopped.reason)

        @replica.on(kopf.daemon, labels={"on": "yes"}, cancellation_backoff=2, cancellation_timeout=60)
        async def deaf(name, **_):
            try:
                await asyncio.Event().wait()
            finally:
                replica.note("cancelled", name, vnodeslice_kopf.held().check())

    env.create_ring()
    env.create("only", labels={"on": "yes"})
    replica = await fleet.join(define)
    await fleet.until("started", ["only"])
    await wait_for_async(lambda: has_finalizer(env, "only"), "the finalizer")
    if cause == "RESOURCE_DELETED":
        env.api.delete(f"{env.config_maps}/only")
    else:
        env.api.merge(f"{env.config_maps}/only", {"metadata": {"labels": {"on": "no"}}})
    await fleet.until("stopping", ["only"])
    replica.member.leave()
    await fleet.until("cancelled", ["only"])
    may_end.set()
    await replica.stop()
    reasons = [call.detail for call in fleet.calls if call.handler == "flushed"]
    assert reasons == [kopf.DaemonStoppingReason[cause]]


async def test_a_daemon_that_is_stopping_for_a_deletion_is_cancelled_once_its_hold_is_lost(env, fleet):
    def define(replica):
        @replica.on(kopf.daemon)
        async def flush(name, stopped, **_):
            await stopped.wait()
            replica.note("stopping", name)
            try:
                await asyncio.Event().wait()
            finally:
                with pytest.raises(NotOwned):
                    vnodeslice_kopf.held().check()
                replica.note("lost", name)

    env.create_ring()
    env.create("only")
    replica = await fleet.join(define, member={"shutdown_timeout": 4})
    await wait_for_async(lambda: has_finalizer(env, "only"), "the finalizer")
    env.api.delete(f"{env.config_maps}/only")
    await fleet.until("stopping", ["only"])
    await replica.stop()
    assert fleet.names("lost") == ["only"]
