"""Sends the load generator's requests, and records how long they take from the time when they were due."""

import asyncio
import random
import re
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from vnodeslice._informer.cache import Change
from vnodeslice._kube.backoff import backoff
from vnodeslice._kube.connection import LineStream
from vnodeslice._kube.errors import ApiError, Unreachable
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.load.http_client import HttpClient
from vnodeslice_tools.load.observations import WATCH, LatencyRecorder

RNG = random.Random()
_REQUEST_SECONDS = 65.0
_TIMESTAMP = re.compile(rb'"load-due":"([0-9.]+)"')
_ANSWERS = {"create members": 409, "delete members": 404, "create heartbeats": 410}
"""For these requests, this status code is a normal answer and not a failure."""


def timestamp_patch(due: float) -> bytes:
    """Return a merge patch that tells watchers when it was due."""
    return b'{"metadata":{"annotations":{"load-due":"%.6f"}}}' % due


def record_watch_delay(recorder: LatencyRecorder, change: Change) -> None:
    if change.old and change.new and (timestamp := _TIMESTAMP.search(bytes(change.new.json))):
        recorder.durations[WATCH].append(time.monotonic() - float(timestamp[1]))


async def schedule(start: float, rate: float, count: int, share: slice) -> AsyncIterator[tuple[int, float]]:
    """Yield this process's share of evenly spaced times, each when it has come. A late one is not skipped."""
    for number in range(count)[share]:
        due = start + number / rate
        await asyncio.sleep(due - time.monotonic())
        yield number, due


async def request_until_answered(
    client: HttpClient, recorder: LatencyRecorder, what: str, method: str, path: str, body: bytes | None
) -> bytes:
    """Retry a request until it succeeds. A create of something that exists counts as a success."""
    failures = 0
    while True:
        try:
            return await client.request(method, path, body=body, timeout=_REQUEST_SECONDS)
        except (ApiError, Unreachable) as error:
            if isinstance(error, ApiError) and error.reason == "AlreadyExists":
                return b""
            _record_failure(recorder, what, error)
        if recorder.refusal:
            raise ToolError(recorder.refusal)
        failures += 1
        await asyncio.sleep(backoff(failures, RNG, first=0.1, most=3.0))


class RecordingTransport:
    """A Transport for the client library's own code. A request's duration includes that code's retries."""

    def __init__(self, client: HttpClient, recorder: LatencyRecorder) -> None:
        self._client = client
        self._recorder = recorder
        self._unanswered: dict[str, object] = {}

    def set_due(self, what: str, due: float) -> None:
        """Measure the next request of this kind from `due`, unless an earlier one is still being retried."""
        if what not in self._unanswered:
            self._unanswered[what] = self._recorder.begin(what, due)

    def forget_unanswered(self) -> None:
        while self._unanswered:
            self._recorder.forget(self._unanswered.popitem()[1])

    async def request(self, method: str, path: str, **options: Any) -> bytes:
        plural, named = _resource_of(path)
        verb = {"POST": "create", "DELETE": "delete"}.get(method, "get" if named else "list")
        # The client library lists by pages after a WatchList has failed, so that continues its measurement.
        with self._measuring(f"{'watchlist' if verb == 'list' else verb} {plural}"):
            return await self._client.request(method, path, **options)

    @asynccontextmanager
    async def stream(self, path: str, **options: Any) -> AsyncIterator[LineStream]:
        plural, _ = _resource_of(path)
        lists = "sendInitialEvents" in options["params"]
        with self._measuring(f"watchlist {plural}") if lists else self._counting_failures(f"watch {plural}"):
            async with self._client.stream(path, **options) as lines:
                yield lines

    @contextmanager
    def _measuring(self, what: str) -> Iterator[None]:
        self.set_due(what, time.monotonic())
        try:
            with self._counting_failures(what):
                yield
        except (ApiError, Unreachable) as error:
            # The client library does not retry a get by itself, so a failed get ends its measurement too.
            # A member that is told to wait has its answer. That wait counts toward its start-up.
            told_to_wait = what == "create members" and isinstance(error, ApiError) and error.code == 429
            if what.startswith("get ") or _is_answer(what, error) or told_to_wait:
                self._end(what)
            raise
        self._end(what)

    @contextmanager
    def _counting_failures(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ApiError, Unreachable) as error:
            if not _is_answer(what, error):
                _record_failure(self._recorder, what, error)
            raise

    def _end(self, what: str) -> None:
        self._recorder.end(self._unanswered.pop(what, None), time.monotonic())


def _resource_of(path: str) -> tuple[str, bool]:
    """Return the plural that a path is for, and whether the path names one object."""
    _, *rest = path.partition("/namespaces/")[2].split("/")
    return (rest[0], len(rest) > 1) if rest else (path, True)


def _is_answer(what: str, error: Exception) -> bool:
    return isinstance(error, ApiError) and error.code == _ANSWERS.get(what)


def _record_failure(recorder: LatencyRecorder, what: str, error: ApiError | Unreachable) -> None:
    code = error.code if isinstance(error, ApiError) else None
    if code in (400, 401, 403, 405, 413, 415, 422):
        recorder.refusal = recorder.refusal or f"{what}: {error}"
    else:
        recorder.failures[f"{what}: {code or 'no answer'}"] += 1
