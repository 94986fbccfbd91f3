"""The CLI. Each module declares arguments, and imports its implementation lazily to keep start-up fast."""

from importlib import metadata
from typing import Annotated

import typer

from vnodeslice_server.serving.command import serve
from vnodeslice_tools.commands import (
    apiservice,
    certs,
    demo,
    doctor,
    inspect,
    install,
    load,
    restore,
    sandbox,
)

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(requested: bool) -> None:
    if requested:
        print(metadata.version("vnodeslice"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Let every replica of a Kubernetes controller work at once.

    As with kubectl, --kubeconfig, --context and -n may come before the command or after it.
    """


app.command(short_help="Watch replicas join, leave and die, on loopback.")(demo.demo)
app.command()(serve)
app.add_typer(sandbox.app, name="sandbox", short_help="Run a real control plane on loopback.")
app.command()(install.install)
app.command()(install.uninstall)
app.add_typer(certs.app, name="certs", short_help="Issue, inspect and rotate certificates.")
app.add_typer(
    apiservice.app, name="apiservice", short_help="Register or unregister the API, for the Helm chart."
)
app.command(short_help="Watch who owns what in a ring, and what moves.")(inspect.top)
app.command()(inspect.why)
app.command(short_help="Check the installation and every ring.")(doctor.doctor)
app.command(short_help="Make a snapshot of etcd safe to restore.")(restore.prepare_restore)
app.add_typer(load.app, name="load", short_help="Run load tests, and report on them.")
