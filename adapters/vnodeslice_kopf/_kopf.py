"""The only module that uses kopf's private names. It wraps some of kopf's functions, once for the process.

A wrapper acts only within a sharded operator or its work, so another operator in the process is unaffected.
"""

import asyncio
import copy
import dataclasses
import functools
import inspect
import itertools
import logging
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from types import ModuleType
from typing import Any, cast

import aiohttp
import kopf
import kopf.cli
from kopf._cogs.aiokits import aioadapters
from kopf._cogs.clients import api, auth, errors
from kopf._cogs.structs import bodies, patches, references
from kopf._core.actions import application, execution, invocation, loggers, throttlers
from kopf._core.engines import activities, admission, daemons, indexing, posting
from kopf._core.intents import causes, handlers, registries, stoppers
from kopf._core.reactor import inventory, processing, queueing, running

from vnodeslice import ConfigurationError, NotOwned
from vnodeslice_kopf._backlog import Object, RawEvent
from vnodeslice_kopf._daemons import Daemon, Reason
from vnodeslice_kopf._failures import Outcome
from vnodeslice_kopf._index import IndexProgress
from vnodeslice_kopf._operator import ShardedOperator
from vnodeslice_kopf._resume import ResumingStorage
from vnodeslice_kopf._watch import Kind, ShardedWatch
from vnodeslice_kopf._work import Interrupted, Work, current_work, describe, first_of, is_lost, run_on_thread
from vnodeslice_kopf._writes import GatedSession

log = logging.getLogger("vnodeslice.kopf")

_MAX_CONFLICTS = 10
_DAEMON_GRACE_SECONDS = 5.0  # kopf waits as long for a daemon when it exits.
_RECOVERED_SECONDS = 5.0  # A daemon that has run this long no longer counts as failing.

_operator = ContextVar[ShardedOperator | None]("vnodeslice_kopf_operator", default=None)
_wrappers: list[tuple[ModuleType, str, Callable[..., Any]]] = []

run_command = kopf.cli.run


@contextmanager
def sharding(sharded: ShardedOperator) -> Iterator[None]:
    """Shard the kopf operator that starts in this block."""
    token = _operator.set(sharded)
    try:
        yield
    finally:
        _operator.reset(token)


async def operator(sharded: ShardedOperator, options: dict[str, Any]) -> None:
    with sharding(sharded):
        await kopf.operator(**options)


def _require(function: Callable[..., Any], parameters: Iterable[str]) -> None:
    if missing := set(parameters) - inspect.signature(function).parameters.keys():
        raise ImportError(f"{function.__name__} has no parameter {min(missing)}")


def _wraps(module: ModuleType, name: str, within: ContextVar[Any]) -> Callable[[Any], Any]:
    """The wrapper gets the original function, the value of `within`, and the call's arguments.

    The original must have each keyword-only parameter that the wrapper names.
    """

    def decorate(wrapper: Callable[..., Any]) -> Callable[..., Any]:
        original = getattr(module, name)
        _require(original, inspect.getfullargspec(wrapper).kwonlyargs)

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if (value := within.get()) is None:
                return original(*args, **kwargs)
            return wrapper(original, value, *args, **kwargs)

        _wrappers.append((module, name, call))
        return wrapper

    return decorate


# The operator starts and stops.


class _AdmissionMemories(inventory.ResourceMemories):
    """Any replica may admit any object, and would never learn when to forget it."""

    async def recall_memo(self, raw_body: Any, **options: Any) -> Any:
        return await super().recall_memo(raw_body, **{**options, "ephemeral": True})


