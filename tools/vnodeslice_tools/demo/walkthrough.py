"""The demo's steps, and the summary that it prints at the end."""

import math
import shlex
import shutil
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vnodeslice_tools._text import printable
from vnodeslice_tools.cluster import TimedOut
from vnodeslice_tools.demo.fleet import DemoFleet
from vnodeslice_tools.demo.replica import WORK_SECONDS
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.history import Kind, Verdict, Work
from vnodeslice_tools.sandbox import Sandbox

_NAMESPACE = "demo"
_LEASE_SECONDS = 10
_SLICE_ROWS = 5
_FINDINGS_SHOWN = 10

Figures = dict[str, float]


@dataclass(frozen=True)
class Kill:
    member: str
    time: float


def run(*, objects: int, keep: Path | None, binaries: Path | None, kubernetes_version: str | None) -> Figures:
    """Run the demo, and raise ToolError on a violation. The sandbox is left running only with `keep`."""
    directory = keep or Path(tempfile.mkdtemp(prefix="vnodeslice-demo-"))
    sandbox = None
    kept = keep_logs = False
    try:
        _heading("A real control plane on loopback")
        sandbox = Sandbox.up(
            directory,
            binaries=binaries,
            kubernetes_version=kubernetes_version,
            end_with_caller=keep is None,
            progress=_print,
        )
        _heading(f"A Ring and {objects:,} ConfigMaps")
        with DemoFleet(
            sandbox, _NAMESPACE, objects=objects, ring_spec={"leaseDurationSeconds": _LEASE_SECONDS}
        ) as fleet:
            figures = _run_steps(sandbox, fleet)
        kept = keep is not None
    except ToolError as error:
        keep_logs = (directory / "logs").is_dir()
        hint = f"\nThe logs and records are in {directory}." if keep_logs else ""
        raise ToolError(f"{error}{hint}") from None
    finally:
        if sandbox and not kept:
            sandbox.down()
        if keep is None:
            shutil.rmtree(directory / "data" if keep_logs else directory, ignore_errors=True)
    _print(_how_to_explore(sandbox, fleet) if kept else _how_to_keep())
    return figures


def _run_steps(sandbox: Sandbox, fleet: DemoFleet) -> Figures:
    kill = timed_out = None
    try:
        _heading("One replica takes every slice")
        fleet.start("demo-0")
        _settle_and_show(sandbox, fleet)

        _heading("Two more join, and each is handed its share")
        fleet.start("demo-1")
        fleet.start("demo-2")
        _settle_and_show(sandbox, fleet)

        _heading("demo-0 gets SIGTERM, and hands its slices over before it exits")
        fleet.terminate("demo-0")
        _settle_and_show(sandbox, fleet)

        _heading(f"demo-1 gets SIGKILL, and its slices move once its {_LEASE_SECONDS} s lease has run out")
        kill = Kill("demo-1", fleet.kill("demo-1"))
        _settle_and_show(sandbox, fleet)
    except TimedOut as error:
        timed_out = error
    verdict = fleet.verdict()
    _heading("From the replicas' own records")
    figures = summarize(fleet.keys, fleet.history(), verdict, kill)
    if timed_out:
        raise timed_out
    return figures


