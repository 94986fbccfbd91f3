"""A blocking Kubernetes client for commands that run sequentially."""

import asyncio
import json
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from vnodeslice._kube.body import encode_body
from vnodeslice._kube.connection import JSON, Connection, Params
from vnodeslice._kube.credentials import Credentials
from vnodeslice._kube.errors import ApiError, ConfigurationError, Unreachable
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.shipped import Manifest

_CONCURRENT_WRITES = 8
_APPLY = "application/apply-patch+yaml"


class ClusterError(ToolError):
    """A failed request. `code` is the HTTP status, or 0 if there was no response."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class TimedOut(ToolError):
    """A condition was not met in time."""


def check_name(kind: str, name: str, max_length: int = 63) -> None:
    if len(name) > max_length or not re.fullmatch(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?", name):
        raise ToolError(f"{name!r} is not a valid {kind} name: use up to {max_length} of a-z, 0-9 and '-'")


def collection_path(item: Manifest) -> str:
    """Return the URL path of an object's collection. Only kinds with a regular plural are supported."""
    version, kind = item["apiVersion"], item["kind"].lower()
    plural = f"{kind[:-1]}ies" if kind.endswith("y") else f"{kind}s"
    namespace = item["metadata"].get("namespace")
    scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
    return f"/{'apis' if '/' in version else 'api'}/{version}{scope}/{plural}"


def object_path(item: Manifest) -> str:
    return f"{collection_path(item)}/{quote(item['metadata']['name'], safe='')}"


def wait_until(problem: Callable[[], str | None], what: str, timeout_seconds: float) -> None:
    """Poll until `problem` returns None. On timeout, raise TimedOut with the last problem."""
    deadline = time.monotonic() + timeout_seconds
    while (last := problem()) is not None:
        if time.monotonic() > deadline:
            raise TimedOut(f"waited {timeout_seconds:g} s for {what}: {last}")
        time.sleep(0.25)


class Cluster:
    """A context manager. It finds credentials as kubectl does. Failed requests raise ClusterError.

    To send requests concurrently, pass `run` a coroutine that awaits `send` or `send_for_text`.
    """

    def __init__(
        self, kubeconfig: Path | None = None, context: str | None = None, timeout_seconds: float = 60
    ) -> None:
        try:
            self.credentials = Credentials.load(kubeconfig, context)
        except ConfigurationError as error:
            raise ToolError(str(error)) from None
        self.connection = Connection(self.credentials)
        self._timeout_seconds = timeout_seconds
        self._runner = asyncio.Runner()
        self.run = self._runner.run

    def __enter__(self) -> Self:
        self.run(self.connection.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        with self._runner:
            self.run(self.connection.__aexit__())

    def get(self, path: str, **params: str | int) -> Any:
        return self.run(self.send("GET", path, params))

    def find(self, path: str) -> Manifest | None:
        """Like `get`, but return None if the object does not exist."""
        return self.run(unless_missing(self.send("GET", path)))

    def apply(self, item: Manifest, *, dry_run: bool = False) -> Any:
        """Force a server-side apply, and return the object as stored."""
        params = {"fieldManager": "vnodeslice", "force": "true", "fieldValidation": "Strict"}
        if dry_run:
            params["dryRun"] = "All"
        return self.run(self.send("PATCH", object_path(item), params, item, _APPLY))

    def merge(self, path: str, patch: Manifest) -> Any:
        return self.run(self.send("PATCH", path, body=patch, media_type="application/merge-patch+json"))

    def create(self, items: Iterable[Manifest]) -> None:
        """Create objects concurrently, in no particular order."""
        pending = iter(items)

        async def work() -> None:
            for item in pending:
                await self.send("POST", collection_path(item), body=item)

        async def run() -> None:
            await asyncio.gather(*(work() for _ in range(_CONCURRENT_WRITES)))

        self.run(run())

    def delete(self, path: str, **params: str | int) -> bool:
        """Return whether the object existed."""
        return self.run(unless_missing(self.send("DELETE", path, params))) is not None

    async def send(
        self,
        method: str,
        path: str,
        params: Params | None = None,
        body: Manifest | None = None,
        media_type: str = JSON,
    ) -> Any:
        encoded = None if body is None else encode_body(body, read_as_yaml=media_type == _APPLY)
        text = await self.send_for_text(method, path, params=params, body=encoded, content_type=media_type)
        try:
            return json.loads(text)
        except ValueError:
            raise ClusterError(f"{self.credentials.server} is not a Kubernetes API server") from None

    async def send_for_text(self, method: str, path: str, **options: Any) -> str:
        """Return a response that need not be JSON. The options are those of `Connection.request`."""
        try:
            reply = await self.connection.request(method, path, timeout=self._timeout_seconds, **options)
        except ApiError as error:
            raise ClusterError(f"{method} {path}: {error}", error.code) from error
        except Unreachable as error:
            raise ClusterError(f"cannot reach the cluster: {error}") from error
        return reply.decode(errors="replace")


async def unless_missing(request: Awaitable[Manifest]) -> Manifest | None:
    try:
        return await request
    except ClusterError as error:
        if error.code != 404:
            raise
        return None