@_wraps(running, "spawn_tasks", _operator)
async def _spawn_tasks(
    original: Any,
    sharded: ShardedOperator,
    *,
    settings: Any,
    insights: Any,
    memories: Any,
    stop_flag: Any,
    **options: Any,
) -> Any:
    settings, insights = settings or kopf.OperatorSettings(), insights or references.Insights()
    stopped = asyncio.Event()

    async def prepared() -> None:
        await insights.ready_resources.wait()
        await insights.ready_namespaces.wait()
        for name in sorted(sharded.every_replica - set(map(_name_of, insights.watched_resources))):
            log.warning("%s is to be handled on every replica, but kopf does not watch it at present", name)
        if insights.watched_resources and insights.namespaces:  # Take no slice that would only wait.
            await sharded.watching.wait()
            await sharded.indexed.wait_for(True)

    tasks = await original(
        settings=settings,
        insights=insights,
        memories=_AdmissionMemories(),
        stop_flag=None if stop_flag is None else stopped,
        **options,
    )
    stop = None if stop_flag is None else functools.partial(aioadapters.wait_flag, stop_flag)
    member = sharded.start(prepared, functools.partial(_exists, settings), stop)
    member.add_done_callback(lambda _: stopped.set())
    tasks.append(member)  # kopf's cleanup waits for all tasks in this same list.
    return tasks


def _adjust(settings: Any) -> None:
    """Call this after the start-up handlers, which may have changed the settings."""
    if settings.peering.mandatory or settings.peering.priority:
        log.warning(
            "The peering's name and priority have no effect, because the ring replaces kopf's peering"
        )
    settings.peering.standalone, settings.peering.mandatory = True, False
    server = settings.admission.server
    self_signed = isinstance(server, kopf.WebhookServer) and not (server.certfile or server.insecure)
    if settings.admission.managed and self_signed:
        raise ConfigurationError(
            "each replica would make its own certificate for the managed webhooks, but Kubernetes would "
            "trust only the last one. Give all replicas the same certfile=, pkeyfile= and cafile="
        )


async def _exists(settings: Any, url: str) -> bool:
    """An account without the right to read it gets the benefit of the doubt."""
    settings = copy.copy(settings)
    settings.networking = copy.copy(settings.networking)
    settings.networking.error_backoffs = ()
    try:
        await api.get(url=url, settings=settings, logger=log)
    except errors.APINotFoundError:
        return False
    except (errors.APIError, aiohttp.ClientError, TimeoutError) as error:
        log.warning("Cannot check that kopf has logged in to the ring's cluster: %r", error)
    return True


@_wraps(activities, "run_activity", _operator)
async def _run_activity(
    original: Any, sharded: ShardedOperator, *, activity: Any, settings: Any, **options: Any
) -> Any:
    results = await original(activity=activity, settings=settings, **options)
    if activity is causes.Activity.STARTUP:
        _adjust(settings)
    elif (login := results.get("login_via_client")) is not None and not login.token:
        results["login_via_client"] = _with_token(login)
    return results


def _with_token(login: Any) -> Any:
    """Older versions of kopf miss the token in the version of `kubernetes` that vnodeslice needs."""
    from kubernetes.client import Configuration

    header = cast(Any, Configuration).get_default_copy().get_api_key_with_prefix("BearerToken") or ""
    scheme, _, token = header.rpartition(" ")
    return dataclasses.replace(login, scheme=scheme or None, token=token or None)


@_wraps(admission, "build_webhooks", _operator)
def _build_webhooks(
    original: Any, sharded: ShardedOperator, *args: Any, persistent_only: bool = False, **options: Any
) -> Any:
    if persistent_only:  # An exiting kopf is about to remove the webhooks that the other replicas serve.
        raise sys.exception() or asyncio.CancelledError
    return original(*args, **options)


# kopf watches a resource.


@_wraps(queueing, "watcher", _operator)
async def _watcher(original: Any, sharded: ShardedOperator, *, processor: Any, **watch: Any) -> None:
    if getattr(processor, "func", None) is not processing.process_resource_event:
        await original(processor=processor, **watch)  # This is a watch on the CRDs or namespaces.
        return
    try:
        await _watch_resource(original, sharded, processor, watch)
    except Exception as error:
        # An older kopf would only log this, and the member would keep slices that nothing works on.
        if not isinstance(error, errors.APINotFoundError):  # kopf soon notices that the CRD has gone.
            sharded.fail(error)
        raise


