"""Encodes the body of a write."""

import re

import msgspec

# JSON allows these characters in a string as they are. YAML refuses them, or reads them as line breaks.
_SPECIAL_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_STRING_OR_KEY = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*":?')
_MAX_IMPLICIT_KEY = 1024  # In YAML, a longer key must be marked with a question mark.


def encode_body(value: object, *, read_as_yaml: bool) -> bytes:
    """Encode plain data as JSON. kube-apiserver reads an apply as YAML, which needs a little more care."""
    body = msgspec.json.encode(value)
    if not read_as_yaml:
        return body
    text = _SPECIAL_IN_YAML.sub(lambda match: f"\\u{ord(match[0]):04x}", body.decode())
    return _STRING_OR_KEY.sub(_mark_long_key, text).encode()


def _mark_long_key(match: re.Match[str]) -> str:
    token = match[0]
    return f"? {token}" if len(token) > _MAX_IMPLICIT_KEY and token.endswith(":") else token
