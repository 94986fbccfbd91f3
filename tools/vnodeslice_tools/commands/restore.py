"""`vnodeslice prepare-restore`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from vnodeslice_certs import write_file
from vnodeslice_tools.commands import options
from vnodeslice_tools.commands.terminal import Output, print_result
from vnodeslice_tools.errors import ToolError


def prepare_restore(
    snapshot: Annotated[Path, typer.Argument(help="A file from `etcdctl snapshot save`. It is only read.")],
    prepared: Annotated[Path, typer.Argument(help="The file to create, for `etcdctl snapshot restore`.")],
    above: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=2**62,
            help="A revision to exceed, in case this clock is behind that of an earlier restore.",
        ),
    ] = None,
    namespace: options.UnusedNamespace = None,
    kubeconfig: options.UnusedKubeconfig = None,
    context: options.UnusedContext = None,
    output: options.OutputFormat = Output.TEXT,
) -> None:
    """Copy a snapshot of vnodeslice's etcd, raising its revision above every token and removing all Members.

    Use each prepared file for one restore only. The runbook is in docs/operations/runbooks.md.
    """
    from vnodeslice_tools.restore.snapshot import prepare

    if prepared.exists():
        raise ToolError(f"{prepared} already exists; choose a new file name")
    if not prepared.parent.is_dir():
        raise ToolError(f"there is no folder {prepared.parent}")
    result = prepare(snapshot, now_microseconds=time.time_ns() // 1000, above=above)
    write_file(prepared, result.data, private=True)
    report = {
        "snapshotRevision": result.old_revision,
        "revision": result.revision,
        "keptKeys": result.kept_keys,
        "droppedKeys": result.dropped_keys,
    }
    text = (
        f"Raised the revision from {result.old_revision} to {result.revision}. "
        f"Kept {result.kept_keys} keys, and dropped {result.dropped_keys} that were attached to leases."
    )
    print_result(output, report, text)
