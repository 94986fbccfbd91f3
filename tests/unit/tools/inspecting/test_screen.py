"""How `top` draws states that are too brief to capture on a real ring."""

from datetime import UTC, datetime

import pytest
from rich.cells import cell_len

from tests.unit.tools import ring_objects
from vnodeslice_tools.inspecting.overview import Overview
from vnodeslice_tools.inspecting.screen import draw

NOW = datetime(2026, 1, 1, 0, 5, tzinfo=UTC)


def ring(slices):
    view = Overview("shop", "web")
    spec = {"slices": slices, "shardBy": "Name", "balanceBy": "Count", "paused": False}
    view.observe("rings", {"metadata": {"uid": "ring"}, "spec": spec, "status": {}})
    return view


def member(view, name, *, deleted=False, identity=None, **status):
    spec, status = {"identity": identity or name, "weight": 100}, {"phase": "Active", **status}
    view.observe(
        "members", {"metadata": {"uid": name, "name": name}, "spec": spec, "status": status}, deleted=deleted
    )


def vslice(view, index, owner, phase="Active", target=None):
    status = {"phase": phase, "owner": {"uid": owner}, **({"target": {"uid": target}} if target else {})}
    view.observe(
        "virtualnodeslices", {"metadata": {"uid": index}, "spec": {"index": index}, "status": status}
    )


def event(view, name, message, ring="ring"):
    fields = {"involvedObject": {"uid": ring}, "lastTimestamp": "2026-01-01T00:00:00Z", "reason": "Test"}
    view.observe("events", {"metadata": {"uid": name, "name": name}, "message": message, **fields})


def plain(view, width=80, height=24):
    return [line.plain for line in draw(view, NOW, width, height)]


def test_the_screen_is_readable_without_colour():
    view = ring(8)
    member(view, "web-0", load={"cost": 2.5, "objects": 1200})
    member(view, "web-1", load={"cost": 0.5, "objects": 300})
    for index, state in enumerate([(), (), ("Warming", "web-1"), ("Draining", "web-1")]):
        vslice(view, index, "web-0", *state)
    vslice(view, 4, "web-1")
    vslice(view, 5, "vanished")
    vslice(view, 7, "web-1")
    event(view, "ours", "Joined.")
    event(view, "old", "Of an earlier Ring.", ring="earlier")
    assert plain(view) == [
        "Ring shop/web  sharded by Name, balanced by Count",
        "Members: 2   Slices: 8   Moving: 2   Unowned: 2",
        "",
        "0x00 aaaaaaaaaaaaaaaa~~~~~~~~>>>>>>>>bbbbbbbb................bbbbbbbb",
        "     letter: owner   ~ warming   > draining   . unowned",
        "",
        "  IDENTITY  PHASE   WEIGHT  SLICES  MOVING  LOAD  OBJECTS",
        "a web-0     Active     100       4      -2  2.50     1200  ||||||||||",
        "b web-1     Active     100       2      +2  0.50      300  ||",
        "",
        "  AGE  EVENT",
        "   5m  Test: Joined.",
    ]


def test_a_member_keeps_its_letter_while_others_come_and_go():
    view = ring(1)
    for name in ("first", "second"):
        member(view, name)
    member(view, "first", deleted=True)
    member(view, "third")
    member(view, "fourth")
    assert [line.split()[:2] for line in plain(view)[-3:]] == [
        ["a", "third"],
        ["b", "second"],
        ["c", "fourth"],
    ]


def test_members_that_share_an_identity_are_shown_by_name():
    view = ring(1)
    for name in ("laptop-x7k2p", "laptop-b4d9q", "web-0-slprk"):
        member(view, name, identity=name.rpartition("-")[0])
    assert [line.split()[1] for line in plain(view)[-3:]] == ["laptop-x7k2p", "laptop-b4d9q", "web-0"]


