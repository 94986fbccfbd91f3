"""Label and field selectors, parsed to canonical values so that equal selectors can share their work."""

import re
from collections import deque
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Literal

from vnodeslice_server.machinery.errors import StatusError, bad_request, escaped, quoted
from vnodeslice_server.machinery.limits import MAX_SELECTOR_LENGTH, MAX_SELECTOR_TERMS
from vnodeslice_server.machinery.names import label_value_problems, qualified_name_problems

Operator = Literal["exists", "absent", "in", "notin", ">", "<"]

_TOKEN = re.compile(r"!=|==|[=!(),<>]|[^=!(),<> \t\r\n]+")
_END = ""
_SYMBOLS = frozenset({"!=", "==", "=", "!", "(", ")", ",", "<", ">", _END})
_OPERATORS: dict[str, Operator] = {
    "=": "in",
    "==": "in",
    "in": "in",
    "!=": "notin",
    "notin": "notin",
    ">": ">",
    "<": "<",
}

_FIELD_TERM = re.compile(r"(?:[^\\,]|\\.?)+", re.DOTALL)
_FIELD_OPERATOR = re.compile("!=|==|=")
_FIELD_SPECIAL = re.compile(r"\\.?|=", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Requirement:
    key: str
    operator: Operator
    values: frozenset[str] = frozenset()

    def matches(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "in":
                return value in self.values
            case "notin":
                return value not in self.values
            case "exists":
                return value is not None
            case "absent":
                return value is None
        number = _int64(value or "")
        if number is None:
            return False
        (bound,) = self.values
        return number > int(bound) if self.operator == ">" else number < int(bound)


@dataclass(frozen=True, slots=True)
class LabelSelector:
    """Requirements that must all hold. With none it is falsy, and matches everything."""

    requirements: frozenset[Requirement] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.requirements)

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(requirement.matches(labels) for requirement in self.requirements)


@dataclass(frozen=True, slots=True, order=True)
class FieldTerm:
    field: str
    value: str
    negated: bool = False


def parse_labels(text: str) -> LabelSelector:
    tokens = deque([*_TOKEN.findall(_check_length(text)), _END])
    if tokens[0] == _END:
        return LabelSelector()
    requirements = set()
    while True:
        requirements.add(_requirement(tokens))
        _check_term_count(requirements)
        following = tokens.popleft()
        if following == _END:
            return LabelSelector(frozenset(requirements))
        if following != ",":
            raise _unexpected(following, "',' or 'end of string'")


def _requirement(tokens: deque[str]) -> Requirement:
    absent = tokens[0] == "!"
    if absent:
        tokens.popleft()
    key = _identifier(tokens)
    if problems := qualified_name_problems(key):
        raise _invalid("key", key, problems)
    if absent or tokens[0] in (",", _END):
        return Requirement(key, "absent" if absent else "exists")

    written = tokens.popleft()
    operator = _OPERATORS.get(written)
    if operator is None:
        raise _unexpected(written, "in, notin, =, ==, !=, gt, lt")
    if written in ("in", "notin"):
        values = _value_set(tokens)
    else:
        values = {"" if tokens[0] in (",", _END) else _identifier(tokens)}
    for value in sorted(values):
        if problems := label_value_problems(value):
            raise _invalid(f"values[{key}]", value, problems)
    if operator in (">", "<"):
        (value,) = values
        number = _int64(value)
        if number is None:
            raise _invalid("values[0]", value, ["for 'Gt', 'Lt' operators, the value must be an integer"])
        values = {str(number)}
    return Requirement(key, operator, frozenset(values))


def _value_set(tokens: deque[str]) -> set[str]:
    if (opening := tokens.popleft()) != "(":
        raise _unexpected(opening, "'('")
    values = set()
    while True:
        values.add("" if tokens[0] in (",", ")") else _identifier(tokens))
        following = tokens.popleft()
        if following == ")":
            return values
        if following != ",":
            raise _unexpected(following, "',' or ')'")


def _identifier(tokens: deque[str]) -> str:
    token = tokens.popleft()
    if token in _SYMBOLS:
        raise _unexpected(token, "identifier")
    return token


def _int64(text: str) -> int | None:
    """Parse an integer. It has no sign, because a label value cannot start with one."""
    if text.isascii() and text.isdigit() and len(text) <= 63 and int(text) < 1 << 63:
        return int(text)
    return None


def _check_length(text: str) -> str:
    if len(text) > MAX_SELECTOR_LENGTH:
        raise bad_request(f"a selector may be {MAX_SELECTOR_LENGTH} characters long")
    return text


def _check_term_count(terms: Sized) -> None:
    if len(terms) > MAX_SELECTOR_TERMS:
        raise bad_request(f"a selector may have {MAX_SELECTOR_TERMS} terms")


def _unexpected(found: str, expected: str) -> StatusError:
    return bad_request(f"unable to parse requirement: found '{escaped(found)}', expected: {expected}")


def _invalid(what: str, value: str, problems: list[str]) -> StatusError:
    why = "; ".join(problems)
    return bad_request(f"unable to parse requirement: {what}: Invalid value: {quoted(value)}: {why}")


def parse_fields(text: str) -> tuple[FieldTerm, ...]:
    """Parse a field selector into sorted terms. The caller must check that the fields exist."""
    terms = set()
    for term in _FIELD_TERM.findall(_check_length(text)):
        operator = _FIELD_OPERATOR.search(term)
        if operator is None:
            raise bad_request(f"invalid selector: '{escaped(text)}'; can't understand '{escaped(term)}'")
        field, value = term[: operator.start()], _FIELD_SPECIAL.sub(_unescape, term[operator.end() :])
        if field or value:
            terms.add(FieldTerm(field, value, negated=operator[0] == "!="))
            _check_term_count(terms)
    return tuple(sorted(terms))


def _unescape(special: re.Match[str]) -> str:
    if special[0] == "=":
        raise bad_request("invalid field selector: unescaped character in value: =")
    if special[0] not in ("\\\\", "\\,", "\\="):
        raise bad_request(f"invalid field selector: invalid escape sequence: \\{escaped(special[0][1:])}")
    return special[0][1]
