"""Builds the columns and cells of the Table form, which `kubectl get` prints."""

import time
from datetime import datetime
from typing import Any

from vnodeslice_server.registry.strategy import Column, Strategy
from vnodeslice_server.storage.cache import CacheView
from vnodeslice_server.storage.records import ObjectT

_NAME = Column("Name", "Unique within the namespace.")
_AGE = Column("Age", "The time since it was created.")

_MINUTE, _HOUR, _DAY, _YEAR = 60, 3_600, 86_400, 365 * 86_400
_UNITS = {1: "s", _MINUTE: "m", _HOUR: "h", _DAY: "d", _YEAR: "y"}
# Each row has an age limit, the unit below that limit, and a finer unit or 0. These are kubectl's steps.
_STEPS = (
    (2 * _MINUTE, 1, 0),
    (10 * _MINUTE, _MINUTE, 1),
    (3 * _HOUR, _MINUTE, 0),
    (8 * _HOUR, _HOUR, _MINUTE),
    (2 * _DAY, _HOUR, 0),
    (8 * _DAY, _DAY, _HOUR),
    (2 * _YEAR, _DAY, 0),
    (8 * _YEAR, _YEAR, _DAY),
)


def column_definitions(strategy: Strategy[Any]) -> list[dict[str, Any]]:
    return [
        {
            "name": column.name,
            "type": column.type,
            "format": "name" if column is _NAME else "",
            "description": column.description,
            "priority": int(column.wide),
        }
        for column in _in_order(strategy, _NAME, list(strategy.columns), _AGE)
    ]


def cells(strategy: Strategy[ObjectT], obj: ObjectT, cache: CacheView) -> list[Any]:
    created = obj.metadata.creation_timestamp
    since = age(time.time() - datetime.fromisoformat(created).timestamp()) if created else "<unknown>"
    return _in_order(strategy, obj.metadata.name, strategy.cells(obj, cache), since)


def age(seconds: float) -> str:
    whole = max(0, int(seconds))
    unit, finer = next(((unit, finer) for limit, unit, finer in _STEPS if whole < limit), (_YEAR, 0))
    rest = whole % unit // finer if finer else 0
    return f"{whole // unit}{_UNITS[unit]}" + (f"{rest}{_UNITS[finer]}" if rest else "")


def _in_order(strategy: Strategy[Any], name: Any, own: list[Any], since: Any) -> list[Any]:
    """Age comes after the usual columns and before those of `-o wide`."""
    usual = sum(not column.wide for column in strategy.columns)
    return [name, *own[:usual], since, *own[usual:]]
