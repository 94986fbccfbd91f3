"""Label selectors. They are parsed to canonical values, so that equal selectors can share their work."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from vnodeslice._api.names import label_value_problems, qualified_name_problems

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
_WORD = re.compile(r"[-\w./]*", re.ASCII)
_SELECTOR_FIELDS = frozenset({"matchLabels", "matchExpressions"})
_EXPRESSIONS = {"In": "{} in ({})", "NotIn": "{} notin ({})", "Exists": "{}", "DoesNotExist": "!{}"}


class UnexpectedToken(ValueError):
    def __init__(self, found: str, expected: str) -> None:
        super().__init__(f"cannot parse the label selector: found {found!r}, expected: {expected}")
        self.found = found
        self.expected = expected


class InvalidRequirement(ValueError):
    def __init__(self, field: str, text: str, problems: list[str]) -> None:
        self.field, self.text, self.why = field, text, "; ".join(problems)
        super().__init__(
            f"{text!r} cannot be the {'key' if field == 'key' else 'value'} of a label: {self.why}"
        )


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
        number, bound = int64(value or ""), int64(*self.values)
        if number is None or bound is None:
            return False
        return number > bound if self.operator == ">" else number < bound


@dataclass(frozen=True, slots=True)
class LabelSelector:
    """Requirements that must all hold. With none it is falsy, and matches everything."""

    requirements: frozenset[Requirement] = frozenset()

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(frozenset(parse_requirements(text)))

    def __bool__(self) -> bool:
        return bool(self.requirements)

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(requirement.matches(labels) for requirement in self.requirements)


def parse_requirements(text: str) -> Iterator[Requirement]:
    """This checks only the syntax. `check_requirement` checks the keys and values."""
    tokens = deque([*_TOKEN.findall(text), _END])
    following = _END if tokens[0] == _END else ","
    while following == ",":
        yield _requirement(tokens)
        following = tokens.popleft()
    if following != _END:
        raise UnexpectedToken(following, "',' or 'end of string'")


def check_requirement(requirement: Requirement) -> None:
    """Raise InvalidRequirement if an API server would refuse its key or one of its values."""
    key = requirement.key
    if problems := qualified_name_problems(key):
        raise InvalidRequirement("key", key, problems)
    for value in sorted(requirement.values):
        if problems := label_value_problems(value):
            raise InvalidRequirement(f"values[{key}]", value, problems)
        if requirement.operator in (">", "<") and int64(value) is None:
            raise InvalidRequirement(
                "values[0]", value, ["for 'Gt', 'Lt' operators, the value must be an integer"]
            )


def check_selector(text: str) -> None:
    """Raise ValueError for a selector that an API server would refuse."""
    for requirement in parse_requirements(text):
        check_requirement(requirement)


def selector_text(selector: Mapping[str, Any]) -> str:
    """Write a map of labels, or an object's `matchLabels` and `matchExpressions`, as kubectl takes it."""
    labels = selector
    expressions: Iterable[Mapping[str, Any]] = ()
    if any(not isinstance(selector.get(field, ""), str) for field in _SELECTOR_FIELDS):
        if unknown := selector.keys() - _SELECTOR_FIELDS:
            raise ValueError(f"a label selector has no field {min(unknown)!r}")
        labels, expressions = selector.get("matchLabels") or {}, selector.get("matchExpressions") or ()
    terms = [f"{_word(key)}={_word(value)}" for key, value in labels.items()]
    for expression in expressions:
        operator, values = expression.get("operator"), expression.get("values") or ()
        if operator not in _EXPRESSIONS or bool(values) != (operator in ("In", "NotIn")):
            raise ValueError(f"a label selector cannot have the expression {expression!r}")
        terms.append(
            _EXPRESSIONS[operator].format(_word(expression.get("key") or None), ",".join(map(_word, values)))
        )
    return ",".join(terms)


def _word(text: object) -> str:
    """A key or value from a user's object must not be able to add a term."""
    if not isinstance(text, str) or not _WORD.fullmatch(text):
        raise ValueError(f"{text!r} cannot be the key or the value of a label")
    return text


def int64(text: str) -> int | None:
    """Parse an integer. It has no sign, because a label value cannot start with one."""
    if text.isascii() and text.isdigit() and len(text) <= 63 and int(text) < 1 << 63:
        return int(text)
    return None


def _requirement(tokens: deque[str]) -> Requirement:
    absent = tokens[0] == "!"
    if absent:
        tokens.popleft()
    key = _identifier(tokens)
    if absent or tokens[0] in (",", _END):
        return Requirement(key, "absent" if absent else "exists")

    written = tokens.popleft()
    operator = _OPERATORS.get(written)
    if operator is None:
        raise UnexpectedToken(written, "in, notin, =, ==, !=, gt, lt")
    if written in ("in", "notin"):
        values = _value_set(tokens)
    else:
        values = {"" if tokens[0] in (",", _END) else _identifier(tokens)}
    return Requirement(key, operator, frozenset(values))


def _value_set(tokens: deque[str]) -> set[str]:
    if (opening := tokens.popleft()) != "(":
        raise UnexpectedToken(opening, "'('")
    values = set()
    while True:
        values.add("" if tokens[0] in (",", ")") else _identifier(tokens))
        following = tokens.popleft()
        if following == ")":
            return values
        if following != ",":
            raise UnexpectedToken(following, "',' or ')'")


def _identifier(tokens: deque[str]) -> str:
    token = tokens.popleft()
    if token in _SYMBOLS:
        raise UnexpectedToken(token, "identifier")
    return token
