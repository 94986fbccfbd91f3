"""Options and habits that several commands share."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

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
    print(message, file=sys.stderr, flush=True)


def clean_up_on_signals() -> None:
    """Make SIGTERM and SIGHUP unwind the stack as Ctrl-C does. Only the first counts, so cleaning up ends."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def interrupt(number: int, _frame: object) -> None:
        for each in numbers:
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + number)

    for number in numbers:
        signal.signal(number, interrupt)
