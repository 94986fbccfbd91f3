"""Sends a member's Kubernetes Events in the background. No failure reaches the work that recorded them."""

import asyncio
import logging
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta

from vnodeslice import _clock
from vnodeslice._controller.event_queue import EventQueue, Series, Subject
from vnodeslice._controller.writer import MERGE_PATCH
from vnodeslice._informer.resource import Object
from vnodeslice._kube.body import encode_body
from vnodeslice._kube.connection import JSON, Connection
from vnodeslice._kube.discovery import ApiResource
from vnodeslice._kube.errors import ApiError, Unreachable
from vnodeslice._logging import RateLimitedWarning

log = logging.getLogger("vnodeslice")

_EVENTS = ApiResource("v1", "events", "Event", namespaced=True)
_TIMEOUT_SECONDS = 10.0
_FLUSH_SECONDS = 2.0
_POLL_SECONDS = 0.25
_MAX_REASON_LENGTH = 128
_MAX_MESSAGE_LENGTH = 1024


class EventRecorder:
    def __init__(self, ring: str, identity: str) -> None:
        self._ring = ring
        self._identity = identity
        self._queue = EventQueue()
        self._added = asyncio.Event()
        self._flushing = False
        self._dropped = RateLimitedWarning()
        self._failed = RateLimitedWarning()

    def record(self, subject: Subject) -> None:
        if not self._queue.add(subject, _clock.now()):
            self._dropped.warn("Some Events are dropped, because they are recorded too fast")
        self._added.set()

    @asynccontextmanager
    async def sending(self, connection: Connection) -> AsyncIterator[None]:
        """When the block ends, the Events that are still queued get a moment more."""
        task = asyncio.create_task(self._send_all(connection), name="vnodeslice events")
        try:
            yield
        finally:
            self._flushing = True
            self._added.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(task, _FLUSH_SECONDS)

    async def _send_all(self, connection: Connection) -> None:
        while self._queue or not self._flushing:
            self._added.clear()
            if (series := self._queue.take(_clock.now(), flushing=self._flushing)) is not None:
                await self._send(connection, series)
                continue
            with suppress(TimeoutError):
                await asyncio.wait_for(self._added.wait(), _POLL_SECONDS if self._queue else None)

    async def _send(self, connection: Connection, series: Series) -> None:
        about = series.subject.about
        prefix = re.sub("[^a-z0-9]+", "-", about.name.lower())[:200].strip("-") or "event"
        series.name = series.name or f"{prefix}.{secrets.token_hex(8)}"
        namespace, repeat = about.namespace or "default", series.created
        counted = {"count": series.count, "lastTimestamp": _timestamp(series.last_at)}
        try:
            await connection.request(
                "PATCH" if repeat else "POST",
                _EVENTS.path(namespace, series.name if repeat else ""),
                body=encode_body(counted if repeat else self._event(series) | counted, read_as_yaml=False),
                content_type=MERGE_PATCH if repeat else JSON,
                timeout=_TIMEOUT_SECONDS,
            )
            series.created = True
        except ApiError as error:
            causes = [cause.get("reason") for cause in error.details.get("causes") or ()]
            if error.code == (404 if repeat else 409):  # It has expired, or an earlier attempt did create it.
                series.created = not repeat
                self._queue.retry(series)
            elif error.code == 404 or "NamespaceTerminating" in causes:
                log.debug("Dropping an Event about %s, whose namespace is being deleted", about)
            elif error.code == 403:
                self._failed.warn(f"Cannot record Events without create and patch on events: {error}")
            else:
                self._give_up_or_retry(series, error, again=error.code >= 500 or error.code == 429)
        except Exception as error:
            self._give_up_or_retry(series, error, again=isinstance(error, Unreachable))

    def _give_up_or_retry(self, series: Series, error: Exception, *, again: bool) -> None:
        self._failed.warn(f"Cannot record an Event: {error}")
        if again and not self._flushing:
            self._queue.retry(series)

    def _event(self, series: Series) -> Object:
        about, uid, event = series.subject
        return {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": series.name},
            "involvedObject": {
                "apiVersion": about.api_version,
                "kind": about.kind,
                "namespace": about.namespace,
                "name": about.name,
                "uid": uid,
            },
            "type": "Warning" if event.warning else "Normal",
            "reason": _text(event.reason, _MAX_REASON_LENGTH),
            "message": _text(event.message, _MAX_MESSAGE_LENGTH),
            "source": {"component": self._ring},
            "reportingComponent": self._ring,
            "reportingInstance": self._identity,
            "firstTimestamp": _timestamp(series.first_at),
        }


def _text(text: str, most: int) -> str:
    """An error's text may hold a lone surrogate, which JSON cannot carry."""
    return text[:most].encode(errors="replace").decode()


def _timestamp(time: float) -> str:
    return (datetime.now(UTC) - timedelta(seconds=_clock.now() - time)).strftime("%Y-%m-%dT%H:%M:%SZ")
