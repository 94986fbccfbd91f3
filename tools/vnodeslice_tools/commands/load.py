"""`vnodeslice load` and `vnodeslice load report`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from vnodeslice_tools._text import printable
from vnodeslice_tools.commands import options
from vnodeslice_tools.commands.terminal import Output, clean_up_on_signals, print_json, print_result, say
from vnodeslice_tools.errors import ToolError


class _RunByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, *ctx.help_option_names):
            args = ["run", *args]
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=_RunByDefault,
    no_args_is_help=True,
    help="Measure the server under load. `vnodeslice load SCENARIO` is short for `load run SCENARIO`.",
)


@app.command()
def run(
    scenario: Annotated[
        str,
        typer.Argument(
            help="A scenario file, or a built-in one: smoke, through-apiserver, direct, overload, recovery, "
            "envelope, growth."
        ),
    ],
    results: Annotated[Path, typer.Option(help="The folder for results, one subfolder per run.")] = Path(
        "load-results"
    ),
    only: Annotated[
        list[str] | None, typer.Option(help="Run only the phase with this name. May be repeated.")
    ] = None,
    scale: Annotated[
        float,
        typer.Option(min=0.001, max=100, help="Multiply the members, newcomers, slices and join rate."),
    ] = 1,
    check: Annotated[
        bool, typer.Option("--check", help="Only validate the scenario, and print it with its defaults.")
    ] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Save CPU profiles of the replicas. Needs py-spy.")
    ] = False,
    kubeconfig: Annotated[
        Path | None, typer.Option(help="Run against this cluster. Default: a new sandbox.")
    ] = None,
    context: Annotated[str | None, typer.Option(help="Run against this context's cluster.")] = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="The namespace to use. Default: the context's.")
    ] = None,
    binaries: options.Binaries = None,
    output: options.OutputFormat = Output.TEXT,
) -> None:
    """Run a load scenario on a sandbox or a cluster. Exits with 1 if an objective is missed."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    from vnodeslice._api.names import dns_label_problems
    from vnodeslice_tools.load import scenario_parser, scenario_runner, targets
    from vnodeslice_tools.load.profiles import find_profiler
    from vnodeslice_tools.load.results import PhaseResult
    from vnodeslice_tools.load.summary import describe

    plan, on_cluster = scenario_parser.read_scenario(scenario), kubeconfig is not None or context is not None
    if only:
        plan = scenario_parser.only(plan, only)
    plan = scenario_parser.scaled(plan, scale)
    sandbox_only = {
        "route: direct": plan.route == "direct",
        "restart": any(p.restart for p in plan.phases),
        "freeze": any(p.freeze for p in plan.phases),
        "--profile": profile,
    }
    if on_cluster and (needs := [what for what, requested in sandbox_only.items() if requested]):
        raise ToolError(f"{needs[0]} needs a sandbox; omit --kubeconfig and --context")
    if namespace is not None and not on_cluster:
        raise ToolError("--namespace needs an existing cluster; select one with --kubeconfig or --context")
    if namespace is not None and (problems := dns_label_problems(namespace)):
        raise ToolError(f"--namespace {namespace!r}: {problems[0]}")
    if check:
        print_json(plan)
        return
    profiler = find_profiler() if profile else None
    folder = scenario_runner.new_folder(results, plan)
    open_target: scenario_runner.OpenTarget = partial(
        targets.temporary_sandbox, plan, binaries, folder / "replicas.log"
    )
    if on_cluster:
        open_target = partial(targets.existing_cluster, kubeconfig, context, namespace)
    console, last = Console(stderr=True), ""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        disable=not console.is_terminal,
    )
    task = bar.add_task("")

    def show(what: str, done: float, total: float) -> None:
        nonlocal last
        if not console.is_terminal and last != (last := what):
            say(what)
        bar.update(task, description=what, completed=min(done, total * 0.999), total=total)

    def finished(phase: PhaseResult) -> None:
        if output is Output.TEXT:
            bar.stop()
            print(describe(phase), flush=True)
            bar.start()

    try:
        with clean_up_on_signals(), bar:
            record = scenario_runner.run(
                plan, open_target, folder, profiler=profiler, show=show, finished=finished
            )
    finally:
        if not any(folder.iterdir()):
            folder.rmdir()
    verdict = "Passed" if record.passed else "FAILED"
    print_result(output, record, printable(f"{verdict}. The results are in {folder}"))
    if not record.passed:
        raise SystemExit(1)


@app.command(short_help="Write an HTML report on a series of runs.")
def report(
    directory: Annotated[Path, typer.Argument(help="The folder of results.")] = Path("load-results"),
    file: Annotated[
        Path | None, typer.Option(help="The page to write. Default: report.html in that folder.")
    ] = None,
    kubeconfig: options.UnusedKubeconfig = None,
    context: options.UnusedContext = None,
    namespace: options.UnusedNamespace = None,
    output: options.OutputFormat = Output.TEXT,
) -> None:
    """Write one HTML page with the trend of each indicator, any regressions, and the envelope."""
    from vnodeslice_tools.load import html_report, trends

    runs = trends.read_runs(directory, warn=say)
    file = file or directory / "report.html"
    file.write_text(html_report.render(runs), encoding="utf-8")
    regressions = trends.regressions(runs)
    text = printable(f"Wrote {file}. Runs: {len(runs)}. Regressions: {len(regressions)}.")
    print_result(output, {"file": str(file), "runs": len(runs), "regressions": regressions}, text)
