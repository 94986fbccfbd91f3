"""What etcd held at each revision, and whether a watch or a read agrees with that. This does no I/O."""

import bisect
import itertools
from collections import Counter, defaultdict
from typing import NamedTuple


class Stored(NamedTuple):
    revision: int
    phase: str | None = None
    owner: str | None = None


class Change(NamedTuple):
    revision: int
    name: str
    before: Stored | None
    after: Stored | None


class Selection(NamedTuple):
    plural: str
    phase: str | None = None

    def matches(self, stored):
        return stored is not None and self.phase in (None, stored.phase)


class EtcdHistory:
    def __init__(self):
        self.revision = 0
        self._current = defaultdict(dict)
        self._changes = defaultdict(list)

    def add(self, plural, name, revision, after):
        assert revision >= self.revision, f"etcd's own watch went back from {self.revision} to {revision}"
        self.revision = revision
        self._changes[plural].append(Change(revision, name, self._current[plural].pop(name, None), after))
        if after is not None:
            self._current[plural][name] = after

    def forget(self, up_to):
        for plural in self._changes:
            self._changes[plural] = self._since(plural, up_to)

    def events(self, selection, after, up_to):
        """Return the events that a watch must send, as (revision, type, name)."""
        kinds = {(False, True): "ADDED", (True, True): "MODIFIED", (True, False): "DELETED"}
        return [
            (change.revision, kind, change.name)
            for change in self._since(selection.plural, after)
            if change.revision <= up_to
            and (kind := kinds.get((selection.matches(change.before), selection.matches(change.after))))
        ]

    def stream_problem(self, selection, after, up_to, seen):
        for expected, got in itertools.zip_longest(self.events(selection, after, up_to), seen):
            if expected != got:
                return f"a watch of {selection} from {after} sent {got}, where etcd has {expected}"
        return None

    def read_problem(self, selection, min_revision, revision, seen):
        """`min_revision` is the newest revision that was known to be committed when the read began."""
        if revision < min_revision:
            return (
                f"a consistent read of {selection} was at {revision}, after {min_revision} had been committed"
            )
        state = self._at(selection.plural, revision)
        expected = {name: stored.revision for name, stored in state.items() if selection.matches(stored)}
        if wrong := expected.items() ^ seen.items():
            return f"a read of {selection} at {revision} and etcd differ in {sorted(wrong)[:4]}"
        return None

    def largest_share(self, after):
        """Return the most slices that any member owned right after a grant, since the revision `after`."""
        counts = Counter(stored.owner for stored in self._at("virtualnodeslices", after).values() if stored)
        largest = 0
        for change in self._since("virtualnodeslices", after):
            old, new = (stored and stored.owner for stored in (change.before, change.after))
            counts[old] -= 1
            counts[new] += 1
            if new and new != old:
                largest = max(largest, counts[new])
        return largest

    def _since(self, plural, revision):
        changes = self._changes[plural]
        return changes[bisect.bisect_right(changes, revision, key=lambda change: change.revision) :]

    def _at(self, plural, revision):
        undone = {change.name: change.before for change in reversed(self._since(plural, revision))}
        return self._current[plural] | undone
