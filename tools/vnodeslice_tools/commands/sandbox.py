"""`vnodeslice sandbox`."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from vnodeslice_tools.commands import options
from vnodeslice_tools.commands.terminal import Output, clean_up_on_signals, print_json, say

app = typer.Typer(no_args_is_help=True, help="Run a real control plane, with vnodeslice in it, on loopback.")

Directory = Annotated[Path, typer.Option("--dir", help="The folder of the sandbox's files, data and logs.")]


@app.command(short_help="Start a new, empty sandbox.")
def up(
    directory: Directory = Path("sandbox"),
    replicas: Annotated[
        int, typer.Option(help="Replicas of the server. With 0, there is no APIService.")
    ] = 1,
    etcd_members: Annotated[int, typer.Option(help="Members of the server's own etcd.")] = 1,
    controller_manager: Annotated[
        bool, typer.Option("--controller-manager", help="Also run kube-controller-manager.")
    ] = False,
    events_etcd: Annotated[
        bool, typer.Option("--events-etcd", help="Store Events in a separate etcd.")
    ] = False,
    server_arg: Annotated[
        list[str] | None, typer.Option(help="An extra argument for `vnodeslice serve`. May be repeated.")
    ] = None,
    binaries: options.Binaries = None,
    kubernetes_version: options.KubernetesVersion = None,
    namespace: options.UnusedNamespace = None,
    kubeconfig: options.UnusedKubeconfig = None,
    context: options.UnusedContext = None,
    output: options.OutputFormat = Output.TEXT,
) -> None:
    """Start a new, empty sandbox, and return when its API responds through kube-apiserver."""
    from vnodeslice_tools.sandbox import Sandbox

    with clean_up_on_signals():
        sandbox = Sandbox.up(
            directory,
            replicas=replicas,
            etcd_members=etcd_members,
            controller_manager=controller_manager,
            events_etcd=events_etcd,
            server_args=server_arg or (),
            binaries=binaries,
            kubernetes_version=kubernetes_version,
            progress=say,
        )
    if output is Output.JSON:
        report = {
            "directory": str(sandbox.directory),
            "kubeconfig": str(sandbox.kubeconfig),
            "processes": sandbox.processes(),
        }
        print_json(report)
        return
    quoted = shlex.quote(str(sandbox.directory))
    print("The sandbox is up. To use it, and to stop it:")
    print(f'  export KUBECONFIG={quoted}/kubeconfig PATH={quoted}/bin:"$PATH"')
    print(f"  vnodeslice sandbox down --dir {quoted}")


@app.command(short_help="Restart one process of a sandbox.")
def restart(
    name: Annotated[str, typer.Argument(help="A name from sandbox.json, such as server-0 or etcd-0.")],
    directory: Directory = Path("sandbox"),
    namespace: options.UnusedNamespace = None,
    kubeconfig: options.UnusedKubeconfig = None,
    context: options.UnusedContext = None,
    output: options.OutputFormat = Output.TEXT,
) -> None:
    """Restart one process with the same port and data, stopping it first if it is running."""
    from vnodeslice_tools.sandbox import Sandbox

    process = Sandbox.open(directory).restart(name)
    text = f"{process.name} runs as process {process.pid} on port {process.port}."
    print(json.dumps(asdict(process)) if output is Output.JSON else text)


@app.command()
def down(
    directory: Directory = Path("sandbox"),
    namespace: options.UnusedNamespace = None,
    kubeconfig: options.UnusedKubeconfig = None,
    context: options.UnusedContext = None,
) -> None:
    """Stop the sandbox's processes. Its logs and data are kept."""
    from vnodeslice_tools.sandbox import Sandbox

    Sandbox.open(directory).down()
    print("The sandbox is down.")
