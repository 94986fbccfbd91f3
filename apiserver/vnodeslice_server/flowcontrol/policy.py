"""The cluster's FlowSchemas and levels, as they are in force in this replica."""

import logging
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, TypeVar

import msgspec

from vnodeslice_server.endpoints.call import RequestInfo, User
from vnodeslice_server.flowcontrol import borrowing
from vnodeslice_server.flowcontrol.borrowing import Claim
from vnodeslice_server.flowcontrol.levels import CATCH_ALL, EXEMPT, LevelConfiguration
from vnodeslice_server.flowcontrol.queues import Level
from vnodeslice_server.flowcontrol.schemas import FlowSchema, for_group

log = logging.getLogger(__name__)
T = TypeVar("T", FlowSchema, LevelConfiguration)
Json = dict[str, Any]

_MAX_CLASSIFIED = 256
_BUILT_IN_SCHEMAS = (for_group("system:masters", "exempt", 1), for_group("*", "catch-all", 10_000))


class Policy:
    def __init__(self, total_seats: int, now: float) -> None:
        self.levels: dict[str, Level] = {}
        self.routes: list[tuple[FlowSchema, Level]] = []
        """In the order of matching."""
        self._total_seats = total_seats
        self.configure([], [], now)

    def configure(self, schemas: Iterable[Json], levels: Iterable[Json], now: float) -> None:
        """Requests under way stay with their level, and one that was removed still serves those."""
        configurations = _by_name(LevelConfiguration, (EXEMPT, CATCH_ALL), levels)
        shares = sum(configuration.shares for configuration in configurations.values())
        before = [(level.configuration, level.bounds) for level in self.levels.values()]
        self.levels = {
            name: self.levels.get(name) or Level(configuration, now)
            for name, configuration in sorted(configurations.items())
        }
        for name, level in self.levels.items():
            level.configuration = configurations[name]
            level.bounds = level.configuration.bounds(self._total_seats, shares)
        if before != [(level.configuration, level.bounds) for level in self.levels.values()]:
            for level in self.levels.values():  # lending starts again with the next period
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

    def classify(self, user: User, info: RequestInfo) -> tuple[FlowSchema, Level]:
        return self._classified(
            user.name, user.groups, info._replace(name="", path="") if info.resource else info
        )

    def _classify(self, name: str, groups: tuple[str, ...], info: RequestInfo) -> tuple[FlowSchema, Level]:
        user = User(name, groups)
        for route in self.routes:
            if route[0].matches(user, info):
                return route
        return _BUILT_IN_SCHEMAS[-1], self.levels[CATCH_ALL.metadata.name]

    def end_period(self, now: float) -> None:
        """Share the seats out anew, by the demand since the last call."""
        levels = self.levels.values()
        for level in levels:
            level.demand.end_period(now)
        claims = [
            Claim(level.bounds, level.demand.peak, level.demand.smoothed, level.configuration.exempt)
            for level in levels
        ]
        for level, limit in zip(levels, borrowing.limits(claims), strict=True):
            level.set_limit(limit, now)


def _by_name(kind: type[T], built_in: Iterable[T], objects: Iterable[Json]) -> dict[str, T]:
    found = {each.metadata.name: each for each in built_in}
    for obj in objects:
        try:
            parsed = msgspec.convert(_without_nulls(obj), kind)
        except msgspec.ValidationError as error:
            log.warning("ignoring the %s %r: %s", kind.__name__, obj["metadata"].get("name"), error)
        else:
            found[parsed.metadata.name] = parsed
    return found


def _without_nulls(value: Any) -> Any:
    """Go writes some absent lists as null."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value
