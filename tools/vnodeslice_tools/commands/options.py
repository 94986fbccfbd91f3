"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from vnodeslice_tools.commands.terminal import Output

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
