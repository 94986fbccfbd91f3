"""The FlowSchemas and priority levels that this replica currently applies."""

import logging
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, TypeVar

import msgspec

from vnodeslice_server.endpoints.request_context import RequestInfo, User
from vnodeslice_server.flowcontrol import borrowing
from vnodeslice_server.flowcontrol.borrowing import LevelDemand
from vnodeslice_server.flowcontrol.flow_schemas import FlowSchema, for_group
from vnodeslice_server.flowcontrol.priority_levels import CATCH_ALL, EXEMPT, PriorityLevelConfiguration
from vnodeslice_server.flowcontrol.queue_set import QueueSet

log = logging.getLogger(__name__)
T = TypeVar("T", FlowSchema, PriorityLevelConfiguration)
Json = dict[str, Any]

_MAX_CLASSIFIED = 256
_BUILT_IN_SCHEMAS = (for_group("system:masters", "exempt", 1), for_group("*", "catch-all", 10_000))


class Policy:
    def __init__(self, total_seats: int, now: float) -> None:
        self.levels: dict[str, QueueSet] = {}
        self.routes: list[tuple[FlowSchema, QueueSet]] = []
        """Each FlowSchema with its priority level, in order of matching precedence."""
        self._total_seats = total_seats
        self.configure([], [], now)

    def configure(self, schemas: Iterable[Json], levels: Iterable[Json], now: float) -> None:
        """Apply new objects. A request in flight stays with its priority level, even if that was removed."""
        configurations = _by_name(PriorityLevelConfiguration, (EXEMPT, CATCH_ALL), levels)
        shares = sum(configuration.shares for configuration in configurations.values())
        before = [(level.configuration, level.bounds) for level in self.levels.values()]
        self.levels = {
            name: self.levels.get(name) or QueueSet(configuration, now)
            for name, configuration in sorted(configurations.items())
        }
        for name, level in self.levels.items():
            level.configuration = configurations[name]
            level.bounds = level.configuration.bounds(self._total_seats, shares)
        if before != [(level.configuration, level.bounds) for level in self.levels.values()]:
            for level in self.levels.values():  # Borrowing starts again in the next period.
                level.set_limit(level.bounds.nominal, now)
        ordered = sorted(
            _by_name(FlowSchema, _BUILT_IN_SCHEMAS, schemas).values(),
            key=lambda schema: (schema.spec.matching_precedence, schema.metadata.name),
        )
        self.routes = [
            (schema, self.levels[name])
            for schema in ordered
            if (name := schema.spec.priority_level_configuration.name) in self.levels
        ]
        self._classified = lru_cache(_MAX_CLASSIFIED)(self._classify)

    def classify(self, user: User, info: RequestInfo) -> tuple[FlowSchema, QueueSet]:
        return self._classified(
            user.name, user.groups, info._replace(name="", path="") if info.resource else info
        )

    def _classify(self, name: str, groups: tuple[str, ...], info: RequestInfo) -> tuple[FlowSchema, QueueSet]:
        user = User(name, groups)
        for route in self.routes:
            if route[0].matches(user, info):
                return route
        return _BUILT_IN_SCHEMAS[-1], self.levels[CATCH_ALL.metadata.name]

    def end_period(self, now: float) -> None:
        """Reallocate the seats among the priority levels, by their demand since the last call."""
        levels = self.levels.values()
        for level in levels:
            level.demand.end_period(now)
        demands = [
            LevelDemand(level.bounds, level.demand.peak, level.demand.smoothed, level.configuration.exempt)
            for level in levels
        ]
        for level, limit in zip(levels, borrowing.limits(demands), strict=True):
            level.set_limit(limit, now)


def _by_name(kind: type[T], built_in: Iterable[T], objects: Iterable[Json]) -> dict[str, T]:
    found = {each.metadata.name: each for each in built_in}
    for obj in objects:
        try:
            parsed = msgspec.convert(_without_nulls(obj), kind)
        except msgspec.ValidationError as error:
            log.warning("ignoring the invalid %s %r: %s", kind.__name__, obj["metadata"].get("name"), error)
        else:
            found[parsed.metadata.name] = parsed
    return found


def _without_nulls(value: Any) -> Any:
    """Remove null fields, because Go encodes some absent lists as null."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value
