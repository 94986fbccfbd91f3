"""`vnodeslice doctor`."""

from typing import Annotated

import typer

from vnodeslice_tools.commands import options
from vnodeslice_tools.commands.terminal import Output, print_result


def doctor(
    timeout: Annotated[int, typer.Option(min=1, max=60, help="Seconds to wait for each response.")] = 10,
    namespace: options.ServerNamespace = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    output: options.OutputFormat = Output.TEXT,
) -> None:
    """Check the installation, its etcd and every ring, and say how to fix each problem.

    It changes nothing, and exits with 1 if a check fails.
    """
    from vnodeslice_tools.doctor import run_checks
    from vnodeslice_tools.doctor.check_results import CheckStatus, as_text
    from vnodeslice_tools.doctor.collector import collect_facts

    facts = collect_facts(kubeconfig, context, namespace, timeout)
    results = run_checks(facts)
    failed = any(result.status is CheckStatus.FAILED for _, result in results)
    checks = [{"check": check, **vars(result)} for check, result in results]
    print_result(output, {"namespace": facts.namespace, "failed": failed, "checks": checks}, as_text(results))
    if failed:
        raise SystemExit(1)
