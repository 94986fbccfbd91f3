"""Validation of the arguments that users pass. Each error names the argument."""

import inspect
import math
import re
from collections.abc import Callable, Iterable

_DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?")


def check_label(name: str, value: object, most: int = 63) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    if len(value) > most or not _DNS_LABEL.fullmatch(value):
        raise ValueError(
            f"{name} must be 1 to {most} lowercase letters, digits and inner dashes, unlike {value!r}"
        )


def check_text(name: str, value: object, most: int) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    if not 0 < len(value) <= most or not value.isprintable():
        raise ValueError(f"{name} must be 1 to {most} printable characters, unlike {value!r}")


def check_integer(name: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, unlike {value}")


def check_seconds(name: str, value: object, *, zero: bool = False) -> None:
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not math.isfinite(value) or value < 0 or (value == 0 and not zero):
        raise ValueError(f"{name} must be a finite, positive number of seconds, unlike {value}")


def check_backoff(value: object) -> None:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"backoff must be a pair of seconds, such as (0.05, 300), not {value!r}")
    for seconds in value:
        check_seconds("each half of backoff", seconds)
    if value[0] > value[1]:
        raise ValueError(f"backoff is the first delay and then the longest, unlike {value!r}")


def namespaces(name: str, value: object) -> tuple[str, ...]:
    """Return one or several namespaces in order, or just "" for all namespaces."""
    if value == "":
        return ("",)
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    if not values:
        raise ValueError(f'{name} names no namespace; for all namespaces, pass ""')
    for each in values:
        check_label(name, each)
    return tuple(sorted(set(map(str, values))))


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def check_function(name: str, value: object, *parameters: str, plain: bool = False) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}")
    if inspect.isgeneratorfunction(value) or inspect.isasyncgenfunction(value):
        raise TypeError(f"{name} must not yield: its body would never run")
    if plain and is_async(value):
        raise TypeError(f"{name} must be a plain function, not an `async def`")
    if not takes(value, len(parameters)):
        raise TypeError(f"{name} is called as {name}({', '.join(parameters)}), which {value!r} does not take")


def takes(function: Callable[..., object], count: int) -> bool:
    """Whether the function accepts so many arguments. A built-in without a signature is assumed to."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*range(count))
    except TypeError:
        return False
    except ValueError:
        pass
    return True


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def object_key(key: object) -> str:
    """Normalize a key to `namespace/name`. A cluster-scoped object's `name` becomes `/name`."""
    if not isinstance(key, str):
        raise TypeError(f"a key must be a string such as 'namespace/name', not {key!r}")
    return key if "/" in key else f"/{key}"
