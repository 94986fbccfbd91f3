"""Sends gated writes, and tells the gate when each begins and whether its outcome is known."""

import asyncio

import msgspec

from vnodeslice import _clock
from vnodeslice._controller.held import Write
from vnodeslice._informer.resource import Object
from vnodeslice._kube.body import encode_body
from vnodeslice._kube.connection import JSON, Connection
from vnodeslice._kube.discovery import Discovery
from vnodeslice._kube.errors import ApiError
from vnodeslice._membership.gate import Gate, Hold
from vnodeslice._membership.ticker import Ticker

_METHODS = {"create": "POST", "patch": "PATCH", "apply": "PATCH", "delete": "DELETE"}
_CONTENT_TYPES = {
    ("patch", "merge"): "application/merge-patch+json",
    ("patch", "strategic"): "application/strategic-merge-patch+json",
    ("patch", "json"): "application/json-patch+json",
    ("apply", ""): "application/apply-patch+yaml",
}


class GatedWriter:
    _connection: Connection
    _discovery: Discovery

    def __init__(self, gate: Gate, ticker: Ticker, *, field_manager: str) -> None:
        self._gate = gate
        self._ticker = ticker
        self._field_manager = field_manager

    def connect(self, connection: Connection, discovery: Discovery) -> None:
        self._connection, self._discovery = connection, discovery

    async def is_namespaced(self, api_version: str, kind: str) -> bool:
        return (await self._discovery.by_kind(api_version, kind)).namespaced

    async def send(self, write: Write, hold: Hold) -> Object:
        api = await self._discovery.by_kind(write.api_version, write.kind)
        if api.namespaced and not write.namespace:
            raise ValueError(f"the {write.kind} to write needs metadata.namespace")
        path = api.path(write.namespace, "" if write.verb == "create" else write.name, write.subresource)
        # A write completes even if its caller is cancelled, since a known outcome frees the slice sooner.
        task = self._ticker.spawn(self._request(write, path, hold))
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        answer: Object = msgspec.json.decode(await asyncio.shield(task))
        return answer

    async def _request(self, write: Write, path: str, hold: Hold) -> bytes:
        body = encode_body(write.body, read_as_yaml=write.verb == "apply")
        params = {} if write.verb == "delete" else {"fieldManager": self._field_manager}
        if write.force:
            params["force"] = "true"
        pending = self._gate.begin_write(hold, _clock.now())
        known = False
        try:
            answer = await self._connection.request(
                _METHODS[write.verb],
                path,
                params={**params, "timeout": f"{int(pending.timeout * 1000)}ms"},
                body=body,
                content_type=_CONTENT_TYPES.get((write.verb, write.patch_type or ""), JSON),
                timeout=pending.timeout,
            )
            known = True
            return answer
        except ApiError as error:
            known = 400 <= error.code < 500 and error.code != 408  # A write can commit even after a 504.
            if error.code == 404 and not error.details.get("name"):  # The resource itself was not found.
                self._discovery.forget(write.api_version)
            raise
        finally:
            self._gate.end_write(pending, _clock.now(), outcome_known=known)
            if hold.ownership.draining:
                self._ticker.wake()
