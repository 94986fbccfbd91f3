"""Tells new members to wait while the server has no room for them. MemberAdmission makes the decisions."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge

from vnodeslice._api.kinds import Member
from vnodeslice._api.meta import Object
from vnodeslice._kube.connection import Transport
from vnodeslice._kube.errors import ApiError, Unreachable
from vnodeslice_server.flowcontrol.member_admission import FEW_MEMBERS, Applicant, MemberAdmission, Reason
from vnodeslice_server.machinery import errors
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.storage.cache import CacheView

log = logging.getLogger(__name__)

_PROBE_GAP_SECONDS = 0.2
_PROBE_TIMEOUT_SECONDS = 5.0
_MESSAGES: dict[Reason, str] = {
    "full": "the server or kube-apiserver has no CPU to spare for another member",
    "overloaded": "the server or kube-apiserver is overloaded, and takes no new members until that ends",
    "concurrency": "too many members are registering at once",
}


class LoadShedding:
    def __init__(self, kube_apiserver: Transport, cache: CacheView, registry: CollectorRegistry) -> None:
        self._kube_apiserver, self._members = kube_apiserver, cache[MEMBERS.stored]
        self._admission = admission = MemberAdmission()
        refusals = Counter(
            "vnodeslice_members_refused",
            "Registrations that were told to wait.",
            ["reason"],
            registry=registry,
        )
        self._refusals = {reason: refusals.labels(reason) for reason in get_args(Reason)}
        Gauge(
            "vnodeslice_queueing_delay_seconds",
            "How much longer than its minimum a trivial request to kube-apiserver takes.",
            registry=registry,
        ).set_function(lambda: admission.delay(time.monotonic()))

    async def run(self) -> None:
        """Measure the delay, unless there are too few members for it to matter."""
        admission, was_full = self._admission, False
        while True:
            await asyncio.sleep(_PROBE_GAP_SECONDS)
            if 2 * (self._members.count + admission.in_flight.total()) < FEW_MEMBERS:
                admission.probes_paused()
                continue
            admission.probe_sent(time.monotonic())
            with suppress(ApiError, Unreachable):  # A refusal takes as long as an answer.
                await self._kube_apiserver.request(
                    "GET", "/livez", params={"exclude": "etcd"}, timeout=_PROBE_TIMEOUT_SECONDS
                )
            admission.probe_ended(self._members.count, time.monotonic())
            members = self._members.count
            full = admission.is_full(time.monotonic()) and members >= FEW_MEMBERS
            if full and not was_full:
                log.warning("the server has no CPU to spare beyond its %d members", members)
            was_full = full

    @contextmanager
    def creating(self, obj: Object) -> Iterator[None]:
        """Raise a 429 if this object is a new Member that must wait."""
        namespace, members = obj.metadata.namespace, self._members
        # A member that repeats its request must learn that its Member exists, as that may have slices.
        if not isinstance(obj, Member) or members.get(namespace, obj.metadata.name):
            yield
            return
        applicant = Applicant(namespace, members.count_in(namespace), members.count, bool(obj.spec.replaces))
        if refusal := self._admission.admit(applicant, time.monotonic()):
            self._refusals[refusal.reason].inc()
            raise errors.too_many_requests(_MESSAGES[refusal.reason], refusal.retry_after_seconds)
        try:
            yield
        finally:
            self._admission.finished(namespace)
