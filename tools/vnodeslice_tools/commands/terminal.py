"""Prints a command's results and progress, and handles the signals that interrupt it."""

import contextlib
import enum
import json
import signal
import sys
import threading
from collections.abc import Iterator

import msgspec

from vnodeslice_tools._text import printable

_SIGNAL_AGAIN_SECONDS = 0.1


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


class _Signalled(SystemExit):
    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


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
        raise _Signalled(number)

    def signal_again(dropped: "sys.UnraisableHookArgs") -> None:
        """Python drops what is raised in a finalizer or a weak reference's callback, and carries on."""
        if not isinstance(dropped.exc_value, _Signalled):
            previous_hook(dropped)
            return
        for each in numbers:
            signal.signal(each, interrupt)
        arguments = threading.get_ident(), dropped.exc_value.number
        threading.Timer(_SIGNAL_AGAIN_SECONDS, signal.pthread_kill, arguments).start()

    previous_hook, sys.unraisablehook = sys.unraisablehook, signal_again
    previous = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook
        for number, handler in previous.items():
            signal.signal(number, handler)
