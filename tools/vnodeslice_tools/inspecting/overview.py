"""One ring as its watches show it, summed up. Pure."""

import heapq
import itertools
from collections import Counter
from typing import Any, NamedTuple

from vnodeslice_tools.shipped import Manifest

EVENTS_SHOWN = 8


class Piece(NamedTuple):
    """What is kept of a slice, of which there may be 65,536. Members go by their uids."""

    phase: str
    owner: str
    target: str


MISSING = Piece("Pending", "", "")


class Overview:
    def __init__(self, namespace: str, name: str) -> None:
        self.namespace, self.name = namespace, name
        self.ring: Manifest | None = None
        self.members: dict[str, Manifest] = {}  # by uid
        self.numbers: dict[str, int] = {}
        """By uid. A member keeps its number, so that its letter and colour stay while others come and go."""
        self._free_numbers: list[int] = []
        self._pieces: dict[int, Piece] = {}
        self._events: dict[str, Manifest] = {}

    def note(self, plural: str, item: Manifest, *, gone: bool = False) -> None:
        uid = item["metadata"]["uid"]
        if plural == "rings":
            self.ring = None if gone else item
        elif plural == "members":
            self._note_member(uid, None if gone else item)
        elif plural == "events":
            self._events[uid] = item
            if gone:
                del self._events[uid]
        elif gone:
            self._pieces.pop(item["spec"]["index"], None)
        else:
            status = item["status"]
            owner, target = (status.get(role, {}).get("uid", "") for role in ("owner", "target"))
            self._pieces[item["spec"]["index"]] = Piece(status["phase"], owner, target)

    def pieces(self) -> list[Piece]:
        """In the order of their ranges. One whose owner has vanished counts as Pending."""
        count = self.ring["spec"]["slices"] if self.ring else 0
        found = (self._pieces.get(index, MISSING) for index in range(count))
        return [piece if piece.owner in self.members else MISSING for piece in found]

    def member_rows(self, pieces: list[Piece]) -> list[dict[str, Any]]:
        owned = Counter(piece.owner for piece in pieces)
        arriving = Counter(piece.target for piece in pieces)
        departing = Counter(piece.owner for piece in pieces if piece.phase != "Active")
        rows = []
        for uid in sorted(self.members, key=self.numbers.__getitem__):
            member = self.members[uid]
            load = member["status"].get("load")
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
                }
            )
        return rows

    def event_rows(self) -> list[dict[str, str]]:
        """The latest, oldest first. Those of an earlier Ring of this name are left out."""
        uid = self.ring["metadata"]["uid"] if self.ring else None
        ours = (event for event in self._events.values() if event["involvedObject"].get("uid") == uid)
        latest = sorted(ours, key=lambda event: (_time_of(event), event["metadata"]["name"]))[-EVENTS_SHOWN:]
        return [
            {"time": _time_of(event), **{name: event.get(name, "") for name in ("type", "reason", "message")}}
            for event in latest
        ]

    def report(self) -> dict[str, Any]:
        """For `-o json`. Neighbouring slices in the same state are one item of `ranges`."""
        pieces, ranges, first = self.pieces(), [], 0
        names = {uid: member["metadata"]["name"] for uid, member in self.members.items()}
        for (phase, owner, target), run in itertools.groupby(pieces):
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
            "members": self.member_rows(pieces),
            "ranges": ranges,
            "events": self.event_rows(),
        }

    def _note_member(self, uid: str, member: Manifest | None) -> None:
        if member is not None:
            self.members[uid] = member
            if uid not in self.numbers:
                free = self._free_numbers
                self.numbers[uid] = heapq.heappop(free) if free else len(self.numbers)
        elif uid in self.members:
            del self.members[uid]
            heapq.heappush(self._free_numbers, self.numbers.pop(uid))


def _time_of(event: Manifest) -> str:
    return str(event.get("lastTimestamp") or event.get("eventTime") or event["metadata"]["creationTimestamp"])
