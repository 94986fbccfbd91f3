"""Sends gated writes, and tells the gate when each begins and whether its outcome is known."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from vnodeslice import _clock
from vnodeslice._api.merge_patch import merged
from vnodeslice._controller.backend import Write
from vnodeslice._controller.objects import is_built_in
from vnodeslice._informer.codec import decode_object
from vnodeslice._informer.resource import Object
from vnodeslice._kube.body import encode_body
from vnodeslice._kube.connection import JSON, Connection
from vnodeslice._kube.discovery import Discovery
from vnodeslice._kube.errors import ApiError, ConfigurationError, Unreachable
from vnodeslice._membership.gate import Gate, Hold, PendingWrite
from vnodeslice._membership.ticker import Ticker

MERGE_PATCH = "application/merge-patch+json"
_METHODS = {"create": "POST", "patch": "PATCH", "apply": "PATCH", "delete": "DELETE"}
_CONTENT_TYPES = {
    ("patch", "merge"): MERGE_PATCH,
    ("patch", "strategic"): "application/strategic-merge-patch+json",
    ("patch", "json"): "application/json-patch+json",
    ("apply", ""): "application/apply-patch+yaml",
}
_TIMED_OUT = 0.9  # A write that fails after this share of its timeout has probably run out of time.


class GatedWriter:
    _connection: Connection
    _discovery: Discovery

    def __init__(self, gate: Gate, ticker: Ticker, *, field_manager: str, timeout: float | None) -> None:
        self._gate = gate
        self._ticker = ticker
        self._field_manager = field_manager
        self._timeout = timeout

    def connect(self, connection: Connection, discovery: Discovery) -> None:
        self._connection, self._discovery = connection, discovery

    async def is_namespaced(self, api_version: str, kind: str) -> bool:
        return (await self._discovery.by_kind(api_version, kind)).namespaced

    async def send(self, write: Write, hold: Hold, field_manager: str, warnings: list[str]) -> Object:
        """The server's Warning headers are added to `warnings`."""
        api = await self._discovery.by_kind(write.api_version, write.kind)
        if api.namespaced and not write.namespace:
            raise ValueError(f"the {write.kind} to write needs metadata.namespace")
        name = "" if write.verb == "create" and not write.subresource else write.name
        path = api.path(write.namespace, name, write.subresource)
        # A write completes even if its caller is cancelled, since a known outcome frees the slice sooner.
        task = self._ticker.spawn(self._request(write, path, hold, field_manager, warnings))
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            answer = decode_object(await asyncio.shield(task))
        except ApiError as error:
            await self._classify(error, write)
            raise
        return answer

    @contextmanager
    def outside_write(self, hold: Hold, timeout: float | None) -> Iterator[float]:
        pending, known = self._gate.begin_write(hold, _clock.now(), timeout or self._timeout), False
        try:
            yield pending.timeout
            known = True
        finally:
            self._end(pending, known)

    async def _request(
        self, write: Write, path: str, hold: Hold, field_manager: str, warnings: list[str]
    ) -> bytes:
        value = write.body
        if write._checked_version:
            value = {
                **value,
                "metadata": merged(value["metadata"], {"resourceVersion": write._checked_version}),
            }
        body = encode_body(value, read_as_yaml=write.verb == "apply")
        manager = write.field_manager or field_manager or self._field_manager
        params = {} if write.verb == "delete" else {"fieldManager": manager}
        if write.force:
            params["force"] = "true"
        began, wanted = _clock.now(), write.timeout or self._timeout
        pending, known = self._gate.begin_write(hold, began, wanted), False
        try:
            answer = await self._connection.request(
                _METHODS[write.verb],
                path,
                params={**params, "timeout": f"{int(pending.timeout * 1000)}ms"},
                body=body,
                content_type=_CONTENT_TYPES.get((write.verb, write.patch_type or ""), JSON),
                timeout=pending.timeout,
                warnings=warnings,
            )
            known = True
            return answer
        except (ApiError, Unreachable) as error:
            # A write can commit even after a 504.
            known = isinstance(error, ApiError) and 400 <= error.code < 500 and error.code != 408
            if known or _clock.now() - began < _TIMED_OUT * pending.timeout:
                raise
            hint = _timeout_hint(pending.timeout, wanted)
            if isinstance(error, Unreachable):
                raise Unreachable(f"{error}. {hint}") from None
            error.message = f"{error.message}. {hint}"
            raise
        finally:
            self._end(pending, known)

    def _end(self, pending: PendingWrite, known: bool) -> None:
        self._gate.end_write(pending, _clock.now(), outcome_known=known)
        if pending.ownership.draining:
            self._ticker.wake()

    async def _classify(self, error: ApiError, write: Write) -> None:
        """Mark the errors that look like a lost race, but that a retry would meet again."""
        causes = error.details.get("causes") or ()
        error._lasting |= any(cause.get("reason") == "FieldManagerConflict" for cause in causes)
        if error.code != 404:
            return
        # Without a name, the resource itself was not found.
        error._lasting |= not error.details.get("name")
        if write.subresource or not error.details.get("name"):
            self._discovery.forget(write.api_version)
        if write.subresource:
            api = await self._discovery.by_kind(write.api_version, write.kind)
            if write.subresource not in api.subresources:
                raise no_subresource(f"{api.api_version}/{api.plural}", write.subresource) from None


def no_subresource(resource: str, subresource: str) -> ConfigurationError:
    custom = subresource == "status" and not is_built_in(resource.rpartition("/")[0])
    hint = " Add `subresources: {status: {}}` to its CustomResourceDefinition." if custom else ""
    return ConfigurationError(f"{resource} has no {subresource!r} subresource.{hint}")


def _timeout_hint(seconds: float, wanted: float | None) -> str:
    if wanted is not None and seconds < wanted:
        return (
            f"The write's timeout= of {wanted:.3g} s was cut to {seconds:.3g} s, which is half of the Ring's "
            "drainTimeoutSeconds, or of the time left for a move"
        )
    return (
        f"The write had {seconds:.3g} s. If an admission webhook is that slow, give the write a longer "
        "timeout=, or the member a write_timeout="
    )
