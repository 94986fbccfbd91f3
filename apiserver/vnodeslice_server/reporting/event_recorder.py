"""Sends Kubernetes Events about rings. Recording one never waits, so a slow cluster cannot delay planning."""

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
from vnodeslice_server.reporting.event_correlator import EventCorrelator, OutgoingEvent
from vnodeslice_server.reporting.ring_observer import RingEvent

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.2
"""The pause between any two Events, even those of different rings."""
_REQUEST_SECONDS = 5.0


class EventRecorder:
    def __init__(
        self, connection: Connection, leading: Callable[[], bool], instance: str, registry: CollectorRegistry
    ) -> None:
        self._connection, self._leading, self._instance = connection, leading, instance
        self._correlator = EventCorrelator()
        self._failing = False
        outcomes = Counter("vnodeslice_events", "Kubernetes Events.", ["outcome"], registry=registry)
        self._sent, self._failed, self._dropped = map(outcomes.labels, ("sent", "failed", "dropped"))

    def record(self, event: RingEvent) -> None:
        """Every replica observes each event, but only the planner's replica sends it."""
        if self._leading() and not self._correlator.add(event):
            self._dropped.inc()

    async def run(self) -> None:
        while True:
            if outgoing := self._correlator.take(time.monotonic()):
                await self._send(outgoing)
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _send(self, outgoing: OutgoingEvent) -> None:
        meta, now = outgoing.ring.metadata, timestamp()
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
            "type": outgoing.type,
            "reason": outgoing.reason,
            "message": outgoing.message,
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
            if isinstance(error, ApiError) and _namespace_is_deleted(error):
                self._dropped.inc()
                return
            self._failed.inc()
            if not self._failing:
                log.warning("cannot send Events: %s", error)
            self._failing = True
        else:
            self._sent.inc()
            self._failing = False


def _namespace_is_deleted(error: ApiError) -> bool:
    causes = error.details.get("causes") or ()
    return error.code == 404 or any(cause.get("reason") == "NamespaceTerminating" for cause in causes)
