"""What a check reports, and how that is printed."""

import enum
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from vnodeslice._kube.errors import printable

RUNBOOKS = "docs/operations/runbooks.md"


class Status(enum.StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Finding:
    status: Status
    message: str
    remedy: str = ""


def ok(message: str) -> Finding:
    return Finding(Status.OK, message)


def warning(message: str, remedy: str) -> Finding:
    return Finding(Status.WARNING, message, remedy)


def failed(message: str, remedy: str) -> Finding:
    return Finding(Status.FAILED, message, remedy)


def or_ok(problems: Iterable[Finding], message: str) -> Iterator[Finding]:
    """The problems, or else that all is well."""
    well = True
    for problem in problems:
        well = False
        yield problem
    if well:
        yield ok(message)


def as_text(results: list[tuple[str, Finding]]) -> str:
    width = max(len(check) for check, _ in results)
    lines, last_remedy = [], ""
    for check, finding in results:
        status = finding.status.upper() if finding.status is Status.FAILED else finding.status
        lines.append(f"{status:<7}  {check:<{width}}  {printable(finding.message)}")
        if finding.remedy and finding.remedy != last_remedy:
            lines.append(f"{'':<7}  {'':<{width}}  Remedy: {printable(finding.remedy)}")
        last_remedy = finding.remedy
    counts = Counter(finding.status for _, finding in results)
    return "\n".join([*lines, "", ", ".join(f"{counts[status]} {status}" for status in Status)])
