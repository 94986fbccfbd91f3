"""A model of kube-apiserver's store of the objects that members work on."""

from typing import NamedTuple

from vnodeslice._api.hashing import hash_key
from vnodeslice._informer.cache import Entry


class Stored(NamedTuple):
    key: str
    uid: str
    version: int
    point: int
    deleted: bool = False

    def entry(self):
        return Entry(self.key, self.uid, self.version, self.point, "", b"")


class Objects:
    def __init__(self, keys):
        self.points = {key: hash_key("Name", key) for key in keys}
        self.present = {}
        self.log = []
        """The change that made version n + 1 is at index n."""
        self.streams = []
        for key in keys:
            self.change(key)

    @property
    def version(self):
        return len(self.log)

    def change(self, key, *, delete=False):
        """Create, update or delete, and return the new version."""
        old, version = self.present.pop(key, None), self.version + 1
        stored = Stored(key, old.uid if old else f"uid-{version}", version, self.points[key], delete)
        if not delete:
            self.present[key] = stored
        self.log.append(stored)
        self.streams = [stream for stream in self.streams if stream.open]
        for stream in self.streams:
            stream.notify()
        return version
