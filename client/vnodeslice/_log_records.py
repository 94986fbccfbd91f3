"""Keeps users' text from forging a log line or controlling a terminal, and summarizes repeated tracebacks."""

import logging
import math
import traceback
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from vnodeslice._kube.errors import describe_error, printable

_REPEAT_TRACEBACK_SECONDS = 60.0
_MAX_REMEMBERED_TRACEBACKS = 256
_MAX_LINKED_ERRORS = 100
_MAX_RECORD_LENGTH = 64 << 10


def escape(text: str) -> str:
    """Escape control characters, and indent the lines after the first, unless they are all indented."""
    first, *others = map(printable, text.split("\n"))
    return ("\n" if all(line.startswith(" ") for line in others) else "\n  ").join([first, *others])


class EscapingFormatter(logging.Formatter):
    """It escapes the records of every logger, and leaves out the middle of a very long one."""

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if (excess := len(text) - _MAX_RECORD_LENGTH) > 0:
            half = _MAX_RECORD_LENGTH // 2
            text = f"{text[:half]} [{excess} characters are left out] {text[-half:]}"
        return escape(text)


@dataclass
class _Repeats:
    shown_at: float = -math.inf
    count: int = 0


class RecordFilter(logging.Filter):
    """It works under any formatter, and rejects no record.

    A record is changed only if it must be. It keeps its `exc_info`, for handlers that report errors.
    """

    def __init__(self) -> None:
        super().__init__()
        self._repeats = lru_cache(_MAX_REMEMBERED_TRACEBACKS)(lambda fingerprint: _Repeats())

    def filter(self, record: logging.LogRecord) -> bool:
        with suppress(Exception):  # The handler reports a record that cannot be formatted.
            if record.exc_info and (error := record.exc_info[1]) is not None and not record.exc_text:
                record.exc_text = self._traceback_text(record, error)
            if not (message := record.getMessage()).isprintable():
                record.msg, record.args = escape(message), ()
        return True

    def _traceback_text(self, record: logging.LogRecord, error: BaseException) -> str | None:
        """Return None to leave the traceback to the formatter."""
        errors = _linked_errors(error)
        repeats = self._repeats((record.name, record.levelno, *map(_origin, errors)))
        if 0 <= (age := record.created - repeats.shown_at) < _REPEAT_TRACEBACK_SECONDS:
            repeats.count += 1
            return f"  {describe_error(error)} (repeat {repeats.count} of a traceback from {age:.0f} s ago)"
        repeats.shown_at, repeats.count = record.created, 0
        if all("".join(traceback.format_exception_only(each))[:-1].isprintable() for each in errors):
            return None
        return "  " + escape("".join(traceback.format_exception(error)).removesuffix("\n"))


def _linked_errors(error: BaseException) -> list[BaseException]:
    """Return the error, its causes, and the members of groups among them."""
    errors = [error]
    for each in errors:
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for linked in (each.__cause__, each.__context__, *members):
            is_new = not any(linked is known for known in errors)
            if linked is not None and is_new and len(errors) < _MAX_LINKED_ERRORS:
                errors.append(linked)
    return errors


def _origin(error: BaseException) -> tuple[object, ...]:
    """The error's text is left out, because it usually names the object."""
    frames = traceback.walk_tb(error.__traceback__)
    return type(error).__qualname__, *((frame.f_code.co_filename, line) for frame, line in frames)