async def _watch_resource(original: Any, sharded: ShardedOperator, processor: Any, watch: Any) -> None:
    sharded.indexed = watch["operator_indexed"]
    sharded.watching.set()
    resource, registry = watch["resource"], processor.keywords["registry"]
    stateful = registry._changing.has_handlers(resource) or registry._spawning.has_handlers(resource)
    if (name := _name_of(resource)) in sharded.every_replica:
        if stateful:
            raise ConfigurationError(
                f"{name} has change handlers, timers or daemons, so it cannot be handled on every replica"
            )
        await original(processor=processor, **watch)
        return
    index = IndexProgress() if registry._indexing.has_handlers(resource) else None
    tasks = []
    if stateful or registry._watching.has_handlers(resource):
        kind = _kind(sharded, processor, watch["namespace"], index, events_only=not stateful)
        tasks.append(asyncio.create_task(ShardedWatch(sharded.member, kind).run()))
    if index is not None:
        index_only = functools.partial(_index, processor.keywords, inventory.ResourceMemories(), index)
        tasks.append(asyncio.create_task(original(processor=index_only, **watch)))
    await first_of(tasks)


def _name_of(resource: Any) -> str:
    return f"{resource.group}/{resource.version}/{resource.plural}".removeprefix("/")


def _kind(
    sharded: ShardedOperator,
    processor: Any,
    namespace: str | None,
    index: IndexProgress | None,
    *,
    events_only: bool,
) -> Kind:
    resource, settings = processor.keywords["resource"], processor.keywords["settings"]
    queues = getattr(settings, "queueing", None) or settings.batching
    registry = copy.copy(processor.keywords["registry"])
    registry._indexing = registries.IndexingRegistry()  # Only the whole watch may write to the indexes.

    def selector(name: str) -> str:
        selectors = getattr(settings.watching, name, None)
        return "" if selectors is None else ",".join(sorted(set(selectors.collect(resource))))

    async def ready_for(body: Object) -> None:
        await sharded.working.wait()
        if not sharded.indexed.is_on():
            await sharded.indexed.wait_for(True)
        if index is not None:
            await index.wait_for(body)

    if selector("shard_selectors"):
        raise ConfigurationError("remove settings.watching.shard_selectors, since the ring does the sharding")
    return Kind(
        resource=_name_of(resource),
        namespace=namespace or "",
        label_selector=selector("label_selectors"),
        field_selector=selector("field_selectors"),
        events_only=events_only,
        new_processor=lambda: functools.partial(_process, processor, registry, inventory.ResourceMemories()),
        ready_for=ready_for,
        worker_limit=queues.worker_limit,
        error_delays=list(itertools.islice(queues.error_delays, 100)) or [1.0],
        exit_timeout=queues.exit_timeout,
    )


async def _index(
    given: dict[str, Any],
    memories: Any,
    progress: IndexProgress,
    *,
    raw_event: Any,
    resource_indexed: Any = None,
    operator_indexed: Any = None,
    **_: Any,
) -> None:
    """kopf's own processor would also remove the finalizer, which no index handler needs."""
    raw_body, deleted = raw_event["object"], raw_event["type"] == "DELETED"
    memory, body = await memories.recall(raw_body, memobase=given["memobase"]), bodies.Body(raw_body)
    if deleted:
        await memories.forget(raw_body)
    logger = loggers.TerseObjectLogger(body=body, settings=given["settings"])
    posting.event_queue_loop_var.set(asyncio.get_running_loop())
    posting.event_queue_var.set(given["event_queue"])
    with progress.indexing(raw_body, deleted=deleted):
        try:
            await indexing.index_resource(
                **{name: given[name] for name in ("registry", "indexers", "settings", "resource")},
                raw_event=raw_event,
                body=body,
                memo=memory.memo,
                memory=memory.indexing_memory,
                logger=logger,
            )
        except Exception:
            logger.exception("Indexing failed.")
    if operator_indexed is not None and resource_indexed is not None:
        await operator_indexed.drop_toggle(resource_indexed)


# kopf processes an event. It must not sleep in there, since the hold would count as load and delay a move.

_PRESSURE = asyncio.Event()
_PRESSURE.set()
_KNOWS_CONSISTENCY = "consistency_time" in inspect.signature(processing.process_resource_event).parameters


