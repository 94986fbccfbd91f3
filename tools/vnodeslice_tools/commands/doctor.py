"""`vnodeslice doctor`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from vnodeslice_tools.commands._shared import Context, Kubeconfig, Output, OutputFormat, ServerNamespace


def doctor(
    timeout: Annotated[int, typer.Option(min=1, max=60, help="Seconds to wait for each answer.")] = 10,
    namespace: ServerNamespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: OutputFormat = Output.TEXT,
) -> None:
    """Check the installation, its etcd and every ring, and say how to mend what is wrong.

    It changes nothing, and exits with 1 if a check fails.
    """
    from vnodeslice_tools.doctor import examine
    from vnodeslice_tools.doctor.findings import Status, as_text
    from vnodeslice_tools.doctor.gathering import gather

    facts = gather(kubeconfig, context, namespace, timeout)
    results = examine(facts)
    failed = any(finding.status is Status.FAILED for _, finding in results)
    if output is Output.JSON:
        checks = [{"check": check, **asdict(finding)} for check, finding in results]
        print(json.dumps({"namespace": facts.namespace, "failed": failed, "checks": checks}, indent=2))
    else:
        print(as_text(results))
    if failed:
        raise SystemExit(1)
