"""Everything that a member knows about one key, to answer the question why it is not being reconciled."""

import math
from typing import Any, Protocol

from vnodeslice._api.hashing import ShardBy, format_bound
from vnodeslice._api.ranges import point_of
from vnodeslice._arguments import object_key
from vnodeslice._informer.cache import NOWHERE
from vnodeslice._informer.factory import InformerFactory
from vnodeslice._informer.group import InformerGroup
from vnodeslice._informer.shared import SharedInformer
from vnodeslice._kube.errors import printable
from vnodeslice._membership.reported_queue import QueueStatus
from vnodeslice._membership.state_machine import MemberStateMachine


class _Caches(Protocol):
    primary: InformerGroup

    def point(self, key: str) -> int | None: ...


class ControllerStatus(Protocol):
    name: str

    @property
    def queue(self) -> QueueStatus: ...

    @property
    def caches(self) -> _Caches: ...


def key_page(
    machine: MemberStateMachine,
    informers: InformerFactory,
    controllers: list[ControllerStatus],
    key: str,
    waiting: str,
    now: float,
) -> dict[str, Any]:
    gate, observed = machine.gate, machine.slices.observed
    key, point = _locate(machine.slices.spec.shard_by, controllers, key)
    name = next((name for name, each in observed.items() if each.range.start <= point < each.range.end), None)
    ownership = gate.ownerships.at(point)
    refusal = gate.refusal(point, now)
    return {
        "key": key,
        "hash": None if point == NOWHERE else format_bound(point),
        "member": {
            "name": machine.member.name,
            "registered": machine.registered,
            "leaving": machine.leaving,
            "deadlineSeconds": round(max(0.0, gate.lease.deadline - now), 3),
            "waiting": waiting,
        },
        "slice": name
        and {
            "name": name,
            "phase": observed[name].phase,
            "epoch": observed[name].epoch,
            "role": "owner" if observed[name].owned else "target" if observed[name].targeted else "none",
        },
        "gate": {
            "open": not refusal,
            "stage": ownership and ownership.stage.value,
            "token": ownership and ownership.epoch,
            "reason": refusal,
        },
        "barrier": [_barrier(informer, point) for informer in informers],
        "controllers": [_controller(controller, key, point, now) for controller in controllers],
    }


def as_text(page: dict[str, Any]) -> str:
    """Render the page with one line for each part, leaving out empty values."""
    lines = []
    for title, content in page.items():
        for part in content if isinstance(content, list) else [content]:
            text = str(part or "none")
            if isinstance(part, dict):
                text = ", ".join(
                    f"{name}: {value}" for name, value in part.items() if value not in (None, "")
                )
            lines.append(f"{title:<12} {printable(text)}")
    return "\n".join(lines)


def _locate(shard_by: ShardBy, controllers: list[ControllerStatus], key: str) -> tuple[str, int]:
    """On a ring sharded by UID, a key may be given as its uid or, if it is cached, as its name."""
    if shard_by == "Name":
        key = object_key(key)
    if shard_by != "UID":
        return key, point_of(shard_by, key)
    if "/" in key:
        points = (controller.caches.point(key) for controller in controllers)
        return key, next((point for point in points if point is not None), NOWHERE)
    point = point_of(shard_by, key)
    segments = (each.store.cache.segments.at(point) for c in controllers for each in c.caches.primary)
    names = (e.key for segment in segments if segment for e in segment.entries.values() if e.uid == key)
    return next(names, key), point


def _barrier(informer: SharedInformer, point: int) -> dict[str, Any]:
    store = informer.store
    segment = store.cache.segments.at(point if store.sharded else 0)
    return {
        "resource": informer.resource.name,
        "warm": segment is not None and store.is_warm(segment.range),
        "fresh": segment is not None and store.is_fresh(segment.range),
        "error": informer.reflector.warning.text if informer.reflector is not None else "",
    }


def _controller(controller: ControllerStatus, key: str, point: int, now: float) -> dict[str, Any]:
    item = controller.queue.find(key, point)
    due = item.due if item else math.inf
    return {
        "name": controller.name,
        "cached": controller.caches.primary.entry(key) is not None,
        "queueDepth": controller.queue.depth,
        "state": item.state if item else "idle",
        "dueSeconds": round(max(0.0, due - now), 3) if due < math.inf else None,
        "failures": item.failures if item else 0,
        "lastError": item.error if item else "",
    }
