"""Calls that are due at a time, and watches that go on, with what they took recorded."""

import asyncio
import random
import re
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import msgspec

from vnodeslice._core.backoff import backoff
from vnodeslice._core.codec import decode_event, decode_page
from vnodeslice._core.pacing import Pace, Rests
from vnodeslice._kube.errors import ApiError, Unreachable, parse_error
from vnodeslice._kube.lines import LineSplitter
from vnodeslice_tools.load.observations import WATCH, LatencyRecorder
from vnodeslice_tools.load.wire import Server, Wire

RNG = random.Random()
_CALL_SECONDS = 65.0
_SILENCE_MARGIN_SECONDS = 10.0
_STAMP = re.compile(rb'"load-due":"([0-9.]+)"')


class Refused(Exception):
    """An answer that asking again would not change, such as too little RBAC. It ends the run."""


def stamped(due: float) -> bytes:
    """A merge patch that tells watchers when it was due."""
    return b'{"metadata":{"annotations":{"load-due":"%.6f"}}}' % due


async def schedule(start: float, rate: float, count: int, share: slice) -> AsyncIterator[tuple[int, float]]:
    """This process's share of evenly spaced times, each when it has come. Being late skips none."""
    for number in range(count)[share]:
        due = start + number / rate
        await asyncio.sleep(due - time.monotonic())
        yield number, due


@dataclass(frozen=True)
class Caller:
    server: Server
    recorder: LatencyRecorder

    async def call(
        self,
        what: str,
        due: float,
        method: str,
        path: str,
        body: bytes = b"",
        *,
        accept: tuple[int, ...] = (),
    ) -> bytes:
        """Repeat it until it succeeds, or is refused with a code in `accept`, which gives no body."""
        token, failures = self.recorder.begin(what, due), 0
        try:
            while True:
                try:
                    keep = not what.startswith("list ")
                    answer = await self.server.call(method, path, body, timeout=_CALL_SECONDS, keep=keep)
                except (ApiError, Unreachable) as error:
                    if not (isinstance(error, ApiError) and error.code in accept):
                        self.failed(what, error)
                        failures += 1
                        await asyncio.sleep(backoff(failures, RNG, first=0.1, most=3.0))
                        continue
                    answer = b""
                self.recorder.end(token, time.monotonic())
                return answer
        finally:
            self.recorder.forget(token)

    def failed(self, what: str, error: ApiError | Unreachable) -> None:
        code = error.code if isinstance(error, ApiError) else None
        if code in (400, 401, 403, 405, 413, 415, 422):
            raise Refused(f"{what}: {error}")
        self.recorder.failures[f"{what}: {code or 'no answer'}"] += 1

    def saw(self, encoded: bytes) -> None:
        """A changed object has arrived."""
        if stamp := _STAMP.search(encoded):
            self.recorder.durations[WATCH].append(time.monotonic() - float(stamp[1]))


class Watch:
    """A WatchList that resumes as the client library's watches do.

    `changed` gets each event's type and object; `listed` gets all objects, at first and after a 410.
    """

    def __init__(
        self,
        caller: Caller,
        path: str,
        pace: Pace,
        changed: Callable[[str, bytes], None],
        listed: Callable[[list[bytes]], None] = lambda objects: None,
    ) -> None:
        self._caller, self._path, self._pace = caller, path, pace
        self._changed, self._listed = changed, listed
        self._plural = path.partition("?")[0].rpartition("/")[2]
        self._wire = Wire(caller.server)
        self._version = ""
        self._last: msgspec.Raw | None = None
        self._listing: object = None
        self._failures = 0
        self._rests = Rests(pace, RNG)

    @property
    def connected(self) -> bool:
        return bool(self._version) and (self._wire.streaming or not self._failures)

    async def run(self) -> None:
        try:
            while True:
                began, seconds = time.monotonic(), int(self._pace.seconds * RNG.uniform(0.7, 1.3))
                try:
                    await self._once(seconds)
                    if (ended := time.monotonic()) - began < 1:
                        raise Unreachable("the server ended the watch at once")
                    self._failures = 0
                except (ApiError, Unreachable) as error:
                    self._caller.failed(f"watch {self._plural}", error)
                    lasted = (ended := time.monotonic()) - began > _SILENCE_MARGIN_SECONDS
                    self._failures = 1 if lasted else self._failures + 1
                    delay = backoff(self._failures, RNG, first=0.1, most=5.0)
                    await asyncio.sleep(max(delay, getattr(error, "retry_after", None) or 0))
                    if isinstance(error, ApiError) and error.code == 410:
                        self._version = ""
                        continue
                if rest := self._rests.after(began, seconds, ended):
                    self._failures = self._failures or 1
                    await asyncio.sleep(rest)
        finally:
            self._wire.close()
            self._caller.recorder.forget(self._listing)

    async def _once(self, seconds: int) -> None:
        self._lines = LineSplitter()
        if self._version and self._last is not None:
            self._version = decode_page(self._last).metadata.resource_version
        self._initial: list[bytes] = []
        self._last, start = None, f"resourceVersion={self._version}"
        if not self._version:
            start = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan"
            self._listing = self._listing or self._caller.recorder.begin(
                f"watchlist {self._plural}", time.monotonic()
            )
        path = f"{self._path}&watch=true&allowWatchBookmarks=true&timeoutSeconds={seconds}&{start}"
        timeout, opened = seconds + _SILENCE_MARGIN_SECONDS, lambda: self._rests.opened(time.monotonic())
        await self._wire.call("GET", path, timeout=timeout, sink=self._take, opened=opened)

    def _take(self, data: bytes) -> None:
        for line in self._lines.feed(data):
            event = decode_event(line)
            if event.type == "ERROR":
                raise parse_error(bytes(event.object))
            self._last = event.object
            if self._version:
                if event.type != "BOOKMARK":
                    self._changed(event.type, bytes(event.object))
            elif event.type != "BOOKMARK":
                self._initial.append(bytes(event.object))
            elif (end := decode_page(event.object)).ends_initial_events:
                self._version = end.metadata.resource_version
                self._caller.recorder.end(self._listing, time.monotonic())
                self._listing, initial, self._initial = None, self._initial, []
                self._listed(initial)
