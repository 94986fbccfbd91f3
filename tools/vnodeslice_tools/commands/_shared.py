"""Options and habits that several commands share."""

import contextlib
import enum
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from vnodeslice_tools._text import printable


class Output(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


Kubeconfig = Annotated[Path | None, typer.Option(help="The kubeconfig file. Default: as for kubectl.")]
Context = Annotated[str | None, typer.Option(help="The kubeconfig's context. Default: its current one.")]
# Like kubectl, a command that reaches none of the user's clusters still takes these, so that an alias can.
_UNUSED = "Without effect on this command."
UnusedKubeconfig = Annotated[Path | None, typer.Option("--kubeconfig", help=_UNUSED)]
UnusedContext = Annotated[str | None, typer.Option("--context", help=_UNUSED)]
UnusedNamespace = Annotated[str | None, typer.Option("--namespace", "-n", help=_UNUSED)]
OutputFormat = Annotated[Output, typer.Option("--output", "-o", help="The format of the report.")]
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
        help="A folder whose etcd, etcdctl, kube-apiserver, kube-controller-manager and kubectl, where it "
        "has them, are used instead of downloads. Default: $VNODESLICE_BINARIES."
    ),
]
KubernetesVersion = Annotated[
    str | None,
    typer.Option(
        help="The Kubernetes release to download, such as 1.30. Default: $VNODESLICE_KUBERNETES_VERSION."
    ),
]


def say(message: str) -> None:
    """Report progress, away from the output that a script would read."""
    print(printable(message), file=sys.stderr, flush=True)


@contextlib.contextmanager
def clean_up_on_signals() -> Iterator[None]:
    """Make SIGTERM and SIGHUP unwind the block as Ctrl-C does. Only the first counts, so cleaning up ends."""
    # One that is ignored, as under nohup, stays so.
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
