"""Draws an overview as lines of text, which are fully readable without colour. This module does no I/O."""

import math
import string
import textwrap
from collections import Counter
from datetime import datetime
from itertools import groupby
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from vnodeslice._kube.errors import printable
from vnodeslice_tools.health import true_condition
from vnodeslice_tools.inspecting.overview import Overview, SliceSummary
from vnodeslice_tools.shipped import Manifest, condition

_LETTERS = string.ascii_lowercase + string.ascii_uppercase + string.digits
_OTHERS = "*"
# Black text is readable on each of these xterm colours.
_COLOURS = (75, 114, 215, 176, 80, 222, 210, 147, 150, 218, 117, 180)
# The most urgent state comes first.
_MARKS = {
    "HeldBack": ("#", "bold white on red"),
    "Pending": (".", "bold white on red"),
    "Unopened": ("!", "bold white on red"),
    "Draining": (">", "bold reverse"),
    "Warming": ("~", ""),
}
_RARE_MARKS = {"Unopened": "not open", "HeldBack": "held back"}
_PROBLEM_CONDITIONS = {
    "CrashLoop": "red",
    "Degraded": "yellow",
    "MembersDiffer": "yellow",
    "HotSlice": "yellow",
}
_PROBLEM_LINES = 2
_BAND_ROWS = 4
_BAR_CELLS = 10
_MIN_EVENTS = 3

_Row = dict[str, Any]


def draw(overview: Overview, now: datetime, width: int, height: int | None, notice: str = "") -> list[Text]:
    """No line is wider than `width`. With a `height`, members and events are cut to fit it."""
    notices = [Text(printable(notice), "bold red")] if notice else []
    if overview.ring is None:
        lines = [
            Text(f"The Ring {overview.namespace}/{overview.name} is gone. Waiting for another."),
            *notices,
        ]
    else:
        vslices = overview.vslices()
        members, events = overview.member_rows(vslices), overview.event_rows()
        head = _head(overview, overview.ring, vslices)
        conditions = _conditions(overview.ring, vslices, width, None if height is None else _PROBLEM_LINES)
        lines = [*head, *_problem_counts(members, vslices), *conditions, *notices]
        lines += [Text(), *_band(overview, vslices, width)]
        member_lines = len(members)
        if height is not None:
            room = height - len(lines) - 4  # for two blank lines and two headings
            shown = max(0, min(len(events), max(room - member_lines, min(_MIN_EVENTS, room - 2))))
            events = events[len(events) - shown :]
            member_lines = max(1, room - shown + (0 if events else 2))
        lines += [Text(), *_members(overview, members, member_lines, width), *_events(events, now)]
    return [_cut(line, width) for line in lines[:height]]


def _head(overview: Overview, ring: Manifest, vslices: list[SliceSummary]) -> list[Text]:
    spec, phases = ring["spec"], Counter(vslice.phase for vslice in vslices)
    settings = f"by {spec['shardBy']}, balanced by {spec['balanceBy']}" + (", paused" * spec["paused"])
    return [
        Text.assemble((f"Ring {overview.namespace}/{overview.name}", "bold"), f"  sharded {settings}"),
        Text(
            f"Members: {len(overview.members):,}   Slices: {len(vslices):,}   "
            f"Moving: {phases['Warming'] + phases['Draining']:,}   Unowned: {phases['Pending']:,}"
        ),
    ]


def _problem_counts(members: list[_Row], vslices: list[SliceSummary]) -> list[Text]:
    counts = {
        "Not open": sum(member["unopened"] for member in members),
        "Held back": sum(vslice.crash_loop == "HeldBack" for vslice in vslices),
        "Failing keys": sum(member["failing"] for member in members),
        "Queued keys": sum(member["queued"] for member in members),
    }
    text = "   ".join(f"{title}: {count:,}" for title, count in counts.items() if count)
    return [Text(text, "bold")] if text else []


def _conditions(ring: Manifest, vslices: list[SliceSummary], width: int, max_lines: int | None) -> list[Text]:
    """The message of a problem ends with its cause, so it is wrapped instead of being cut at once."""
    lines = []
    # While Ready is False, Balanced only repeats it.
    if (ready := condition(ring, "Ready")).get("status") == "False":
        lines += _condition(ready["reason"], ready["message"], "red", width, max_lines)
    elif balanced := condition(ring, "Balanced"):
        colour = "green" if balanced["status"] == "True" else "yellow"
        unowned = any(vslice.phase == "Pending" for vslice in vslices)
        lines += _condition(balanced["reason"], balanced["message"], "red" if unowned else colour, width, 1)
    for name, colour in _PROBLEM_CONDITIONS.items():
        if found := true_condition(ring, name):
            lines += _condition(name, found["message"], colour, width, max_lines)
    return lines


def _condition(title: str, message: str, colour: str, width: int, max_lines: int | None) -> list[Text]:
    title = printable(title)
    text = f"{title}: {printable(message)}"
    parts = textwrap.wrap(text, max(width, 20), subsequent_indent="  ", break_on_hyphens=False)
    if max_lines is not None:
        parts[max_lines - 1 :] = [
            " ".join([*parts[max_lines - 1 : max_lines], *map(str.strip, parts[max_lines:])])
        ]
    lines = [Text(part) for part in parts if part]
    lines[0].stylize(colour, 0, len(title))
    return lines


