"""Converts what a user writes to plain JSON data, and refuses values that the server would not keep."""

import math
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, TypeVar, cast

import msgspec

from vnodeslice._informer.models import fields_of

# These fields are of the type MicroTime, which the server reads only if it has exactly six decimals.
MICRO_TIME_FIELDS = frozenset({"acquireTime", "eventTime", "lastObservedTime", "pingTime", "renewTime"})

T = TypeVar("T")
_Path = tuple[str | int, ...]


def to_plain(value: object) -> Any:
    """Return a deep copy that consists of dicts and lists, converting any `kubernetes` models."""
    builtins = msgspec.to_builtins(value, builtin_types=[datetime], str_keys=True, enc_hook=_from_other_type)
    return _plain(builtins, (), "")


def copy_of(value: T) -> T:
    """Return a deep copy of data that is known to be plain, such as an answer of the server."""
    return cast(T, msgspec.to_builtins(value))


def _from_other_type(value: object) -> Any:
    if isinstance(value, datetime):  # msgspec does not take a subclass.
        return datetime.combine(value.date(), value.timetz())
    if isinstance(value, msgspec.Raw):
        return msgspec.json.decode(value)
    if not hasattr(value, "to_dict"):
        raise TypeError(f"{value!r} cannot be written as JSON")
    return fields_of(value)


def _plain(value: Any, path: _Path, field: str) -> Any:
    """Loops are used because a comprehension would halve the depth that the recursion can reach."""
    if isinstance(value, dict):
        fields = {}
        for key, item in value.items():
            name = key if type(key) is str and key.isascii() else _plain(key, path, "")
            if not isinstance(name, str):
                raise TypeError(f"{_describe(path)} has the key {key!r}, but a key must be a string")
            if type(item) is str and item.isascii():
                fields[name] = item
                continue
            # The value of a JSON patch's operation goes to the field that its path names.
            target = str(value.get("path")).rpartition("/")[2] if name == "value" and "op" in value else name
            fields[name] = _plain(item, (*path, name), target)
        return fields
    if isinstance(value, list | tuple):
        items = []
        for index, item in enumerate(value):
            items.append(_plain(item, (*path, index), field))
        return items
    if isinstance(value, datetime):
        return _format_time(value, micro=field in MICRO_TIME_FIELDS)
    if problem := _problem(value):
        raise ValueError(f"{_describe(path)} cannot be written: {problem}")
    return value


def _format_time(time: datetime, *, micro: bool) -> str:
    if (time.utcoffset() or timedelta()) % timedelta(minutes=1):  # RFC 3339 has no seconds in an offset.
        time = time.astimezone(UTC)
    return time.isoformat(timespec="microseconds" if micro else "auto").replace("+00:00", "Z")


def _problem(value: object) -> str:
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            return f"it holds the lone surrogate {value[error.start]!r}, which is not valid in UTF-8"
    if isinstance(value, float) and not math.isfinite(value):
        return f"JSON has no number {value}"
    if isinstance(value, int) and not _server_keeps(value):
        return "the server would round this integer, as it is outside int64, so write it as a string"
    return ""


def _server_keeps(number: int) -> bool:
    """The server holds an integer beyond int64 as a float, and may send that float as an integer."""
    if -(2**63) <= number < 2**63:
        return True
    return abs(number) <= sys.float_info.max and Decimal(repr(float(number))) == number


def _describe(path: _Path) -> str:
    return "the value at " + "".join(f"[{part!r}]" for part in path) if path else "the value"