def _process(
    processor: Any, registry: Any, memories: Any, event: RawEvent, *, stale: bool, more: bool
) -> Any:
    """Given a stale event, kopf runs no change handler. Before 1.42 it skips all but the newest event."""
    options: dict[str, Any] = {"stream_pressure": _PRESSURE if stale or more else None}
    if stale and _KNOWS_CONSISTENCY:
        options["consistency_time"] = asyncio.get_running_loop().time() + 3600
    raw_event = {"type": event.type, "object": event.body}
    return processor(raw_event=raw_event, registry=registry, memories=memories, **options)


@_wraps(processing, "process_changing_cause", current_work)
def _process_change(
    original: Any, work: Work, *, registry: Any, settings: Any, cause: Any, **options: Any
) -> Any:
    if cause.initial:
        known = registry._changing.get_resource_handlers(resource=cause.resource)
        applying = list(registry._changing.iter_handlers(cause=cause))  # One id may be in here twice.
        only_resumes = {handler.id: False for handler in known}
        only_resumes |= {handler.id: True for handler in applying if handler.initial}
        only_resumes |= {handler.id: False for handler in applying if not handler.initial}
        settings = copy.copy(settings)
        stored = settings.persistence = copy.copy(settings.persistence)
        stored.progress_storage = ResumingStorage(stored.progress_storage, only_resumes, work.resumed)
    return original(registry=registry, settings=settings, cause=cause, **options)


@_wraps(throttlers, "throttled", current_work)
def _throttled(original: Any, work: Work, **_: Any) -> Any:
    return nullcontext(True)


@_wraps(application, "apply", current_work)
def _apply(original: Any, work: Work, *, delays: Any, **options: Any) -> Any:
    work.delay = min(delays, default=None)
    return original(delays=[], **options)


@_wraps(application, "patch_and_check", current_work)
async def _patch_and_check(original: Any, work: Work, *, patch: Any, body: Any, **options: Any) -> Any:
    """From 1.44, kopf keeps a finalizer's patch that met a conflict in memory, where a move would lose it."""
    result = await original(patch=patch, body=body, **options)
    conflicts, was_deleting = 0, bool(body.metadata.deletion_timestamp)
    while result is not None and result[1]:
        if (conflicts := conflicts + 1) > _MAX_CONFLICTS:
            raise RuntimeError(f"the API server has refused a JSON patch {conflicts} times in a row")
        if (body := await _read_again(body, **options)) is None:
            result = result[0], None
            break
        result = await original(patch=patches.Patch(result[1], body=body), body=body, **options)
        if body.metadata.deletion_timestamp and not was_deleting:  # It is too late to add a finalizer.
            result = result[0], None
    work.on_outcome(Outcome(work.name))
    return result


async def _read_again(body: Any, *, resource: Any, settings: Any, logger: Any, **_: Any) -> Any:
    """Operators have the right to list, but not always to get."""
    params = {"fieldSelector": f"metadata.name={body.metadata.name}"}
    url = resource.get_url(namespace=body.metadata.namespace, params=params)
    for item in (await api.get(url=url, settings=settings, logger=logger))["items"]:
        if item["metadata"]["uid"] == body.metadata.uid:
            item.update(apiVersion=body["apiVersion"], kind=body["kind"])
            return bodies.Body(item)
    return None


@_wraps(api, "patch", current_work)
@auth.authenticated
async def _patch(original: Any, work: Work, context: Any = None, **request: Any) -> Any:
    sharded, gated = _operator.get(), copy.copy(context)
    assert sharded is not None
    gated.session = GatedSession(context.session, work.held, sharded.write_turns)
    answer = await (await api.request(method="patch", context=gated, **request)).json()
    if work.on_patched is not None:
        work.on_patched(answer)
    return answer


# kopf calls a handler.