def _band(overview: Overview, vslices: list[SliceSummary], width: int) -> list[Text]:
    """Draw the hash space. Each cell covers a fixed range, and shows the most urgent slice in that range."""
    columns = next((count for count in (128, 64, 32) if count + 5 <= width), 16)
    rows = next((count for count in (1, 2) if count * columns >= len(vslices)), _BAND_ROWS)
    cells, lines = rows * columns, []
    for row in range(rows):
        line = Text.assemble((f"0x{256 * row // rows:02x} ", "dim"))
        drawn = (
            _cell(
                overview, vslices[cell * len(vslices) // cells : math.ceil((cell + 1) * len(vslices) / cells)]
            )
            for cell in range(row * columns, (row + 1) * columns)
        )
        for (mark, style), run in groupby(drawn):
            line.append(mark * len(list(run)), style)
        lines.append(line)
    others = f"   {_OTHERS} others" if max(overview.numbers.values(), default=0) >= len(_LETTERS) else ""
    lines.append(Text(f"     letter: owner{others}   ~ warming   > draining   . unowned", "dim"))
    states = set(map(_state, vslices))
    if rare := [f"{_MARKS[state][0]} {meaning}" for state, meaning in _RARE_MARKS.items() if state in states]:
        lines.append(Text(f"     {'   '.join(rare)}", "dim"))
    return lines


def _state(vslice: SliceSummary) -> str:
    if vslice.crash_loop == "HeldBack":
        return "HeldBack"
    return "Unopened" if vslice.unopened else vslice.phase


def _cell(overview: Overview, vslices: list[SliceSummary]) -> tuple[str, str]:
    by_state = {_state(vslice): vslice for vslice in vslices}
    for state, (mark, style) in _MARKS.items():
        if state in by_state:
            return mark, style or _badge(overview, by_state[state].owner)[1]
    ((owner, _),) = Counter(vslice.owner for vslice in vslices).most_common(1)
    return _badge(overview, owner)


def _badge(overview: Overview, uid: str) -> tuple[str, str]:
    number = overview.numbers[uid]
    return _LETTERS[number : number + 1] or _OTHERS, f"color(16) on color({_colour(overview, uid)})"


def _colour(overview: Overview, uid: str) -> int:
    return _COLOURS[overview.numbers[uid] % len(_COLOURS)]


def _members(overview: Overview, members: list[_Row], max_lines: int, width: int) -> list[Text]:
    if not members:
        return [Text("No member has joined.")]
    loaded = any(member["load"] is not None for member in members)
    measure = "load" if loaded else "slices"
    largest = max(member[measure] or 0 for member in members)
    identity_counts = Counter(member["identity"] for member in members)
    problems = [name for name in ("unopened", "failing", "queued") if any(member[name] for member in members)]
    hidden: list[_Row] = []
    if len(members) > max_lines:
        members = sorted(members, key=_urgency, reverse=True)
        members, hidden = members[: max_lines - 1], members[max_lines - 1 :]
    titles = ["PHASE", "WEIGHT", "SLICES", "MOVING", *map(str.upper, problems), *["LOAD", "OBJECTS"] * loaded]
    table = [titles, *(_figures(member, problems)[: len(titles)] for member in members)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    heading, *figures = (
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table
    )
    # Replicas on one host share an identity, as does a restarted pod with its predecessor. Show their names.
    names = [printable(m["identity"] if identity_counts[m["identity"]] == 1 else m["name"]) for m in members]
    name_width = max(8, min(max(map(cell_len, names), default=0), width - len(heading) - _BAR_CELLS - 6))
    bar_cells = min(_BAR_CELLS, width - name_width - len(heading) - 6)
    lines = [Text(f"  {'IDENTITY':<{name_width}}  {heading}", "bold")]
    for member, name, text in zip(members, names, figures, strict=True):
        bar = "|" * round(bar_cells * (member[measure] or 0) / largest) if largest else ""
        line = Text.assemble(_badge(overview, member["uid"]), f" {_tail(name, name_width)}  {text}")
        lines.append(line.append(bar and f"  {bar}", f"color({_colour(overview, member['uid'])})"))
    if hidden:
        counts = [member["slices"] for member in hidden]
        spread = " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))
        lines.append(Text(f"  and {len(hidden):,} more, with {spread} slices each"))
    return lines


def _urgency(member: _Row) -> tuple[bool, bool, bool, float, int]:
    moving = member["arriving"] + member["departing"]
    return (
        bool(member["health"]),
        member["phase"] != "Active",
        moving > 0,
        member["load"] or 0,
        member["slices"],
    )


def _figures(member: _Row, problems: list[str]) -> list[str]:
    moves = (f"{sign}{member[way]}" for sign, way in (("+", "arriving"), ("-", "departing")) if member[way])
    load = member["load"]
    return [
        member["phase"],
        str(member["weight"]),
        str(member["slices"]),
        " ".join(moves),
        *(str(member[name] or "") for name in problems),
        "" if load is None else f"{load:.2f}" if load < 10_000 else f"{load:.1e}",
        "" if load is None else str(member["objects"]),
    ]


def _events(events: list[dict[str, str]], now: datetime) -> list[Text]:
    lines = [Text(), Text("  AGE  EVENT", "bold")] if events else []
    for event in events:
        age = _age((now - datetime.fromisoformat(event["time"])).total_seconds())
        reason = (printable(event["reason"]), "yellow" if event["type"] == "Warning" else "")
        lines.append(Text.assemble(f"{age:>5}  ", reason, f": {printable(event['message'])}"))
    return lines


def _age(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(0, int(seconds))}s"


def _tail(text: str, width: int) -> str:
    """Pad or truncate to `width` cells. Truncation drops the start, since pod names differ at the end."""
    if cell_len(text) > width:
        text = text[-width:]
        while cell_len(text) > width - 2:
            text = text[1:]
        text = f"..{text}"
    return text + " " * (width - cell_len(text))


def _cut(line: Text, width: int) -> Text:
    line.rstrip()
    if line.cell_len > width:
        line.truncate(max(0, width - 2))
        line.append("..")
    return line