def summarize(keys: Sequence[str], history: list[Work], verdict: Verdict, kill: Kill | None) -> Figures:
    """Print the summary, and raise ToolError if the history checker found a violation."""
    forgotten = {finding.key for finding in verdict.of(Kind.UNOWNED, Kind.UNRECONCILED)}
    writes = sum(len(work.writes) for work in history)
    figures: Figures = {
        "reconciles": len(history),
        "keys": len(keys),
        "keysCovered": len(keys) - len(forgotten),
        "overlaps": len(verdict.of(Kind.OVERLAP)),
        "badTokens": len(verdict.of(Kind.TOKEN_WENT_BACK, Kind.TOKEN_SHARED, Kind.STALE_WRITE)),
        "writes": writes,
        "missedWrites": len(verdict.of(Kind.MISSED_WRITE)),
    }
    rows = {
        "reconciles": f"{len(history):,}, of {WORK_SECONDS * 1000:.0f} ms each, back to back on every key",
        "keys covered": f"{figures['keysCovered']:,} of {len(keys):,}",
        "overlaps": f"{figures['overlaps']:,}",
        "bad tokens": f"{figures['badTokens']:,}",
        "missed writes": f"{figures['missedWrites']:,} of {writes:,}",
    }
    pauses, failovers = [], []
    for handoff in verdict.handoffs:
        if kill and handoff.before.member == kill.member and handoff.after.start > kill.time:
            failovers.append(handoff.after.start - kill.time)
        else:
            pauses.append(handoff.pause)
    if pauses:
        median, p99 = statistics.median(pauses), sorted(pauses)[math.ceil(0.99 * len(pauses)) - 1]
        figures |= {"pauseMedianSeconds": median, "pauseP99Seconds": p99}
        rows["handoff pause"] = (
            f"median {median * 1000:,.0f} ms, p99 {p99 * 1000:,.0f} ms, in {len(pauses):,} moves"
        )
    if failovers:
        figures["failoverSeconds"] = max(failovers)
        rows["failover time"] = (
            f"{max(failovers):.1f} s from the kill until all its {len(failovers):,} keys were reconciled "
            f"(lease: {_LEASE_SECONDS} s)"
        )
    for name, value in rows.items():
        _print(f"{name:<15}{value}")
    if verdict.findings:
        shown = "\n".join(f"  {finding}" for finding in verdict.findings[:_FINDINGS_SHOWN])
        raise ToolError(f"the history has {len(verdict.findings):,} violations, starting with:\n{shown}")
    return figures


def _settle_and_show(sandbox: Sandbox, fleet: DemoFleet) -> None:
    fleet.settle()
    _print("$ kubectl get rings,members")
    _print(sandbox.kubectl("get", "rings,members", "-n", _NAMESPACE).stdout)
    _print("$ kubectl get virtualnodeslices")
    header, *rows = sandbox.kubectl("get", "virtualnodeslices", "-n", _NAMESPACE).stdout.splitlines()
    # The sample is spread over the ring, because neighbouring slices often have the same owner.
    sample = rows[:: max(1, len(rows) // _SLICE_ROWS)][:_SLICE_ROWS]
    _print("\n".join([header, *sample, f"({len(sample)} of {len(rows)} rows)"]))


def _command() -> str:
    """Return the `vnodeslice` command in a form that works even if its folder is not on the PATH."""
    script = Path(sys.executable).with_name("vnodeslice")
    if shutil.which("vnodeslice") == str(script):
        return "vnodeslice"
    return (
        shlex.quote(str(script)) if script.exists() else f"{shlex.quote(sys.executable)} -m vnodeslice_tools"
    )


def _how_to_keep() -> str:
    return (
        "\nEverything has been cleaned up. To keep a sandbox to explore:\n"
        f"  {_command()} demo --keep sandbox        # this one, with its Ring and ConfigMaps\n"
        f"  {_command()} sandbox up --dir sandbox   # an empty one"
    )


def _how_to_explore(sandbox: Sandbox, fleet: DemoFleet) -> str:
    directory = shlex.quote(str(sandbox.directory))
    replica = (
        f"{shlex.quote(sys.executable)} -m vnodeslice_tools.demo.replica mine {directory}/run/mine.jsonl"
    )
    return (
        "\nThe replicas have stopped, and the sandbox is still up. To start a replica, look, and clean up:\n"
        f"  KUBECONFIG={shlex.quote(str(fleet.kubeconfig))} {replica} &\n"
        f"  {directory}/bin/kubectl --kubeconfig {directory}/kubeconfig -n {_NAMESPACE} get rings,members\n"
        f"  kill $!; wait; {_command()} sandbox down --dir {directory}"
    )


def _heading(title: str) -> None:
    print(f"\n\033[1m== {title}\033[0m" if sys.stdout.isatty() else f"\n== {title}", flush=True)


def _print(text: str) -> None:
    print(printable(text), flush=True)
