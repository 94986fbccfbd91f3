"""Options and helpers that several commands share."""

import contextlib
import enum
import json
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from vnodeslice_tools._text import printable


class Output(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


Kubeconfig = Annotated[Path | None, typer.Option(help="The kubeconfig file. Default: as for kubectl.")]
Context = Annotated[str | None, typer.Option(help="The kubeconfig context. Default: the current context.")]
# Commands that use no cluster accept these flags too, as kubectl's do, so that a shell alias can add them.
_UNUSED = "Ignored by this command."
UnusedKubeconfig = Annotated[Path | None, typer.Option("--kubeconfig", help=_UNUSED)]
UnusedContext = Annotated[str | None, typer.Option("--context", help=_UNUSED)]
UnusedNamespace = Annotated[str | None, typer.Option("--namespace", "-n", help=_UNUSED)]
OutputFormat = Annotated[Output, typer.Option("--output", "-o", help="The output format.")]
ServerNamespace = Annotated[
    str | None,
    typer.Option(
        "--namespace",
        "-n",
        help="The server's namespace. Default: where it is installed, else vnodeslice-system.",
    ),
]
Binaries = Annotated[
    Path | None,
    typer.Option(
        help="A folder with any of etcd, etcdctl, kube-apiserver, kube-controller-manager and kubectl. "
        "Those that it lacks are downloaded. Default: $VNODESLICE_BINARIES."
    ),
]
KubernetesVersion = Annotated[
    str | None,
    typer.Option(
        help="The Kubernetes release to download, such as 1.30. Default: $VNODESLICE_KUBERNETES_VERSION."
    ),
]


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
