"""`vnodeslice demo`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from vnodeslice_tools.commands import options
from vnodeslice_tools.commands.terminal import Output, clean_up_on_signals, print_json


def demo(
    objects: Annotated[int, typer.Option(min=1, max=10_000, help="How many ConfigMaps to reconcile.")] = 1000,
    keep: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Put the sandbox in this folder, and leave it running.")
    ] = None,
    binaries: options.Binaries = None,
    kubernetes_version: options.KubernetesVersion = None,
    namespace: options.UnusedNamespace = None,
    kubeconfig: options.UnusedKubeconfig = None,
    context: options.UnusedContext = None,
    output: options.OutputFormat = Output.TEXT,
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
        print_json(figures)
