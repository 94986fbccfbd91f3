"""`vnodeslice top`: keeps an overview current with the client library's informers, and draws it."""

import asyncio
import contextlib
import json
import logging
import os
import shutil
import signal
import sys
import termios
import time
import tty
from collections.abc import AsyncIterator, Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Self

import msgspec
from rich.console import Console, Group
from rich.live import Live

from vnodeslice._api.kinds import API_VERSION, resource_path
from vnodeslice._informer.cache import Change
from vnodeslice._informer.collection_reader import ListTarget
from vnodeslice._informer.reflector import CollectionWatch
from vnodeslice._kube.connection import Connection
from vnodeslice._kube.errors import ApiError, Unreachable
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.inspecting.overview import Overview
from vnodeslice_tools.inspecting.screen import draw

_FRAME_SECONDS = 0.1
_FIRST_LIST_SECONDS = 120
_PIPED_COLUMNS = 80


class _RingWatcher:
    def __init__(self, connection: Connection, overview: Overview) -> None:
        self.overview = overview
        self.changes = 0
        self._connection = connection
        self._watches: list[CollectionWatch] = []
        self._forbidden_notice = ""

    @property
    def notice(self) -> str:
        """The reason, if any, why the view may be stale or incomplete."""
        return next(
            (each.warning.text for each in self._watches if each.warning.text), self._forbidden_notice
        )

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        log = logging.getLogger("vnodeslice")
        log.disabled = True  # log lines would corrupt the screen, which shows the same errors as a notice
        try:
            await self._start()
            yield self
        except (ApiError, Unreachable) as error:
            raise ToolError(f"cannot read the ring: {error}") from None
        finally:
            await asyncio.gather(*(watch.close() for watch in self._watches))
            log.disabled = False

    async def _start(self) -> None:
        namespace, name = self.overview.namespace, self.overview.name
        for plural, selector in (
            ("rings", f"metadata.name={name}"),
            ("members", f"spec.ring={name}"),
            ("virtualnodeslices", f"spec.ring={name}"),
        ):
            await self._watch(f"{API_VERSION}/{plural}", resource_path(plural, namespace), selector)
        try:
            selector = f"involvedObject.kind=Ring,involvedObject.name={name}"
            await self._watch("v1/events", f"/api/v1/namespaces/{namespace}/events", selector)
        except ApiError as error:
            if error.code != 403:
                raise
            self._forbidden_notice = "You may not list events."
        deadline = time.monotonic() + _FIRST_LIST_SECONDS
        while not all(each.has_synced for each in self._watches):
            if time.monotonic() > deadline:
                raise ToolError(f"the ring could not be read within {_FIRST_LIST_SECONDS} s. {self.notice}")
            await asyncio.sleep(_FRAME_SECONDS / 5)

    async def _watch(self, resource: str, path: str, selector: str) -> None:
        target = ListTarget(resource, path, field_selector=selector)
        watch = CollectionWatch(self._connection, target, partial(self._changed, resource.rpartition("/")[2]))
        await watch.reader.try_list()  # Fail early, because a started watch would retry a 403 for ever.
        self._watches.append(watch)
        watch.start()

    def _changed(self, plural: str, change: Change) -> None:
        self.overview.observe(plural, msgspec.json.decode(change.entry.json), deleted=change.new is None)
        self.changes += 1


async def top(connection: Connection, overview: Overview, *, as_json: bool, once: bool) -> None:
    async with _RingWatcher(connection, overview).running() as watcher:
        if as_json:
            print(json.dumps({**overview.report(), "notice": watcher.notice}, indent=2))
            return
        console = Console(highlight=False)
        if not sys.stdout.isatty():
            lines = draw(overview, datetime.now(UTC), _PIPED_COLUMNS, None, watcher.notice)
            print("\n".join(line.plain for line in lines))
        elif once or console.is_dumb_terminal:
            width = shutil.get_terminal_size().columns
            console.print(Group(*draw(overview, datetime.now(UTC), width, None, watcher.notice)))
        else:
            await _show_live(console, watcher)


async def _show_live(console: Console, watcher: _RingWatcher) -> None:
    stop, drawn = asyncio.Event(), None
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    with _quit_key(stop.set), Live(console=console, screen=True, auto_refresh=False) as live:
        while not stop.is_set():
            began, now, size = time.monotonic(), datetime.now(UTC), console.size
            if (state := (watcher.changes, watcher.notice, size, now.second)) != drawn:
                drawn = state
                lines = draw(watcher.overview, now, size.width, size.height, watcher.notice)
                live.update(Group(*lines), refresh=True)
            # Sleep for three times as long as drawing took, so that a large ring's watches can keep up.
            await asyncio.sleep(max(_FRAME_SECONDS, 3 * (time.monotonic() - began)))


@contextlib.contextmanager
def _quit_key(stop: Callable[[], None]) -> Iterator[None]:
    if not sys.stdin.isatty():
        yield
        return
    loop, keyboard = asyncio.get_running_loop(), sys.stdin.fileno()

    def pressed() -> None:
        with contextlib.suppress(OSError):  # the terminal was closed
            if (keys := os.read(keyboard, 64)) and b"q" not in keys.lower():
                return
        loop.remove_reader(keyboard)
        stop()

    before = termios.tcgetattr(keyboard)
    tty.setcbreak(keyboard)
    loop.add_reader(keyboard, pressed)
    try:
        yield
    finally:
        loop.remove_reader(keyboard)
        with contextlib.suppress(termios.error):
            termios.tcsetattr(keyboard, termios.TCSAFLUSH, before)
