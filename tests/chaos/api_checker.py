"""Watches and reads our API on every route, and compares the results with etcd's history from etcdctl."""

import asyncio
import base64
import contextlib
import json
import math
from collections import Counter
from dataclasses import dataclass, field

from tests.chaos.control_plane import APISERVER, ETCDS, FAILURES, PREFIX, ROUTES, SERVERS
from tests.chaos.etcd_history import EtcdHistory, Selection, Stored
from tests.chaos.member import NAMESPACE
from tests.support import API, wait_for_async
from vnodeslice._kube.errors import ApiError, parse_error
from vnodeslice_tools.sandbox._processes import environment

BASE = f"{API}/namespaces/{NAMESPACE}"
_SLICES, _MEMBERS = Selection("virtualnodeslices"), Selection("members")
_DRAINING = Selection("virtualnodeslices", "Draining")
_WATCHERS = [(_SLICES, SERVERS), (_DRAINING, ROUTES), (_MEMBERS, [APISERVER]), (_MEMBERS, SERVERS)]
_SILENCE_MARGIN_SECONDS = 3


@dataclass(eq=False)
class _Stream:
    """The unchecked events of a watch that began with one list, across any number of resumptions."""

    selection: Selection
    after: int
    cursor: int
    events: list = field(default_factory=list)
    ended: bool = False


def _version(item):
    return int(item["metadata"]["resourceVersion"])


def _params(selection):
    return {"fieldSelector": f"status.phase={selection.phase}"} if selection.phase else {}


