"""The events of one object that kopf has yet to process, and which of them its change handlers may trust."""

from dataclasses import dataclass
from typing import Any, Literal

Object = dict[str, Any]
EventType = Literal["ADDED", "MODIFIED", "DELETED"] | None
"""These are kopf's types. None stands for an object that existed before this replica saw it."""

MAX_EVENTS = 256


def version_of(body: Object) -> int:
    """Return the resourceVersion, or 0 if it is not a number and so has no order."""
    version = body["metadata"].get("resourceVersion", "")
    return int(version) if version.isdecimal() else 0


@dataclass(frozen=True, slots=True)
class RawEvent:
    type: EventType
    body: Object
    interrupted: bool = False


class Backlog:
    """kopf keeps a handler's progress on the object, so an event from before its patch would repeat it."""

    __slots__ = ("_events", "_patched", "_received")

    def __init__(self) -> None:
        self._events: list[RawEvent] = []
        self._patched = 0  # An event with a lower version does not show the latest patch.
        self._received = 0

    def __len__(self) -> int:
        return len(self._events)

    @property
    def first(self) -> RawEvent:
        return self._events[0]

    @property
    def ends_in_deletion(self) -> bool:
        return bool(self._events) and self._events[-1].type == "DELETED"

    def add(self, type: EventType, body: Object) -> None:
        version = version_of(body)
        if version < self._received:  # The cluster's etcd was restored, so the patch may never show.
            self._patched = 0
        self._received = version
        self._events.append(RawEvent(type, body))
        if len(self._events) > MAX_EVENTS:
            del self._events[1]  # The first event tells kopf whether to resume the object.

    def replay(self, cached: Object) -> None:
        """Process the cached object again, unless an event is waiting or is sure to come."""
        if not self._events and not self._predates_patch(cached):
            self._events.append(RawEvent("MODIFIED", cached))

    def take(self) -> tuple[RawEvent, bool]:
        """Return the next event, and whether it is stale."""
        event = self._events.pop(0)
        superseded = event.interrupted and bool(self._events)  # Its patch may have landed after all.
        return event, event.type != "DELETED" and (superseded or self._predates_patch(event.body))

    def put_back(self, event: RawEvent) -> None:
        self._events.insert(0, RawEvent(event.type, event.body, interrupted=True))

    def patched(self, answer: Object) -> None:
        """Note the server's answer to a patch that the processing of an event has made."""
        metadata = answer["metadata"]
        # Removing the last finalizer makes no new version, and the old one still shows the finalizer.
        gone = bool(metadata.get("deletionTimestamp")) and not metadata.get("finalizers")
        self._patched = max(self._patched, version_of(answer) + gone)

    def clear(self) -> None:
        self._events.clear()

    def _predates_patch(self, body: Object) -> bool:
        return 0 < version_of(body) < self._patched
