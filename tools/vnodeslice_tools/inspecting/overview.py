"""Summarizes one ring from watch events. This module does no I/O."""

import heapq
import itertools
from collections import Counter
from typing import Any, NamedTuple

from vnodeslice._api.kinds import MemberHealth, slice_name
from vnodeslice_tools.health import health_of
from vnodeslice_tools.shipped import Manifest

EVENTS_SHOWN = 8


class SliceSummary(NamedTuple):
    """Only these fields are kept, since a ring may have 65,536 slices. Members are identified by uid."""

    phase: str
    owner: str
    target: str
    epoch: int = 0
    crash_loop: str = ""
    unopened: bool = False


MISSING = SliceSummary("Pending", "", "")


class Overview:
    def __init__(self, namespace: str, name: str) -> None:
        self.namespace, self.name = namespace, name
        self.ring: Manifest | None = None
        self.members: dict[str, Manifest] = {}  # by uid
        self.numbers: dict[str, int] = {}
        """A stable number for each member's uid, so that its letter and colour stay as others come and go."""
        self._free_numbers: list[int] = []
        self._health: dict[str, MemberHealth] = {}
        self._vslices: dict[int, SliceSummary] = {}
        self._events: dict[str, Manifest] = {}

    def observe(self, plural: str, item: Manifest, *, deleted: bool = False) -> None:
        uid = item["metadata"]["uid"]
        if plural == "rings":
            self.ring = None if deleted else item
        elif plural == "members":
            self._observe_member(uid, None if deleted else item)
        elif plural == "events":
            self._events[uid] = item
            if deleted:
                del self._events[uid]
        elif deleted:
            self._vslices.pop(item["spec"]["index"], None)
        else:
            status = item["status"]
            owner, target = (status.get(role, {}).get("uid", "") for role in ("owner", "target"))
            self._vslices[item["spec"]["index"]] = SliceSummary(
                status["phase"],
                owner,
                target,
                status.get("epoch", 0),
                status.get("crashLoop", {}).get("state", ""),
            )

    def vslices(self) -> list[SliceSummary]:
        """Return the slices in hash order. A slice whose owner no longer exists counts as Pending."""
        count = self.ring["spec"]["slices"] if self.ring else 0
        unopened = {
            (uid, each.slice, each.epoch) for uid, health in self._health.items() for each in health.unopened
        }
        vslices = []
        for index in range(count):
            vslice = self._vslices.get(index, MISSING)
            if vslice.owner not in self.members:
                vslice = MISSING._replace(crash_loop=vslice.crash_loop) if vslice.crash_loop else MISSING
            elif self._health[vslice.owner].stalled or (
                unopened and (vslice.owner, slice_name(self.name, index), vslice.epoch) in unopened
            ):
                vslice = vslice._replace(unopened=True)
            vslices.append(vslice)
        return vslices

    def member_rows(self, vslices: list[SliceSummary]) -> list[dict[str, Any]]:
        owned = Counter(vslice.owner for vslice in vslices)
        arriving = Counter(vslice.target for vslice in vslices)
        departing = Counter(vslice.owner for vslice in vslices if vslice.phase != "Active")
        unopened = Counter(vslice.owner for vslice in vslices if vslice.unopened)
        rows = []
        for uid in sorted(self.members, key=self.numbers.__getitem__):
            member = self.members[uid]
            load, health = member["status"].get("load"), self._health[uid]
            unlisted = max(0, health.unopened_count - len(health.unopened))
            rows.append(
                {
                    "name": member["metadata"]["name"],
                    "uid": uid,
                    "identity": member["spec"]["identity"],
                    "phase": member["status"]["phase"],
                    "weight": member["spec"]["weight"],
                    "slices": owned[uid],
                    "arriving": arriving[uid],
                    "departing": departing[uid],
                    "load": None if load is None else load.get("cost", 0.0),
                    "objects": None if load is None else load.get("objects", 0),
                    "unopened": min(owned[uid], unopened[uid] + unlisted),
                    "failing": health.failing_count,
                    "queued": health.queued,
                    "health": member["status"].get("health"),
                }
            )
        return rows

    def event_rows(self) -> list[dict[str, str]]:
        """Return the latest Events, oldest first, without those of an earlier Ring with the same name."""
        uid = self.ring["metadata"]["uid"] if self.ring else None
        ours = (event for event in self._events.values() if event["involvedObject"].get("uid") == uid)
        latest = sorted(ours, key=lambda event: (_time_of(event), event["metadata"]["name"]))[-EVENTS_SHOWN:]
        return [
            {"time": _time_of(event), **{name: event.get(name, "") for name in ("type", "reason", "message")}}
            for event in latest
        ]

    def report(self) -> dict[str, Any]:
        """Return the output of `-o json`. Adjacent slices in the same state form one item of `ranges`."""
        vslices, ranges, first = self.vslices(), [], 0
        names = {uid: member["metadata"]["name"] for uid, member in self.members.items()}
        for (phase, owner, target), run in itertools.groupby(vslices, key=lambda vslice: vslice[:3]):
            last = first + len(list(run)) - 1
            holders = {"owner": names.get(owner), "target": names.get(target)}
            ranges.append({"firstSlice": first, "lastSlice": last, "phase": phase, **holders})
            first = last + 1
        ring = self.ring or {}
        return {
            "namespace": self.namespace,
            "ring": self.name,
            "spec": ring.get("spec"),
            "conditions": ring.get("status", {}).get("conditions", []),
            "members": self.member_rows(vslices),
            "ranges": ranges,
            "crashLoops": [
                {"slice": slice_name(self.name, index), "state": vslice.crash_loop}
                for index, vslice in enumerate(vslices)
                if vslice.crash_loop
            ],
            "events": self.event_rows(),
        }

    def _observe_member(self, uid: str, member: Manifest | None) -> None:
        if member is not None:
            self.members[uid], self._health[uid] = member, health_of(member)
            if uid not in self.numbers:
                free = self._free_numbers
                self.numbers[uid] = heapq.heappop(free) if free else len(self.numbers)
        elif uid in self.members:
            del self.members[uid], self._health[uid]
            heapq.heappush(self._free_numbers, self.numbers.pop(uid))


def _time_of(event: Manifest) -> str:
    return str(event.get("lastTimestamp") or event.get("eventTime") or event["metadata"]["creationTimestamp"])
