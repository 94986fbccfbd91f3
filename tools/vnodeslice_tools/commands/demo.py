"""`vnodeslice demo`."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from vnodeslice_tools.commands._shared import (
    Binaries,
    KubernetesVersion,
    Output,
    OutputFormat,
    UnusedContext,
    UnusedKubeconfig,
    UnusedNamespace,
    clean_up_on_signals,
)


def demo(
    objects: Annotated[int, typer.Option(min=1, max=10_000, help="How many ConfigMaps to reconcile.")] = 1000,
    keep: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Put the sandbox in this folder, and leave it running.")
    ] = None,
    binaries: Binaries = None,
    kubernetes_version: KubernetesVersion = None,
    namespace: UnusedNamespace = None,
    kubeconfig: UnusedKubeconfig = None,
    context: UnusedContext = None,
    output: OutputFormat = Output.TEXT,
) -> None:
    """Run a sharded controller on a real control plane while replicas join, leave and die.

    It fails if any key was worked on by two replicas at once, or forgotten.
    """
    from vnodeslice_tools.demo import walkthrough

    with (
        clean_up_on_signals(),
        contextlib.redirect_stdout(sys.stderr if output is Output.JSON else sys.stdout),
    ):
        figures = walkthrough.run(
            objects=objects, keep=keep, binaries=binaries, kubernetes_version=kubernetes_version
        )
    if output is Output.JSON:
        print(json.dumps(figures, indent=2))
