"""Checks how much of the server's budgets is used."""

from collections.abc import Iterator

from vnodeslice_tools.doctor.check_results import CheckResult, or_ok, warning
from vnodeslice_tools.doctor.facts import Facts, Unknown

WARNING_SHARE = 0.9


def usage(facts: Facts) -> Iterator[CheckResult]:
    limits = {
        (each.labels["budget"], each.labels["scope"]): each.value for each in facts.metric("budget_limit")
    }
    if not limits:
        raise Unknown("the server is of a version that has no budgets", "Upgrade it.")
    problems = []
    for sample in facts.metric("budget_used"):
        budget, scope, namespace = (sample.labels[name] for name in ("budget", "scope", "budget_namespace"))
        if sample.value and sample.value >= WARNING_SHARE * (limit := limits[budget, scope]):
            if scope == "server":
                who, flag = "the server uses", f"--max-{budget}"
            else:
                who = f"the namespace {namespace} uses" if namespace else "requests for all namespaces use"
                flag = f"--max-namespace-{budget}"
            remedy = f"Remove what is not needed, or raise the server's {flag} and its memory limit."
            problems.append(warning(f"{who} {sample.value:,.0f} of {limit:,.0f} {budget}", remedy))
    yield from or_ok(problems, f"each is less than {WARNING_SHARE:.0%} used")
