"""Lists a ring's failing keys, and says what the list may lack. This module does no I/O."""

from dataclasses import dataclass
from typing import Any, Self

from vnodeslice._api.kinds import FailingKey
from vnodeslice_tools._text import table
from vnodeslice_tools.health import health_of, reports_health
from vnodeslice_tools.shipped import Manifest, condition

_MEMBERS_NAMED = 5


@dataclass(kw_only=True)
class MemberFailures:
    name: str
    address: str
    reports: bool
    count: int
    keys: list[FailingKey]
    cut_because: str = ""
    """The reason why the member's health port did not give the rest of its keys."""

    @classmethod
    def from_status(cls, member: Manifest) -> Self:
        health = health_of(member)
        return cls(
            name=member["metadata"]["name"],
            address=member["spec"].get("address", ""),
            reports=reports_health(member),
            count=max(health.failing_count, len(health.failing)),
            keys=health.failing,
        )

    @property
    def cut(self) -> bool:
        return self.count > len(self.keys)


def report(ring: Manifest, members: list[MemberFailures]) -> dict[str, Any]:
    """Return the output of `-o json`."""
    keys = sorted(
        (each.key, each.controller, member.name, each.error) for member in members for each in member.keys
    )
    return {
        "namespace": ring["metadata"]["namespace"],
        "ring": ring["metadata"]["name"],
        "count": sum(member.count for member in members),
        "complete": all(member.reports and not member.cut for member in members),
        "keys": [dict(zip(("key", "controller", "member", "error"), each, strict=True)) for each in keys],
        "notes": _notes(ring, members),
    }


def as_text(found: dict[str, Any]) -> str:
    """Format the result of `report`."""
    count, fields = found["count"], ("key", "member", "controller", "error")
    rows = [[each[name] for name in fields] for each in found["keys"]]
    total = f"{count:,} {'key is' if count == 1 else 'keys are'} failing."
    if len(rows) < count:
        total = f"{total} The list is cut, and shows {len(rows):,}."
    summary = table(
        [[line] for line in (total if count else "No member reports a failing key.", *found["notes"])]
    )
    return f"{table([[name.upper() for name in fields], *rows])}\n\n{summary}" if rows else summary


def _notes(ring: Manifest, members: list[MemberFailures]) -> list[str]:
    cut = sorted((member for member in members if member.cut), key=lambda member: -member.count)
    notes = [
        f"Only {len(member.keys):,} of {member.count:,} on {member.name} are listed: {member.cut_because}."
        for member in cut[:_MEMBERS_NAMED]
    ]
    if len(cut) > _MEMBERS_NAMED:
        notes.append(f"Other members whose lists are cut: {len(cut) - _MEMBERS_NAMED:,}.")
    if silent := [member.name for member in members if not member.reports]:
        more = f" and {len(silent) - _MEMBERS_NAMED:,} more" if len(silent) > _MEMBERS_NAMED else ""
        notes.append(
            "These members do not report failing keys, because their library is too old: "
            f"{', '.join(silent[:_MEMBERS_NAMED])}{more}. Check their logs."
        )
    if (ready := condition(ring, "Ready")).get("status") == "False":
        notes.append(
            f"The Ring is not Ready ({ready['reason']}), so other keys may have no worker. {ready['message']}"
        )
    return notes