@pytest.mark.parametrize(("width", "height"), [(80, 24), (200, 60), (40, 12), (5, 3)])
def test_a_thousand_members_fit_and_one_move_among_them_shows(width, height):
    view, names = ring(65_536), [f"a-controller-with-a-long-name-7d9f8b6c5d-{n:05}" for n in range(1000)]
    for name in names:
        member(view, name, load={"cost": 1e30, "objects": 10**6})
    for index in range(65_536):
        vslice(view, index, names[index * 1000 >> 16])
    vslice(view, 65_535, names[999], "Draining", names[998])
    for number in range(20):
        event(view, str(number), "long " * 50)
    lines = plain(view, width, height)
    assert len(lines) <= height
    assert max(map(cell_len, lines)) <= width
    if width >= 80:
        text = "\n".join(lines)
        assert all(part in text for part in ("***>\n", "-00999 ", "-00998 ", "more, with 65 to 66", "Test:"))
        assert len(plain(view, width, None)) > 1000


def test_untrusted_text_cannot_control_the_terminal_or_break_a_line():
    view = ring(1)
    member(view, "[red]" + "幅" * 100)
    event(view, "e", "\x1b[2J\nforged\t[bold]")
    lines = plain(view)
    assert all(line.isprintable() and cell_len(line) <= 80 for line in lines)
    assert lines[-1].endswith(r"\x1b[2J\nforged\t[bold]")


def ring_in_trouble():
    view, cause = Overview("shop", "web"), "web-0 cannot open web-00001. " * 6 + "[b]The list is forbidden."
    conditions = [
        ("Ready", "False", "SlicesNotOpen", cause),
        ("Balanced", "False", "SlicesNotOpen", cause),
        ("CrashLoop", "True", "HeldBack", "web-00007 is held back."),
        ("Degraded", "True", "KeysFailing", "Keys fail."),
        ("MembersDiffer", "True", "WatchesDiffer", "web-1 lacks \x1b[2J."),
    ]
    view.observe("rings", ring_objects.ring(*conditions))
    health = ring_objects.unopened(index=1) | ring_objects.failing("shop/a", count=40) | {"queued": 1200}
    view.observe("members", ring_objects.member("web-0", **health))
    view.observe("members", ring_objects.member("web-1"))
    for index in range(6):
        view.observe("virtualnodeslices", ring_objects.vslice(index, owner=f"web-{index // 3}"))
    for index, state in ((6, "Suspected"), (7, "HeldBack")):
        view.observe(
            "virtualnodeslices", ring_objects.vslice(index, "Pending", None, crashLoop={"state": state})
        )
    return view


def test_problems_show_in_the_counts_the_conditions_the_band_and_the_table():
    view = ring_in_trouble()
    assert plain(view)[1:] == [
        "Members: 2   Slices: 8   Moving: 0   Unowned: 2",
        "Not open: 1   Held back: 1   Failing keys: 40   Queued keys: 1,200",
        "SlicesNotOpen: web-0 cannot open web-00001. web-0 cannot open web-00001. web-0",
        "  cannot open web-00001. web-0 cannot open web-00001. web-0 cannot open web-00..",
        "CrashLoop: web-00007 is held back.",
        "Degraded: Keys fail.",
        r"MembersDiffer: web-1 lacks \x1b[2J.",
        "",
        "0x00 aaaaaaaa!!!!!!!!aaaaaaaabbbbbbbbbbbbbbbbbbbbbbbb........########",
        "     letter: owner   ~ warming   > draining   . unowned",
        "     ! not open   # held back",
        "",
        "  IDENTITY  PHASE   WEIGHT  SLICES  MOVING  UNOPENED  FAILING  QUEUED",
        "a web-0     Active     100       3                 1       40    1200  |||||||||",
        "b web-1     Active     100       3                                     |||||||||",
    ]
    assert "[b]The list is forbidden." in "\n".join(plain(view, height=None))


def test_problems_do_not_split_the_ranges_of_the_json_report():
    report = ring_in_trouble().report()
    assert [(each["firstSlice"], each["lastSlice"]) for each in report["ranges"]] == [(0, 2), (3, 5), (6, 7)]
    assert report["crashLoops"][-1] == {"slice": "web-00007", "state": "HeldBack"}


def test_a_report_on_an_earlier_epoch_marks_no_slice():
    view = ring_in_trouble()
    view.observe("virtualnodeslices", ring_objects.vslice(1, epoch=8))
    assert not any(vslice.unopened for vslice in view.vslices())
    assert "Not open" not in "\n".join(plain(view))
