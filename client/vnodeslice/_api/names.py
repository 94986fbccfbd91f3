"""Validates Kubernetes names. Each function returns a list of problems, which is empty for a valid name."""

import re

_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_WORD = "([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]"
_SUBDOMAIN = rf"{_LABEL}(\.{_LABEL})*"

_is_label = re.compile(_LABEL).fullmatch
_is_word = re.compile(_WORD).fullmatch
_is_subdomain = re.compile(_SUBDOMAIN).fullmatch

_ENDS = "must start and end with an alphanumeric character"
_LABEL_RULE = (
    f"a lowercase RFC 1123 label must consist of lower case alphanumeric characters or '-', and {_ENDS} "
    f"(e.g. 'my-name',  or '123-abc', regex used for validation is '{_LABEL}')"
)
_SUBDOMAIN_RULE = (
    "a lowercase RFC 1123 subdomain must consist of lower case alphanumeric characters, '-' or '.', and "
    f"{_ENDS} (e.g. 'example.com', regex used for validation is '{_SUBDOMAIN}')"
)
_VALUE_RULE = (
    "a valid label must be an empty string or consist of alphanumeric characters, '-', '_' or '.', and "
    f"{_ENDS} (e.g. 'MyValue',  or 'my_value',  or '12345', regex used for validation is '({_WORD})?')"
)
_NAME_RULE = (
    f"must consist of alphanumeric characters, '-', '_' or '.', and {_ENDS} "
    f"(e.g. 'MyName',  or 'my.name',  or '123-abc', regex used for validation is '{_WORD}')"
)
# A longer text is refused for its length alone, so that no pattern runs over megabytes.
_MAX_MATCHED_LENGTH = 1024


def dns_label_problems(text: str) -> list[str]:
    if _is_subdomain(text[:_MAX_MATCHED_LENGTH]) and "." in text:
        return [*_too_long(text, 63), "must not contain dots"]
    return _too_long(text, 63) + ([] if _is_label(_matched_part(text)) else [_LABEL_RULE])


def dns_subdomain_problems(text: str) -> list[str]:
    return _too_long(text, 253) + ([] if _is_subdomain(_matched_part(text)) else [_SUBDOMAIN_RULE])


def label_value_problems(text: str) -> list[str]:
    return _too_long(text, 63) + ([] if not text or _is_word(_matched_part(text)) else [_VALUE_RULE])


def qualified_name_problems(text: str) -> list[str]:
    """Validate a label key, an annotation key or a finalizer: `name` or `example.com/name`."""
    prefix, slash, name = text.rpartition("/")
    if "/" in prefix:
        suffix = "with an optional DNS subdomain prefix and '/' (e.g. 'example.com/MyName')"
        return [f"a qualified name {_NAME_RULE} {suffix}"]
    problems = []
    if slash:
        found = dns_subdomain_problems(prefix) if prefix else ["must be non-empty"]
        problems += [f"prefix part {problem}" for problem in found]
    found = _too_long(name, 63) if name else ["must be non-empty"]
    if not _is_word(_matched_part(name)):
        found.append(_NAME_RULE)
    return problems + [f"name part {problem}" for problem in found]


def _too_long(text: str, limit: int) -> list[str]:
    return [f"must be no more than {limit} characters"] if len(text) > limit else []


def _matched_part(text: str) -> str:
    return text if len(text) <= _MAX_MATCHED_LENGTH else text[0] + text[-1]
