"""This server's requests to the cluster's own kube-apiserver."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

import msgspec

from vnodeslice._informer.collection_reader import ListTarget
from vnodeslice._informer.reflector import CollectionWatch
from vnodeslice._informer.watch_timing import WatchTiming
from vnodeslice._kube.connection import Connection
from vnodeslice._kube.errors import ApiError, Unreachable
from vnodeslice_server.machinery import errors

log = logging.getLogger(__name__)

Json = dict[str, Any]

_REQUEST_SECONDS = 5.0
_ATTEMPTS = 3
_RETRY_SECONDS = 0.25
# These collections are small. Listing them every minute also notices a restore of the cluster's etcd.
_WATCH_TIMING = WatchTiming(60, relist=True)


class KubeApiClient:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    async def review(self, group: str, kind: str, spec: Json) -> Json:
        """Create a TokenReview or SubjectAccessReview, and return its status."""
        body = msgspec.json.encode({"apiVersion": f"{group}/v1", "kind": kind, "spec": spec})
        try:
            answer = await self._request("POST", f"/apis/{group}/v1/{kind.lower()}s", body)
        except (ApiError, Unreachable) as error:
            log.warning("a %s failed: %s", kind, error)
            raise errors.internal(f"the cluster did not answer a {kind}: {error}") from None
        status: Json = answer.get("status", {})
        return status

    async def namespace_phase(self, name: str) -> str | None:
        try:
            namespace = await self._request("GET", f"/api/v1/namespaces/{quote(name, safe='')}")
        except (ApiError, Unreachable) as error:
            if isinstance(error, ApiError) and error.code == 404:
                return None
            raise errors.internal(f"could not look up the namespace: {error}") from None
        return str(namespace.get("status", {}).get("phase", "Active"))

    async def follow(
        self, path: str, params: Mapping[str, str], changed: Callable[[list[Json]], None]
    ) -> None:
        """Call `changed` with all of a small collection, now and after each change, until cancelled."""
        dirty = asyncio.Event()
        watch = CollectionWatch(
            self.connection,
            ListTarget(path, path, field_selector=params.get("fieldSelector", "")),
            on_change=lambda _: dirty.set(),
            on_status=lambda _: dirty.set(),  # This follows each list, even one that finds nothing.
            timing=_WATCH_TIMING,
        )
        watch.start()
        try:
            while await dirty.wait():
                dirty.clear()
                if watch.has_synced:
                    changed([msgspec.json.decode(entry.json) for entry in watch.store.cache.readable()])
        finally:
            await watch.close()

    async def _request(self, method: str, path: str, body: bytes | None = None) -> Json:
        attempt = 1
        while True:
            try:
                answer = await self.connection.request(method, path, body=body, timeout=_REQUEST_SECONDS)
                return msgspec.json.decode(answer, type=Json)
            except (ApiError, Unreachable) as error:
                final = isinstance(error, ApiError) and error.code < 500 and error.code != 429
                if final or attempt == _ATTEMPTS:
                    raise
            await asyncio.sleep(_RETRY_SECONDS * attempt)
            attempt += 1
