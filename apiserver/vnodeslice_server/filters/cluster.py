"""What this server asks of the cluster's own API server."""

import asyncio
import logging
import random
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

import msgspec

from vnodeslice._kube.connection import Connection
from vnodeslice._kube.errors import ApiError, Unreachable, parse_error
from vnodeslice_server.machinery import errors

log = logging.getLogger(__name__)

Json = dict[str, Any]

_REQUEST_SECONDS = 5.0
_ATTEMPTS = 3
_RETRY_SECONDS = 0.25
_WATCH_SECONDS = 60
_MAX_FOLLOW_PAUSE_SECONDS = 4.0


class Cluster:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    async def review(self, group: str, kind: str, spec: Json) -> Json:
        """The status of a TokenReview or SubjectAccessReview."""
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
        pause, complaint = _RETRY_SECONDS, ""
        while True:
            try:
                listed = msgspec.json.decode(
                    await self.connection.request("GET", path, params=params, timeout=_REQUEST_SECONDS)
                )
                objects = {obj["metadata"]["uid"]: obj for obj in listed["items"]}
                changed(list(objects.values()))
                pause, complaint = _RETRY_SECONDS, ""
                watch = {**params, "watch": "true", "timeoutSeconds": str(_WATCH_SECONDS)}
                watch["resourceVersion"] = listed["metadata"]["resourceVersion"]
                async with self.connection.stream(
                    path, params=watch, read_timeout=_WATCH_SECONDS + 10
                ) as lines:
                    async for line in lines:
                        _take_event(objects, msgspec.json.decode(line))
                        changed(list(objects.values()))
            except (ApiError, Unreachable, msgspec.DecodeError) as error:
                if complaint != (complaint := str(error)):
                    log.warning("cannot follow %s, and will keep trying: %s", path, complaint)
                pause = min(2 * pause, _MAX_FOLLOW_PAUSE_SECONDS)
            await asyncio.sleep(random.uniform(pause / 2, pause))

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


def _take_event(objects: dict[str, Json], event: Json) -> None:
    obj = event["object"]
    if event["type"] == "ERROR":
        raise parse_error(msgspec.json.encode(obj))
    if event["type"] == "DELETED":
        objects.pop(obj["metadata"]["uid"], None)
    else:
        objects[obj["metadata"]["uid"]] = obj
