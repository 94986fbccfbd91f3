"""Reads YAML and JSON as kubectl does.

Go and PyYAML disagree about unquoted scalars such as `12:30`, `2024-01-01`, `1e3`, `n` and `=`. Each
therefore stays text, except in the fields that the caller names, where it gets the type that Go gives it.
"""

import base64
import contextlib
import json
import math
import re
from collections.abc import Container
from pathlib import Path
from typing import Any, ClassVar

import yaml

from vnodeslice._kube.errors import ConfigurationError, printable

_TRUE = re.compile(r"[yY]|[yY]es|YES|[tT]rue|TRUE|[oO]n|ON")
_FALSE = re.compile(r"[nN]|[nN]o|NO|[fF]alse|FALSE|[oO]ff|OFF")
_OCTAL = re.compile(r"[-+]?0[0-7]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NUMBER = re.compile(r"[-+.0-9][-+.\w]*", re.ASCII)
_TAG = "tag:yaml.org,2002:"


class _Unquoted(str):
    """A scalar that may stand for a boolean or a number."""


# Go's parser is a port of libyaml. Unlike PyYAML's own, both allow tabs between tokens.
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_SafeLoader):  # type: ignore[misc]
    yaml_implicit_resolvers: ClassVar[dict[object, object]] = {}


_Loader.add_implicit_resolver(f"{_TAG}null", re.compile(r"(~|[nN]ull|NULL|)$"), None)
_Loader.add_implicit_resolver(f"{_TAG}merge", re.compile("<<$"), None)
_Loader.add_implicit_resolver("unquoted", re.compile(""), None)
_Loader.add_constructor("unquoted", lambda _, node: _Unquoted(node.value))
_Loader.add_constructor(f"{_TAG}binary", lambda loader, node: loader.construct_yaml_binary(node).decode())
for _name in ("merge", "timestamp"):
    _Loader.add_constructor(_TAG + _name, _Loader.construct_scalar)


def read_bytes(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        raise ConfigurationError(printable(f"cannot read {path}: {why}")) from None


def read_field(name: str, path: str, data: str) -> bytes | None:
    """Return the content of a field that is given inline as `NAME-data`, or else as a file."""
    if not data:
        return read_bytes(path) if path else None
    try:
        return base64.b64decode(data)
    except ValueError:
        raise ConfigurationError(f"{name}-data is not base64") from None


def to_text(data: bytes, source: object, errors: str = "strict") -> str:
    """Decode what was saved as UTF-8, with or without a byte order mark, or by PowerShell as UTF-16."""
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeError:
        raise ConfigurationError(f"cannot read {source}: it is not text; save it as UTF-8") from None


def read_text(path: str | Path) -> str:
    return to_text(read_bytes(path), path)


def parse(text: str, source: object, typed_fields: Container[str] = ()) -> Any:
    """Return the first document. Only within `typed_fields` are there booleans and numbers."""

    def convert(value: Any, typed: bool) -> Any:
        if isinstance(value, dict):
            return {
                _key(convert(key, typed)): convert(item, typed or key in typed_fields)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [convert(item, typed) for item in value]
        if isinstance(value, _Unquoted):
            return _scalar(str(value)) if typed else str(value)
        return value

    try:
        return convert(_load(text), typed=False)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # PyYAML's own message quotes the line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or getattr(error, "reason", "a tag or an alias is misused")
        raise ConfigurationError(f"{source}{line}: not valid YAML: {problem}") from None


def _load(text: str) -> object:
    with contextlib.suppress(ValueError):
        return json.loads(text, parse_int=_Unquoted, parse_float=_Unquoted)
    return next(yaml.load_all(text, _Loader), None)


def _key(key: object) -> str:
    return key if isinstance(key, str) else json.dumps(key, default=str)


def _scalar(text: str) -> object:
    if _TRUE.fullmatch(text) or _FALSE.fullmatch(text):
        return bool(_TRUE.fullmatch(text))
    if _NUMBER.fullmatch(text):
        digits = text.replace("_", "")
        with contextlib.suppress(ValueError):
            return int(digits, 8 if _OCTAL.fullmatch(digits) else 0)
        if _FLOAT.fullmatch(digits) and math.isfinite(number := float(digits)):
            return int(number) if number.is_integer() else number
    return text
