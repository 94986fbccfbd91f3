"""One running list: the items that it has collected aside, and how they are compared with the cache."""

import math
from dataclasses import dataclass, field
from enum import Enum

from vnodeslice._informer.cache import Cache, Entry, Segment, number_of


class Purpose(Enum):
    RELIST = "relist"
    FILL = "fill"
    AUDIT = "audit"


@dataclass(eq=False)
class Listing:
    purpose: Purpose
    # The read covers these segments. Each value is the segment's grant number when the read began.
    grants: dict[Segment, int]
    newest: int = -1  # The store had seen this version when the list began, or when the watch was lost.
    began: float = -math.inf
    received: int = 0  # This counts the items so far, other members' included.
    items: dict[str, Entry] = field(default_factory=dict)
    # These are the tombstones: the latest version of each key that the watch has shown during the list.
    watched: dict[str, int] = field(default_factory=dict)
    moved: dict[str, None] = field(default_factory=dict)  # These cached keys were listed with another hash.

    def collect(self, cache: Cache, item: Entry) -> None:
        """Keep an item aside, so that nobody sees half a list. Other members' items are dropped."""
        old = cache.entries.get(item.key)
        if old is not None and old.point != item.point and old.uid == item.uid:
            self.moved[item.key] = None
        if cache.segments.at(item.point) not in self.grants:
            return
        if old is not None and (old.version, old.uid, old.point) == (item.version, item.uid, item.point):
            item = old
        else:
            item.json = b"" if self.purpose is Purpose.AUDIT else bytes(item.json)
        self.items[item.key] = item

    def by_segment(self, cache: Cache) -> dict[Segment, list[Entry]]:
        """Group the items, leaving out the segments that have been dropped since the list began."""
        at = cache.segments.at
        listed: dict[Segment, list[Entry]] = {
            each: [] for each in self.grants if at(each.range.start) is each
        }
        for item in self.items.values():
            if (segment := at(item.point)) in listed:
                listed[segment].append(item)
        return listed

    def is_known(self, cache: Cache, item: Entry) -> bool:
        """A list must not bring back an object that the watch has since deleted or replaced."""
        cached, version = cache.entries.get(item.key), number_of(item.version)
        if cached is not None and number_of(cached.version) >= version:
            return True
        return self.watched.get(item.key, -1) >= version

    def merge(self, cache: Cache, segment: Segment, items: list[Entry], version: int) -> None:
        # No watch runs during a relist, so a relist is right even if versions went back after a restore.
        replace = self.purpose is Purpose.RELIST
        keys = {item.key for item in items}
        for key, entry in list(segment.entries.items()):
            if key not in keys and (replace or number_of(entry.version) <= version):
                cache.remove(entry, moved=key in self.moved)
        for item in items:
            if item is not cache.entries.get(item.key) and (replace or not self.is_known(cache, item)):
                initial = segment.listed_version < 0 and item.key not in segment.missed
                cache.put(segment, item, low_priority=initial)
