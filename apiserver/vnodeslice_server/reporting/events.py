"""Sends Kubernetes Events about rings. Noting one never waits, so the cluster cannot hold up planning."""

import asyncio
import logging
import time
from collections.abc import Callable
from urllib.parse import quote

import msgspec
from prometheus_client import CollectorRegistry, Counter

from vnodeslice._api.kinds import API_VERSION, GROUP
from vnodeslice._kube.connection import Connection
from vnodeslice._kube.errors import ApiError, Unreachable
from vnodeslice_server.registry.strategy import timestamp
from vnodeslice_server.reporting.chronicle import Happening
from vnodeslice_server.reporting.outbox import Notice, Outbox

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.2
"""Between any two, whatever their rings."""
_REQUEST_SECONDS = 5.0


class Events:
    def __init__(
        self, connection: Connection, leading: Callable[[], bool], instance: str, registry: CollectorRegistry
    ) -> None:
        self._connection, self._leading, self._instance = connection, leading, instance
        self._outbox = Outbox()
        self._failing = False
        outcomes = Counter("vnodeslice_events", "Kubernetes Events.", ["outcome"], registry=registry)
        self._sent, self._failed, self._dropped = map(outcomes.labels, ("sent", "failed", "dropped"))

    def note(self, happening: Happening) -> None:
        """Every replica sees it happen, and the planner's tells of it."""
        if self._leading() and not self._outbox.add(happening):
            self._dropped.inc()

    async def run(self) -> None:
        while True:
            if notice := self._outbox.take(time.monotonic()):
                await self._send(notice)
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _send(self, notice: Notice) -> None:
        meta, now = notice.ring.metadata, timestamp()
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": f"{meta.name}.{time.time_ns():x}"},
            "involvedObject": {
                "apiVersion": API_VERSION,
                "kind": "Ring",
                "namespace": meta.namespace,
                "name": meta.name,
                "uid": meta.uid,
            },
            "type": notice.type,
            "reason": notice.reason,
            "message": notice.message,
            "count": 1,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "source": {"component": "vnodeslice"},
            "reportingComponent": f"{GROUP}/planner",
            "reportingInstance": self._instance,
        }
        path = f"/api/v1/namespaces/{quote(meta.namespace, safe='')}/events"
        try:
            await self._connection.request(
                "POST", path, body=msgspec.json.encode(event), timeout=_REQUEST_SECONDS
            )
        except (ApiError, Unreachable) as error:
            if isinstance(error, ApiError) and _namespace_is_going(error):
                self._dropped.inc()
                return
            self._failed.inc()
            if not self._failing:
                log.warning("cannot send Events: %s", error)
            self._failing = True
        else:
            self._sent.inc()
            self._failing = False


def _namespace_is_going(error: ApiError) -> bool:
    causes = error.details.get("causes") or ()
    return error.code == 404 or any(cause.get("reason") == "NamespaceTerminating" for cause in causes)
