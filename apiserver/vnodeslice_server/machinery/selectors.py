"""Label and field selectors, parsed to canonical values so that equal selectors can share their work."""

import re
from collections.abc import Sized
from dataclasses import dataclass

from vnodeslice._api.labels import (
    InvalidRequirement,
    LabelSelector,
    Requirement,
    UnexpectedToken,
    check_requirement,
    int64,
    parse_requirements,
)
from vnodeslice_server.machinery.errors import bad_request, escaped, quoted
from vnodeslice_server.machinery.limits import MAX_SELECTOR_LENGTH, MAX_SELECTOR_TERMS

_FIELD_TERM = re.compile(r"(?:[^\\,]|\\.?)+", re.DOTALL)
_FIELD_OPERATOR = re.compile("!=|==|=")
_FIELD_SPECIAL = re.compile(r"\\.?|=", re.DOTALL)


@dataclass(frozen=True, slots=True, order=True)
class FieldTerm:
    field: str
    value: str
    negated: bool = False


def parse_labels(text: str) -> LabelSelector:
    requirements = set()
    try:
        for requirement in parse_requirements(_check_length(text)):
            check_requirement(requirement)
            requirements.add(_canonical(requirement))
            _check_term_count(requirements)
    except UnexpectedToken as error:
        problem = f"found '{escaped(error.found)}', expected: {error.expected}"
        raise bad_request(f"unable to parse requirement: {problem}") from None
    except InvalidRequirement as error:
        problem = f"{error.field}: Invalid value: {quoted(error.text)}: {error.why}"
        raise bad_request(f"unable to parse requirement: {problem}") from None
    return LabelSelector(frozenset(requirements))


def _canonical(requirement: Requirement) -> Requirement:
    if requirement.operator not in (">", "<"):
        return requirement
    return Requirement(requirement.key, requirement.operator, frozenset({str(int64(*requirement.values))}))


def _check_length(text: str) -> str:
    if len(text) > MAX_SELECTOR_LENGTH:
        raise bad_request(f"a selector may be {MAX_SELECTOR_LENGTH} characters long")
    return text


def _check_term_count(terms: Sized) -> None:
    if len(terms) > MAX_SELECTOR_TERMS:
        raise bad_request(f"a selector may have {MAX_SELECTOR_TERMS} terms")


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
