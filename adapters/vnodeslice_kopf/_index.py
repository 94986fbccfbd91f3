"""How far the whole watch of an indexed resource has got. kopf indexes an object before it handles it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from vnodeslice_kopf._backlog import Object, version_of

_MAX_WAIT_SECONDS = 5.0  # After a gap in that watch, a version may never be shown.


class IndexProgress:
    def __init__(self) -> None:
        self._versions: dict[str, int] = {}
        self._newest = 0
        self._waiting: dict[str, asyncio.Event] = {}

    @contextmanager
    def indexing(self, body: Object, *, deleted: bool) -> Iterator[None]:
        uid = body["metadata"].get("uid", "")
        self._versions.setdefault(uid, 0)
        try:
            yield
        finally:
            self._versions[uid] = version_of(body)
            self._newest = max(self._newest, version_of(body))
            if deleted:
                del self._versions[uid]
            if uid in self._waiting:
                self._waiting.pop(uid).set()

    async def wait_for(self, body: Object) -> None:
        uid = body["metadata"].get("uid", "")
        with suppress(TimeoutError):
            async with asyncio.timeout(_MAX_WAIT_SECONDS):
                while self._versions.get(uid, self._newest) < version_of(body):
                    await self._waiting.setdefault(uid, asyncio.Event()).wait()
        self._waiting.pop(uid, None)
