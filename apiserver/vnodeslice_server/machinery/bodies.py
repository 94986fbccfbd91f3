"""Decodes JSON and YAML request bodies within fixed limits."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import msgspec

from vnodeslice_server.machinery import yaml_dialect
from vnodeslice_server.machinery.errors import bad_request, escaped, too_large
from vnodeslice_server.machinery.limits import (
    MAX_BODY_BYTES,
    MAX_DEPTH,
    MAX_NUMBER_LENGTH,
    MAX_VALUES,
    measure,
    too_deep,
    too_many_values,
)

_MAX_DUPLICATES = 100
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*["}]|\[)')


@dataclass(frozen=True, slots=True)
class Decoded:
    value: Any
    duplicates: list[str]
    """The paths of keys that were given twice. The last value counts."""


def decode_json(data: bytes) -> Decoded:
    try:
        return _parse_json(_text(data))
    except json.JSONDecodeError as error:
        raise bad_request(f"the body is not valid JSON: {error}") from None


def decode_yaml(data: bytes) -> Decoded:
    text = _text(data)
    if _LOOKS_LIKE_JSON.match(text):
        try:
            return _parse_json(text)
        except json.JSONDecodeError:
            pass  # YAML's flow style starts the same way.
    value, repeated = yaml_dialect.load(text)
    return Decoded(value, _duplicate_paths(value, repeated))


def _text(data: bytes) -> str:
    if len(data) > MAX_BODY_BYTES:
        raise too_large(f"limit is {MAX_BODY_BYTES}")
    try:
        return data.decode().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise bad_request(f"the body is not valid UTF-8 at byte {error.start}") from None


def _parse_json(text: str) -> Decoded:
    if len(text) > MAX_VALUES:
        _refuse_too_many_values(text)
    repeated: list[tuple[dict[str, Any], str]] = []

    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        built = dict(pairs)
        if len(built) < len(pairs):
            seen = set()
            for key, _ in pairs:
                if key in seen:
                    repeated.append((built, key))
                seen.add(key)
        return built

    try:
        value = json.loads(
            text, object_pairs_hook=build, parse_int=_integer, parse_float=_float, parse_constant=_bad_number
        )
    except RecursionError:
        raise too_deep() from None
    if text.count("{") + text.count("[") > MAX_DEPTH and measure(value)[1] > MAX_DEPTH:
        raise too_deep()
    if _SURROGATE_ESCAPE.search(text):
        try:
            msgspec.json.encode(value)
        except UnicodeError:
            raise bad_request("the body is not valid Unicode: it holds a lone surrogate") from None
    return Decoded(value, _duplicate_paths(value, repeated))


def _refuse_too_many_values(text: str) -> None:
    """Count the values by the punctuation outside strings, so that a huge document is never built."""
    text = text.replace("\\\\", "").replace('\\"', "")
    if text.count('"') > 4 * MAX_VALUES:
        raise too_many_values(MAX_VALUES)
    outside = "s".join(text.split('"')[::2])
    filled = outside.count("{") + outside.count("[") - outside.count("{}") - outside.count("[]")
    if 1 + filled + outside.count(",") > MAX_VALUES:
        raise too_deep() if "," not in outside else too_many_values(MAX_VALUES)


def _integer(text: str) -> int:
    return int(text) if len(text) <= MAX_NUMBER_LENGTH else _bad_number(text)


def _float(text: str) -> float:
    number = float(text)
    return number if math.isfinite(number) else _bad_number(text)


def _bad_number(text: str) -> NoReturn:
    raise bad_request(f"the number {escaped(text)} is out of range")


def _duplicate_paths(document: Any, repeated: list[tuple[dict[str, Any], str]]) -> list[str]:
    """Find the path in the document of each key that was repeated."""
    keys: dict[int, dict[str, None]] = {}
    for mapping, key in repeated[:_MAX_DUPLICATES]:
        keys.setdefault(id(mapping), {})[key] = None
    return list(_paths_to(keys, document, ())) if keys else []


def _paths_to(keys: dict[int, dict[str, None]], value: Any, path: tuple[str | int, ...]) -> Iterator[str]:
    for key in keys.pop(id(value), ()):
        steps = (f"[{step}]" if isinstance(step, int) else f".{escaped(step)}" for step in (*path, key))
        yield "".join(steps).removeprefix(".")
    for step, member in value.items() if type(value) is dict else enumerate(value):
        if keys and type(member) in (dict, list):
            yield from _paths_to(keys, member, (*path, step))
