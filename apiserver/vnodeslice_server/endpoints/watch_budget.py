"""Counts this replica's watches against their budget. This module does no I/O."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from starlette.types import Scope

from vnodeslice._api.kinds import Member
from vnodeslice_server.endpoints.request_context import Call
from vnodeslice_server.machinery.errors import ResourceOrKind
from vnodeslice_server.registry.budgets import Budget
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.registry.slices import MEMBER_FIELD, SLICES
from vnodeslice_server.storage.cache import CacheView
from vnodeslice_server.storage.entries import CacheEvent, Selection

WATCHES_PER_MEMBER = 2
"""A Member's place includes this many watches on itself or its slices, so no other watch can starve it."""
_RETRY_SECONDS = 1
_MEMBER_FIELDS = {MEMBERS.stored.plural: "metadata.name", SLICES.stored.plural: MEMBER_FIELD}
_BYTES_PER_WATCH = 64 << 10
_BYTES_PER_HEADER, _HEADER_COPIES = 300, 3
_BYTES_PER_QUERY_BYTE = 30
"""A parsed selector holds a string and a place in a set for each value, which may be only two letters."""


class _Owner(NamedTuple):
    namespace: str
    user: str
    member: str
    """The name of the Member that the watch selects, or "" if it selects none."""


@dataclass(slots=True)
class _Watches:
    ends: dict[Callable[[], None], None] = field(default_factory=dict)
    weight: int = 0
    charged: int = 0


class WatchBudget:
    """A cache observer, because a watch is included in a Member's place only while that Member exists."""

    def __init__(self, cache: CacheView, budget: Budget) -> None:
        self._cache, self._budget = cache, budget
        self._open: dict[_Owner, _Watches] = {}

    @contextmanager
    def admit(self, scope: Scope, selection: Selection[Any], end: Callable[[], None]) -> Iterator[None]:
        """Raise a 429 if the watch does not fit. `end` is called if it stops fitting."""
        call, weight = Call.of(scope), _weight(scope)
        owner = _Owner(selection.namespace, call.user.name, _selected_member(selection))
        watches = self._open.get(owner) or _Watches()
        requested = self._charge(owner, watches.weight + weight) - watches.charged
        resource = ResourceOrKind(call.info.group, call.info.resource)
        self._budget.require(owner.namespace, requested, resource, "", retry_after=_RETRY_SECONDS)
        self._open[owner], watches.ends[end] = watches, None
        self._recharge(owner, weight)
        try:
            yield
        finally:
            del watches.ends[end]
            self._recharge(owner, -weight)
            if not watches.ends:
                del self._open[owner]

    def observe(self, event: CacheEvent[Any]) -> None:
        entry = event.after or event.before
        if entry and isinstance(entry.obj, Member):
            meta = entry.obj.metadata
            self._member_changed(_Owner(meta.namespace, entry.obj.status.registered_by, meta.name))

    def restart(self, now: float) -> None:
        """A relist closes every watch, and each then returns what it was charged."""

    def _member_changed(self, owner: _Owner) -> None:
        if (
            owner in self._open
            and self._recharge(owner, 0) > 0
            and self._budget.exceeded_by(owner.namespace, 0)
        ):
            for end in self._open[owner].ends:
                end()

    def _recharge(self, owner: _Owner, added_weight: int) -> int:
        watches = self._open[owner]
        watches.weight += added_weight
        change = self._charge(owner, watches.weight) - watches.charged
        watches.charged += change
        self._budget.add(owner.namespace, change)
        return change

    def _charge(self, owner: _Owner, weight: int) -> int:
        member = self._cache[MEMBERS.stored].get(owner.namespace, owner.member) if owner.member else None
        included = WATCHES_PER_MEMBER if member and member.obj.status.registered_by == owner.user else 0
        return max(0, weight - included)


def _selected_member(selection: Selection[Any]) -> str:
    term = selection.index_term()
    return term[1] if term and term[0] == _MEMBER_FIELDS.get(selection.kind.plural) else ""


def _weight(scope: Scope) -> int:
    """A watch keeps its request in memory, so one with long selectors or headers counts as several."""
    headers = sum(_BYTES_PER_HEADER + _HEADER_COPIES * len(name + value) for name, value in scope["headers"])
    return 1 + (headers + _BYTES_PER_QUERY_BYTE * len(scope["query_string"])) // _BYTES_PER_WATCH
