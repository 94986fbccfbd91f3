"""All that a member knows of one key: the answer to "why is this not reconciled?"."""

import math
from typing import Any

from vnodeslice._api.hashing import format_bound
from vnodeslice._arguments import object_key
from vnodeslice._core.cache import NOWHERE
from vnodeslice._core.queue import Work
from vnodeslice._core.ranges import point_of
from vnodeslice._dispatcher import Dispatcher
from vnodeslice._informer import Feed
from vnodeslice._kube.errors import printable
from vnodeslice._runtime import Runtime


def explain(runtime: Runtime, dispatchers: list[Dispatcher], key: str, now: float) -> dict[str, Any]:
    membership, gate = runtime.membership, runtime.gate
    key, point = _locate(runtime, dispatchers, key)
    shown = next(
        ((name, v) for name, v in membership.shown.items() if v.range.start <= point < v.range.end), None
    )
    tenure = gate.tenures.at(point)
    refusal = gate.refusal(point, now)
    return {
        "key": key,
        "hash": None if point == NOWHERE else format_bound(point),
        "member": {
            "name": runtime.name,
            "registered": bool(membership.uid),
            "leaving": membership.leaving,
            "deadlineSeconds": round(max(0.0, gate.lease.deadline - now), 3),
            "waiting": runtime.waiting.text,
        },
        "slice": shown
        and {
            "name": shown[0],
            "phase": shown[1].phase,
            "epoch": shown[1].epoch,
            "role": "owner" if shown[1].owned else "target" if shown[1].targeted else "none",
        },
        "gate": {
            "open": not refusal,
            "stage": tenure and tenure.stage.value,
            "token": tenure and tenure.epoch,
            "reason": refusal,
        },
        "barrier": [_barrier(feed, point) for feed in runtime.feeds],
        "controllers": [
            {
                "name": dispatcher.name,
                "cached": key in dispatcher.feed.store.cache.entries,
                "queueDepth": dispatcher.queue.depth,
                **_queue_state(dispatcher.queue.find(key, point), now),
            }
            for dispatcher in dispatchers
        ],
    }


def as_text(page: dict[str, Any]) -> str:
    """One line for each part, with what is empty left out."""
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


def _locate(runtime: Runtime, dispatchers: list[Dispatcher], key: str) -> tuple[str, int]:
    """On a ring sharded by UID, a key may be given as its uid or, if it is cached, as its name."""
    shard_by = runtime.membership.spec.shard_by
    if shard_by == "Name":
        key = object_key(key)
    if shard_by != "UID":
        return key, point_of(shard_by, key)
    if "/" in key:
        points = (dispatcher.point(key) for dispatcher in dispatchers)
        return key, next((point for point in points if point is not None), NOWHERE)
    point = point_of(shard_by, key)
    segments = (dispatcher.feed.store.cache.segments.at(point) for dispatcher in dispatchers)
    names = (e.key for segment in segments if segment for e in segment.entries.values() if e.uid == key)
    return next(names, key), point


def _barrier(feed: Feed, point: int) -> dict[str, Any]:
    store = feed.store
    segment = store.cache.segments.at(point if store.sharded else 0)
    return {
        "resource": feed.resource.name,
        "warm": segment is not None and store.is_warm(segment.range),
        "fresh": segment is not None and store.is_fresh(segment.range),
        "error": feed.reflector.trouble.text if feed.reflector is not None else "",
    }


def _queue_state(work: Work | None, now: float) -> dict[str, Any]:
    state = "idle"
    if work is not None and work.hold is not None:
        state = "running"
    elif work is not None and work.lane is not None:
        state = "queued"
    elif work is not None and work.due < math.inf:
        state = "retrying" if work.failures else "delayed"
    elif work is not None and work.error:
        state = "failed"
    return {
        "state": state,
        "dueSeconds": round(max(0.0, work.due - now), 3) if work and work.due < math.inf else None,
        "failures": work.failures if work else 0,
        "lastError": work.error if work else "",
    }
