"""`vnodeslice top`: keeps an overview current with the client library's informers, and shows it."""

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

import msgspec
from rich.console import Console, Group
from rich.live import Live

from vnodeslice import _clock
from vnodeslice._api.kinds import API_VERSION, resource_path
from vnodeslice._core.cache import Change
from vnodeslice._core.codec import Placement
from vnodeslice._core.ranges import EVERYTHING
from vnodeslice._core.store import Store
from vnodeslice._kube.connection import Connection
from vnodeslice._kube.credentials import Credentials
from vnodeslice._kube.errors import ApiError, Unreachable
from vnodeslice._reflector import Reflector
from vnodeslice._resource import Resource
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.inspecting.overview import Overview
from vnodeslice_tools.inspecting.screen import draw

_FRAME_SECONDS = 0.1
_FIRST_LIST_SECONDS = 120
_PIPED_COLUMNS = 80


class _Follower:
    def __init__(self, connection: Connection, overview: Overview) -> None:
        self.overview = overview
        self.changes = 0
        self._connection = connection
        self._reflectors: list[Reflector] = []
        self._refusal = ""

    @property
    def notice(self) -> str:
        """Why the view may be stale or incomplete."""
        return next((each.trouble.text for each in self._reflectors if each.trouble.text), self._refusal)

    async def start(self) -> None:
        namespace, name = self.overview.namespace, self.overview.name
        for plural, selector in (
            ("rings", f"metadata.name={name}"),
            ("members", f"spec.ring={name}"),
            ("virtualnodeslices", f"spec.ring={name}"),
        ):
            await self._follow(f"{API_VERSION}/{plural}", resource_path(plural, namespace), selector)
        try:
            selector = f"involvedObject.kind=Ring,involvedObject.name={name}"
            await self._follow("v1/events", f"/api/v1/namespaces/{namespace}/events", selector)
        except ApiError as error:
            if error.code != 403:
                raise
            self._refusal = "You may not list events."
        deadline = time.monotonic() + _FIRST_LIST_SECONDS
        while not all(each.store.is_warm(EVERYTHING) for each in self._reflectors):
            if time.monotonic() > deadline:
                raise ToolError(f"the ring could not be read within {_FIRST_LIST_SECONDS} s. {self.notice}")
            self.drive()
            await asyncio.sleep(_FRAME_SECONDS / 5)

    def drive(self) -> None:
        for reflector in self._reflectors:
            reflector.drive(_clock.now())

    async def close(self) -> None:
        await asyncio.gather(*(reflector.close() for reflector in self._reflectors))

    async def _follow(self, resource: str, path: str, selector: str) -> None:
        store = Store(sharded=False)
        store.cache.subscribe(partial(self._changed, resource.rpartition("/")[2]))
        selected = Resource(resource, field_selector=selector)
        reflector = Reflector(self._connection, selected, path, store, lambda: Placement(None), lambda: None)
        await reflector.try_list()  # a reflector would retry a refusal for ever
        self._reflectors.append(reflector)

    def _changed(self, plural: str, change: Change) -> None:
        if entry := change.new or change.old:
            self.overview.note(plural, msgspec.json.decode(entry.json), gone=change.new is None)
            self.changes += 1


async def top(credentials: Credentials, overview: Overview, *, as_json: bool, once: bool) -> None:
    async with _following(credentials, overview) as follower:
        if as_json:
            print(json.dumps({**overview.report(), "notice": follower.notice}, indent=2))
            return
        console = Console(highlight=False)
        if not sys.stdout.isatty():
            lines = draw(overview, datetime.now(UTC), _PIPED_COLUMNS, None, follower.notice)
            print("\n".join(line.plain for line in lines))
        elif once or console.is_dumb_terminal:
            width = shutil.get_terminal_size().columns
            console.print(Group(*draw(overview, datetime.now(UTC), width, None, follower.notice)))
        else:
            await _show_live(console, follower)


@contextlib.asynccontextmanager
async def _following(credentials: Credentials, overview: Overview) -> AsyncIterator[_Follower]:
    log = logging.getLogger("vnodeslice")
    async with Connection(credentials) as connection:
        follower = _Follower(connection, overview)
        log.disabled = True  # its lines would tear the screen, which shows the same as a notice
        try:
            await follower.start()
            yield follower
        except (ApiError, Unreachable) as error:
            raise ToolError(f"cannot read the ring: {error}") from None
        finally:
            await follower.close()
            log.disabled = False


async def _show_live(console: Console, follower: _Follower) -> None:
    stop, drawn = asyncio.Event(), None
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    with _quit_key(stop.set), Live(console=console, screen=True, auto_refresh=False) as live:
        while not stop.is_set():
            began, now, size = time.monotonic(), datetime.now(UTC), console.size
            follower.drive()
            if (state := (follower.changes, follower.notice, size, now.second)) != drawn:
                drawn = state
                lines = draw(follower.overview, now, size.width, size.height, follower.notice)
                live.update(Group(*lines), refresh=True)
            # However large the ring, most of the time is left for reading its watches.
            await asyncio.sleep(max(_FRAME_SECONDS, 3 * (time.monotonic() - began)))


@contextlib.contextmanager
def _quit_key(stop: Callable[[], None]) -> Iterator[None]:
    if not sys.stdin.isatty():
        yield
        return
    loop, keyboard = asyncio.get_running_loop(), sys.stdin.fileno()

    def pressed() -> None:
        with contextlib.suppress(OSError):  # the terminal has gone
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