@_wraps(execution, "execute_handler_once", current_work)
async def _execute(original: Any, work: Work, *, handler: Any, cause: Any, **options: Any) -> Any:
    name, began, recovery = str(handler.id), time.monotonic(), None
    if isinstance(handler, handlers.DaemonHandler):
        recovered = Outcome(name, background=True)
        recovery = asyncio.get_running_loop().call_later(_RECOVERED_SECONDS, work.on_outcome, recovered)
    try:
        outcome = await original(handler=handler, cause=cause, **options)
    finally:
        if recovery is not None:
            recovery.cancel()
    error, work.raised = outcome.exception or work.raised, None
    if isinstance(error, execution.HandlerChildrenRetry):
        return outcome
    seconds = time.monotonic() - began if isinstance(handler, handlers.TimerHandler) else None
    if seconds is not None:
        work.held.charge(seconds)
    changing = isinstance(cause, causes.ChangingCause)
    if changing and cause.initial and outcome.final and outcome.exception is None:
        work.resumed.add(name)
    work.on_outcome(
        Outcome(
            name,
            describe(error) if error is not None else "",
            permanent=outcome.final and outcome.exception is not None,
            background=isinstance(handler, handlers.SpawningHandler),
            change=hash(repr(cause.new)) if changing else None,
            seconds=seconds,
        )
    )
    return outcome


@_wraps(invocation, "invoke", current_work)
async def _invoke(original: Any, work: Work, fn: Any, *, settings: Any, kwargsrc: Any, kwargs: Any) -> Any:
    try:
        if invocation.is_async_fn(fn):
            work.held.check()
            return await original(fn, settings=settings, kwargsrc=kwargsrc, kwargs=kwargs)
        call = functools.partial(fn, **{**kwargs, **kwargsrc.sync_kwargs})
        return await run_on_thread(work.held, settings.execution.executor, call)
    except Exception as error:
        if isinstance(error, NotOwned) and is_lost(work.held):
            raise Interrupted from error
        work.raised = error
        raise


# kopf runs a daemon or a timer.


class _TimerMemory:
    """A timer with only `idle=` waits for a change even after it is stopped, and then spins."""

    def __init__(self, memory: Any, stopper: Any) -> None:
        self._memory, self._stopper = memory, stopper

    @property
    def idle_reset_time(self) -> float:
        return math.inf if self._stopper.is_set() else float(self._memory.idle_reset_time)


def _run_daemon(work: Work, run: Any, handler: Any, stopper: Any, grace: float | None) -> Any:
    assert work.run_daemon is not None
    reasons = stoppers.DaemonStoppingReason

    def stop(reason: Reason) -> None:
        stopper.set(reason=reasons[reason])

    def is_final() -> bool:
        return bool(stopper.is_set(reasons.RESOURCE_DELETED) or stopper.is_set(reasons.FILTERS_MISMATCH))

    def kopf_cancels_in() -> float | None:
        if getattr(handler, "cancellation_timeout", None) is None or stopper.is_set(reasons.DAEMON_CANCELLED):
            return None
        return float(stopper.when + (handler.cancellation_backoff or 0) - asyncio.get_running_loop().time())

    daemon = Daemon(str(handler.id), run, stop, stopper.is_set, grace, is_final, kopf_cancels_in)
    return work.run_daemon(daemon)


@_wraps(daemons, "_daemon", current_work)
def _daemon(original: Any, work: Work, *, handler: Any, cause: Any, **options: Any) -> Any:
    grace = handler.cancellation_backoff
    if grace is None:
        grace = _DAEMON_GRACE_SECONDS if handler.cancellation_timeout is None else 0
    run = functools.partial(original, handler=handler, cause=cause, **options)
    return _run_daemon(work, run, handler, cause.stopper, grace)


@_wraps(daemons, "_timer", current_work)
def _timer(original: Any, work: Work, *, handler: Any, cause: Any, memory: Any, **options: Any) -> Any:
    memory = _TimerMemory(memory, cause.stopper)
    run = functools.partial(original, handler=handler, cause=cause, memory=memory, **options)
    return _run_daemon(work, run, handler, cause.stopper, None)


_require(processing.process_resource_event, ["registry", "memories", "memobase", "event_queue", "indexers"])
_require(queueing.watcher, ["resource", "namespace", "operator_indexed", "resource_indexed"])
_require(indexing.index_resource, ["raw_event", "body", "memo", "memory", "logger"])
_require(api.request, ["method", "context"])
for _filter in logging.getLogger("vnodeslice").filters:  # It escapes users' text, and summarizes tracebacks.
    log.addFilter(_filter)
    loggers.logger.addFilter(_filter)

for _wrapper in _wrappers:  # Nothing is replaced unless every check has passed.
    setattr(*_wrapper)
