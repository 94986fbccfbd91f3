"""Size limits of documents and selectors, which are processed on the event loop that serves heartbeats."""

from collections.abc import Iterable
from typing import Any

from vnodeslice_server.machinery.errors import StatusError, bad_request, too_large

MAX_BODY_BYTES = 3 * 1024 * 1024
MAX_DEPTH = 64
# A value is an object, an array or a scalar, but not a key. A JSON patch of 10,000 operations has 40,001.
MAX_VALUES = 50_000
# Reading YAML costs about ten times as much as reading JSON.
MAX_YAML_VALUES = 10_000
# Each write walks a stored object several times. Its managedFields count only toward the second limit.
MAX_OBJECT_VALUES = 5_000
MAX_TRACKED_OBJECT_VALUES = 20_000
MAX_NUMBER_LENGTH = 64
# Each term is tried on every object of a list, and on every event for as long as a watch lasts.
MAX_SELECTOR_TERMS = 64
MAX_SELECTOR_LENGTH = 16_384


def too_deep() -> StatusError:
    return bad_request(f"the document is nested more than {MAX_DEPTH} levels deep")


def too_many_values(limit: int) -> StatusError:
    return too_large(f"limit is {limit} values")


def measure(value: Any) -> tuple[int, int]:
    """How many values a document holds, and how deeply its objects and arrays nest."""
    count, depth = 1, 0
    level = _containers([value])
    while level:
        depth += 1
        count += sum(map(len, level))
        level = _containers(
            member for parent in level for member in (parent.values() if type(parent) is dict else parent)
        )
    return count, depth


def _containers(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if type(value) in (dict, list)]
