"""Parses counts, sizes, rates and durations. Each parser's ValueError says what it expected."""

import re
from collections.abc import Mapping

_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]{1,2})?"
_GROUPED = re.compile(r"\b[1-9][0-9]{0,2}([,_ ])[0-9]{3}(?:\1[0-9]{3})*(?![0-9,])")
_SECONDS = {"": 1.0, "ms": 1e-3, "s": 1.0, "sec": 1.0, "m": 60.0, "min": 60.0, "h": 3_600.0}
_PER_SECOND = {"": 1.0, **{f"/{unit}": 1 / seconds for unit, seconds in _SECONDS.items() if unit}}
_BYTES = {"": 1.0, "b": 1.0, "k": 1e3, "kb": 1e3, "m": 1e6, "mb": 1e6}
_BYTES |= {"ki": 1 << 10, "kib": 1 << 10, "mi": 1 << 20, "mib": 1 << 20}
_MAX_LENGTH = 64


def count(text: str) -> int:
    return _whole(_read(_ungrouped(text), {"": 1, "k": 1e3}, "a whole number, such as 2000"), "number")


def size(text: str) -> int:
    return _whole(_read(_ungrouped(text), _BYTES, "a size, such as 2048, 2KiB or 1MB"), "number of bytes")


def rate(text: str) -> float:
    return _read(text, _PER_SECOND, "a rate, such as 5, 5/s or 30/min")


def seconds(text: str) -> float:
    parts = re.split(r"(?<=[hms])\s*(?=[0-9])", text[: _MAX_LENGTH + 1].lower())
    if len(parts) > 1 and not parts[-1].rstrip()[-1].isalpha():
        parts = [text]  # "1m30" is ambiguous, so let it fail as a whole
    return sum(_read(part, _SECONDS, "a duration, such as 10, 10s, 500ms or 1m30s") for part in parts)


def whole_seconds(text: str) -> int:
    return _whole(seconds(text), "number of seconds")


def _ungrouped(text: str) -> str:
    return _GROUPED.sub(lambda digits: digits[0].replace(digits[1], ""), " ".join(text.split()))


def _read(text: str, units: Mapping[str, float], expected: str) -> float:
    found = re.fullmatch(rf"\+?({_NUMBER})\s*([a-z/ ]*)", text.strip().lower())
    if len(text) > _MAX_LENGTH or not found or (unit := found[2].replace(" ", "")) not in units:
        raise ValueError(f"must be {expected}")
    return float(found[1]) * units[unit]


def _whole(value: float, what: str) -> int:
    if abs(value - round(value)) > 1e-6:
        raise ValueError(f"must be a whole {what}")
    return round(value)
