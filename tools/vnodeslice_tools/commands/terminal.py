"""Prints a command's results and progress, and handles the signals that interrupt it."""

import contextlib
import enum
import json
import signal
import sys
from collections.abc import Iterator

import msgspec

from vnodeslice_tools._text import printable


class Output(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


def print_json(value: object) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=2))


def print_result(output: Output, value: object, text: str) -> None:
    if output is Output.JSON:
        print_json(value)
    else:
        print(text)


def say(message: str) -> None:
    """Print progress to standard error, apart from the output that a script would read."""
    print(printable(message), file=sys.stderr, flush=True)


@contextlib.contextmanager
def clean_up_on_signals() -> Iterator[None]:
    """Make SIGTERM and SIGHUP unwind the block like Ctrl-C. Later signals are ignored so cleanup finishes."""
    # A signal that is already ignored, as under nohup, stays ignored.
    numbers = [
        n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN
    ]

    def interrupt(number: int, _frame: object) -> None:
        for each in numbers:
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + number)

    previous = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
