"""Formats the results of a phase for a terminal."""

import textwrap

from vnodeslice_tools._text import printable, table
from vnodeslice_tools.load.indicators import LABELS, format_value
from vnodeslice_tools.load.results import PhaseResult


def describe(phase: PhaseResult) -> str:
    verdict = f"MISSED {', '.join(phase.misses)}" if phase.misses else "met"
    indicators = [["INDICATOR", "VALUE", "OBJECTIVE", "SAMPLES", ""]]
    for name, each in phase.indicators.items():
        if each.value is not None:
            note = " ".join(filter(None, ["MISSED" * each.missed, each.of]))
            objective = "any" if each.objective is None else format_value(name, each.objective)
            samples = f"{each.samples:,}" if each.samples else ""
            indicators.append([LABELS[name], format_value(name, each.value), objective, samples, note])
    processes = [["PROCESS", "CORES REACHING", "CORES HOLDING", "PEAK MEMORY"]]
    for name, use in phase.processes.items():
        processes.append(
            [name, f"{use.cores_reaching:.2f}", f"{use.cores_holding:.2f}", f"{use.peak_bytes / 1e6:,.0f} MB"]
        )
    if phase.machine_cores_holding is not None:
        processes.append(["the whole machine", "", f"{phase.machine_cores_holding:.2f}", ""])
    parts = [table(indicators), table(processes)]
    if phase.state.newcomers:
        parts.append(
            f"Of {phase.offered_members:,} members that tried to join, {phase.members:,} were registered."
        )
    if phase.connections:
        parts.append(
            f"The replicas had {' and '.join(f'{n:,}' for n in phase.connections.values())} connections."
        )
    if phase.loop_lag_at_most is not None:
        parts.append(f"The replicas' event loop lag was at most {format_value('', phase.loop_lag_at_most)}.")
    if phase.failed_attempts:
        counts = ", ".join(f"{what} ({count:,})" for what, count in sorted(phase.failed_attempts.items()))
        parts.append(f"Attempts that failed and were retried: {counts}")
    if not phase.settled:
        parts.append("The phase timed out before it had settled.")
    return (
        printable(f"{phase.title}: {verdict}, in {phase.seconds:g} s\n")
        + textwrap.indent("\n".join(parts), "  ")
        + "\n"
    )
