"""A member's latest writes, kept to notice a key that writes in a loop. It is told the time."""

import math
from collections import OrderedDict
from dataclasses import dataclass

from vnodeslice._controller.backend import ObjectId

MAX_OBJECTS = 4096
LOOP_WRITES = 20
LOOP_SECONDS = 3.0
_WARN_AGAIN_SECONDS = 60.0


@dataclass(slots=True)
class _Writes:
    version: str = ""
    since: float = -math.inf
    count: int = 0
    warned_at: float = -math.inf


class WriteLog:
    def __init__(self) -> None:
        self._objects: OrderedDict[tuple[str, ObjectId], _Writes] = OrderedDict()

    def has_written(self, key: str, target: ObjectId) -> bool:
        return (key, target) in self._objects

    def note(self, key: str, target: ObjectId, version: str, now: float, *, based_on: str = "") -> str:
        """Return a warning, or "". A write that leaves the version as it was cannot cause a loop.

        `based_on` is the version that the write demanded, which may be another writer's.
        """
        writes = self._objects.setdefault((key, target), _Writes())
        self._objects.move_to_end((key, target))
        if len(self._objects) > MAX_OBJECTS:
            self._objects.popitem(last=False)
        if now - writes.since > LOOP_SECONDS:
            writes.since, writes.count = now, 0
        writes.count += version != (based_on or writes.version)
        writes.version = version
        if writes.count < LOOP_WRITES or now - writes.warned_at < _WARN_AGAIN_SECONDS:
            return ""
        writes.warned_at = now
        return f"The work on {key!r} has changed {target} {writes.count} times within {LOOP_SECONDS:.0f} s. "


def likely_cause(target: ObjectId, *, own_object: bool) -> str:
    if not target.name:
        return "Each reconcile probably creates another with generateName. Give children fixed names"
    if own_object:
        return (
            "Unless its inputs really change that fast, each write starts the next reconcile, because it "
            "holds a value that always differs, such as the time, or sets a field back and forth. Write only "
            "the final state, or pass predicate=generation_changed"
        )
    return (
        "Either each write holds a value that always differs, such as the time, or another key or controller "
        "keeps undoing it. Two controllers that apply to one object each need their own field_manager="
    )