class ApiChecker:
    def __init__(self, plane, rng):
        self.etcd_history = EtcdHistory()
        self.counts = Counter()
        self._plane, self._rng = plane, rng
        self._acknowledged = 0
        self._streams = []
        self._reads = []
        self._min_revisions = []  # Each read in flight must return at least its revision in this list.

    def jobs(self):
        return [self._record_etcd_history(), self._read(), *(self._watch(*watcher) for watcher in _WATCHERS)]

    async def read_after(self, member):
        """Note an acknowledged write to a Member, and read it back from each replica."""
        self._acknowledged = max(self._acknowledged, _version(member))
        for route in self._rng.sample(SERVERS, len(SERVERS)):
            await self.read(_MEMBERS, route)

    async def caught_up(self, etcd):
        """Return etcd's current revision, once the history up to it is recorded and so may be compacted."""
        revision = int((await self._plane.etcd(etcd, "kv/range", timeout=30, key=b"/"))["header"]["revision"])
        await wait_for_async(
            lambda: self.etcd_history.revision >= revision, "etcdctl to catch up", timeout=60
        )
        return revision

    def lag(self):
        """Once writes have stopped, name something that has yet to arrive, or return None."""
        if self.etcd_history.revision < self._acknowledged:
            return f"etcd's history lacks the acknowledged revision {self._acknowledged}"
        live = [stream for stream in self._streams if not stream.ended]
        for stream in live:
            if missing := self.etcd_history.events(stream.selection, stream.cursor, math.inf):
                return f"a watch of {stream.selection} has yet to send {missing[0]}"
        return None if len(live) == len(_WATCHERS) else "a watcher cannot list"

    def check(self):
        """Return the problems in the reads and events that the recorded history covers, and forget those."""
        etcd_history, problems = self.etcd_history, []
        reads = [read for read in self._reads if read[2] <= etcd_history.revision]
        self._reads = [read for read in self._reads if read[2] > etcd_history.revision]
        problems += [etcd_history.read_problem(*read) for read in reads]
        self.counts["consistent reads"] += len(reads)
        for stream in self._streams:
            up_to = max(stream.after, min(stream.cursor, etcd_history.revision))
            seen = [event for event in stream.events if event[0] <= up_to]
            problems.append(etcd_history.stream_problem(stream.selection, stream.after, up_to, seen))
            self.counts["watch events"] += len(seen)
            stream.after, stream.events = up_to, [event for event in stream.events if event[0] > up_to]
        self._streams = [stream for stream in self._streams if stream.events or not stream.ended]
        etcd_history.forget(
            min([etcd_history.revision, *self._min_revisions, *(stream.after for stream in self._streams)])
        )
        return [problem for problem in problems if problem]

    async def _record_etcd_history(self):
        sandbox = self._plane.sandbox
        process = await asyncio.create_subprocess_exec(
            sandbox.directory / "bin" / "etcdctl",
            f"--endpoints={','.join(map(sandbox.url, ETCDS))}",
            f"--cacert={sandbox.pki.etcd_ca.certificate}",
            f"--cert={sandbox.pki.etcd_client.certificate}",
            f"--key={sandbox.pki.etcd_client.key}",
            # In interactive mode, etcdctl exits when our pipe to it closes.
            *["watch", "--interactive", "--write-out=json"],
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
            env=environment(),
            limit=64 << 20,
            start_new_session=True,
        )
        try:
            process.stdin.write(b"watch --rev=1 --prefix /\n")
            async for line in process.stdout:
                reply = json.loads(line)
                assert not reply["CompactRevision"], "etcd's history was compacted before it was recorded"
                if reply["Canceled"]:  # etcd cancels the watch when it has no leader.
                    await asyncio.sleep(0.5)
                    process.stdin.write(b"watch --rev=%d --prefix /\n" % (self.etcd_history.revision + 1))
                for event in reply["Events"] or ():
                    self._record_change(event["kv"], deleted=event.get("type") == 1)
            raise AssertionError("etcdctl has exited")
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    def _record_change(self, record, deleted):
        key = base64.b64decode(record["key"]).decode().removeprefix(PREFIX)
        plural, *_, name = ["", *key.split("/")][-3:]
        stored = None if deleted else Stored(record["mod_revision"])
        if stored and plural == _SLICES.plural:
            status = json.loads(base64.b64decode(record["value"]))["status"]
            stored = stored._replace(phase=status.get("phase"), owner=status.get("owner", {}).get("uid"))
        self.etcd_history.add(plural, name, record["mod_revision"], stored)

    async def read(self, selection, route):
        """Make a consistent read as a list, a paged list or a WatchList, and return its revision."""
        min_revision = max(self._acknowledged, self.etcd_history.revision)
        how = self._rng.choice([self._list, self._list_in_pages, self._list_by_watch])
        self._min_revisions.append(min_revision)
        try:
            revision, items = await how(f"{BASE}/{selection.plural}", _params(selection), route)
        finally:
            self._min_revisions.remove(min_revision)
        self._reads.append(
            (selection, min_revision, revision, {i["metadata"]["name"]: _version(i) for i in items})
        )
        return revision

    async def _list(self, path, params, route):
        listing = await self._plane.call("GET", path, route=route, **params)
        return _version(listing), listing["items"]

    async def _list_in_pages(self, path, params, route):
        page = first = await self._plane.call("GET", path, route=route, limit=50, **params)
        items = list(page["items"])
        while token := page["metadata"].get("continue"):
            more = params | {"limit": 50, "continue": token}
            page = await self._plane.call("GET", path, route=self._rng.choice(SERVERS), **more)
            items += page["items"]
        return _version(first), items

    async def _list_by_watch(self, path, params, route):
        items = []
        params = params | {"sendInitialEvents": "true", "resourceVersionMatch": "NotOlderThan"}
        async with contextlib.aclosing(self._events(path, params, route, 5)) as events:
            async for kind, item in events:
                if kind == "BOOKMARK":
                    return _version(item), items
                items.append(item)
        raise ApiError(504, message="the initial events did not end")

    async def _events(self, path, params, route, seconds):
        params = params | {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": seconds}
        silence = seconds + _SILENCE_MARGIN_SECONDS
        async with self._plane.routes[route].stream(path, params=params, read_timeout=silence) as lines:
            while batch := await lines.batch():
                for event in map(json.loads, batch):
                    if event["type"] == "ERROR":
                        raise parse_error(json.dumps(event["object"]).encode())
                    yield event["type"], event["object"]

    async def _read(self):
        while True:
            await asyncio.sleep(1)
            with contextlib.suppress(*FAILURES):
                await self.read(self._rng.choice([_SLICES, _DRAINING, _MEMBERS]), self._rng.choice(ROUTES))

    async def _watch(self, selection, routes):
        stream = None
        while True:
            try:
                if stream is None:
                    revision = await self.read(selection, self._rng.choice(routes))
                    self._streams.append(stream := _Stream(selection, revision, revision))
                await self._resume(stream, self._rng.choice(routes))
            except FAILURES as error:
                if stream and isinstance(error, ApiError) and error.code == 410:
                    self.counts["relists after 410"] += 1
                    stream.ended, stream = True, None
            await asyncio.sleep(self._rng.uniform(0.1, 1))

    async def _resume(self, stream, route):
        path = f"{BASE}/{stream.selection.plural}"
        params = _params(stream.selection) | {"resourceVersion": stream.cursor}
        resumed = 1
        async for kind, item in self._events(path, params, route, self._rng.randint(3, 8)):
            self.counts["watch resumptions"] += resumed
            stream.cursor, resumed = _version(item), 0
            if kind != "BOOKMARK":
                stream.events.append((stream.cursor, kind, item["metadata"]["name"]))
