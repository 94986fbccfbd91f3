"""Reads and writes YAML as Kubernetes does: only JSON's values, with the scalar syntax of YAML 1.1.

Documents are built from the parser's events, since PyYAML's own loaders have no limits, turn timestamps into
dates and `1:30` into 90, and leave `y` and `1e3` as strings.
"""

import base64
import copy
import json
import math
import re
from typing import Any

import yaml

from vnodeslice_server.machinery.errors import StatusError, bad_request, escaped
from vnodeslice_server.machinery.limits import (
    MAX_BODY_BYTES,
    MAX_DEPTH,
    MAX_NUMBER_LENGTH,
    MAX_YAML_VALUES,
    measure,
    too_deep,
    too_many_values,
)

_Parser: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_BaseDumper: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)

_TAG = "tag:yaml.org,2002:"
_WORDS: dict[str, bool | None] = {
    spelling: value
    for value, words in ((True, "y yes true on"), (False, "n no false off"), (None, "null ~ "))
    for word in words.split(" ")
    for spelling in (word, word.capitalize(), word.upper())
}
_INTEGER = re.compile("[-+]?(0[xX][0-9a-fA-F]+|0[bB][01]+|0[oO][0-7]+|(?P<octal>0[0-7]*)|[1-9][0-9]*)")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_TAGGED_TYPES: dict[str, tuple[type, ...]] = {
    f"{_TAG}null": (type(None),),
    f"{_TAG}bool": (bool,),
    f"{_TAG}int": (int,),
    f"{_TAG}float": (int, float),
}
_MAX_DIRECTIVES = 100


def load(text: str) -> tuple[Any, list[tuple[dict[str, Any], str]]]:
    """Return the text's only document, and a (mapping, key) pair for each duplicate key."""
    # The parser checks each directive against all earlier ones, before it yields any event.
    if text.count("%TAG") > _MAX_DIRECTIVES:
        raise _invalid("too many directives")
    try:
        builder = _DocumentBuilder(text)
        return builder.document(), builder.repeated
    except (yaml.YAMLError, UnicodeError) as error:
        message = str(error).replace('in "<unicode string>", ', "at ")
        raise _invalid(escaped(" ".join(message.split()))) from None


def _invalid(why: str) -> StatusError:
    return bad_request(f"the body is not valid YAML: {why}")


class _DocumentBuilder:
    def __init__(self, text: str) -> None:
        self.repeated: list[tuple[dict[str, Any], str]] = []
        self._next_event = _Parser(text).get_event
        # An alias counts toward the limits as if it were written out. So each anchor keeps its value, and
        # the number of values and characters in it.
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._values = 0
        self._characters = 0

    def document(self) -> Any:
        document = None
        while not isinstance(event := self._next_event(), yaml.StreamEndEvent):
            if isinstance(event, yaml.NodeEvent) and (value := self._node(event, 0)) is not None:
                if document is not None:
                    raise _invalid("it holds more than one document")
                document = value
        return document

    def _charge(self, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_YAML_VALUES:
            raise too_many_values(MAX_YAML_VALUES)
        if self._characters > MAX_BODY_BYTES:
            raise _invalid("document contains excessive aliasing")

    def _node(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _invalid(f"unknown anchor '{escaped(event.anchor or '')}' referenced")
            value, values, characters = self._anchors[event.anchor]
            self._charge(values, characters)
            if depth + measure(value)[1] > MAX_DEPTH:
                raise too_deep()
            return copy.deepcopy(value)
        values, characters = self._values, self._characters
        if isinstance(event, yaml.ScalarEvent):
            self._charge(1, len(event.value))
            value = _scalar(event)
        elif depth >= MAX_DEPTH:
            raise too_deep()
        else:
            self._charge(1, 0)
            read = self._mapping if isinstance(event, yaml.MappingStartEvent) else self._sequence
            value = read(depth + 1)
        if event.anchor is not None:
            self._anchors[event.anchor] = value, self._values - values, self._characters - characters
        return value

    def _sequence(self, depth: int) -> list[Any]:
        items = []
        while not isinstance(event := self._next_event(), yaml.SequenceEndEvent):
            items.append(self._node(event, depth))
        return items

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        written = set()
        while not isinstance(event := self._next_event(), yaml.MappingEndEvent):
            key = _key(self._node(event, depth))
            self._values -= 1  # As in JSON, keys do not count.
            value = self._node(self._next_event(), depth)
            if key == "<<" and isinstance(event, yaml.ScalarEvent) and not event.style:
                for merged in value if isinstance(value, list) else [value]:
                    if not isinstance(merged, dict):
                        raise _invalid("map merge requires map or sequence of maps as the value")
                    mapping.update({key: value for key, value in merged.items() if key not in mapping})
                continue
            if key in written:
                self.repeated.append((mapping, key))
            written.add(key)
            mapping[key] = value
        return mapping


def _key(value: Any) -> str:
    if value is None or isinstance(value, dict | list):
        raise _invalid("a key must be a string, a number or a boolean")
    return value if isinstance(value, str) else json.dumps(value)


def _scalar(event: yaml.ScalarEvent) -> Any:
    if event.tag == f"{_TAG}binary":
        try:
            return base64.b64decode(event.value).decode()
        except ValueError:
            raise _invalid("a !!binary value is not text in base64") from None
    wanted = _TAGGED_TYPES.get(event.tag or "")
    if wanted is None and (event.tag or event.style):
        event.value.encode()  # Without libyaml, an escape can spell a lone surrogate.
        return event.value
    value = _resolve(event.value)
    if wanted and type(value) not in wanted:
        raise _invalid(f"'{escaped(event.value)}' is not a {event.tag}")
    if isinstance(value, float) and not math.isfinite(value):
        raise bad_request(f"the number {escaped(event.value)} is out of range")
    return value


def _resolve(text: str) -> Any:
    """Resolve an unquoted scalar. A number that JSON cannot hold is returned as infinity."""
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789":
        return text
    digits = text.replace("_", "")
    if len(digits) > MAX_NUMBER_LENGTH:
        return math.inf if digits.isascii() and digits.lstrip("+-").isdigit() else text
    if integer := _INTEGER.fullmatch(digits):
        return int(digits, 8 if integer["octal"] else 0)
    if _FLOAT.fullmatch(digits):
        return float(digits)
    return math.inf if _NOT_FINITE.fullmatch(text) else text


class _Dumper(_BaseDumper):  # type: ignore[misc]
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        style = None if isinstance(_resolve(text), str) else '"'
        return self.represent_scalar(f"{_TAG}str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def dump(document: Any) -> bytes:
    encoded: bytes = yaml.dump(document, Dumper=_Dumper, encoding="utf-8", allow_unicode=True)
    return encoded
