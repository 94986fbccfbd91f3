"""The result of a check, and its text format."""

import enum
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from vnodeslice._kube.errors import printable

RUNBOOKS = "docs/operations/runbooks.md"


class CheckStatus(enum.StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class CheckResult:
    status: CheckStatus
    message: str
    remedy: str = ""


def ok(message: str) -> CheckResult:
    return CheckResult(CheckStatus.OK, message)


def warning(message: str, remedy: str) -> CheckResult:
    return CheckResult(CheckStatus.WARNING, message, remedy)


def failed(message: str, remedy: str) -> CheckResult:
    return CheckResult(CheckStatus.FAILED, message, remedy)


def or_ok(problems: Iterable[CheckResult], message: str) -> Iterator[CheckResult]:
    """Yield the problems or, if there are none, one ok result with this message."""
    healthy = True
    for problem in problems:
        healthy = False
        yield problem
    if healthy:
        yield ok(message)


def as_text(results: list[tuple[str, CheckResult]]) -> str:
    width = max(len(check) for check, _ in results)
    lines, last_remedy = [], ""
    for check, result in results:
        status = result.status.upper() if result.status is CheckStatus.FAILED else result.status
        lines.append(f"{status:<7}  {check:<{width}}  {printable(result.message)}")
        if result.remedy and result.remedy != last_remedy:
            lines.append(f"{'':<7}  {'':<{width}}  Remedy: {printable(result.remedy)}")
        last_remedy = result.remedy
    counts = Counter(result.status for _, result in results)
    return "\n".join([*lines, "", ", ".join(f"{counts[status]} {status}" for status in CheckStatus)])
