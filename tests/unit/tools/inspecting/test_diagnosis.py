"""What `why` says about a key, for each problem that the Ring, the slice or the owner can report."""

import msgspec
import pytest

from tests.unit.tools.ring_objects import failing, member, ring, unopened, vslice
from vnodeslice_tools.inspecting.diagnosis import KeyFacts, KeyPage, as_text, likely_cause

DIFFER = ("MembersDiffer", "True", "WatchesDiffer", "web-0 watches team-a, and web-1 watches team-b.")
DEFERRED = vslice(phase="Draining", target="web-1", deferrable=True)


def facts(owner=None, *, of=None, in_ring=None, key="shop/a", object_key="shop/a", page=None):
    return KeyFacts(
        ring=in_ring or ring(),
        key=key,
        object_key=object_key,
        hash="0x0",
        slice_name="web-00000",
        vslice=of or vslice(),
        owner=owner,
        page=page,
    )


def page(state="idle", **queue):
    controller = {"name": "v1/pods", "cached": True, "queueDepth": 0, "state": state, "dueSeconds": None}
    body = {
        "key": "shop/a",
        "member": {"name": "web-0", "registered": True, "deadlineSeconds": 8, "waiting": ""},
        "gate": {"open": True, "stage": "open", "token": 7, "reason": ""},
        "barrier": [],
        "controllers": [controller | {"failures": 0, "lastError": ""} | queue],
    }
    return msgspec.convert(body, KeyPage)


@pytest.mark.parametrize(
    ("health", "cause"),
    [
        ({"stalled": "its slice watch fails"}, "web-0 reports that it is stalled (its slice watch fails)"),
        (unopened(), "has not opened it (the list of v1/pods is forbidden)"),
        (unopened(index=3, count=40), "has not opened 40 slices, which may include this one"),
        ({"failingWatches": [{"resource": "v1/pods", "error": "403"}]}, "cannot read v1/pods"),
        (failing("shop/a"), "Its reconcile fails on web-0 (KeyError: 'image')"),
        (failing("shop/b", count=40), "40 keys fail on web-0, which may include this one"),
        ({"backlog": True, "queued": 5000}, "in a queue of 5,000"),
    ],
)
def test_the_owners_report_gives_the_cause_without_a_health_port(health, cause):
    found = likely_cause(facts(member(**health)))
    assert cause in found
    assert "nothing wrong" not in found


@pytest.mark.parametrize("health", [{}, unopened(index=3), unopened(epoch=6), failing("shop/ab")])
def test_a_report_on_another_slice_epoch_or_key_is_not_blamed(health):
    assert likely_cause(facts(member(**health))) == (
        "The ring shows nothing wrong. Check the log of web-0, because it has no health_port."
    )


def test_a_failing_key_is_found_on_rings_that_are_not_sharded_by_name():
    owner = member(**failing("shop/a"))
    assert "Its reconcile fails" in likely_cause(facts(owner, in_ring=ring(shardBy="UID"), key="a-uid"))
    for answer in (None, page(cached=False)):
        whole = facts(owner, in_ring=ring(shardBy="Namespace"), key="shop", object_key="/shop", page=answer)
        assert "The reconcile of shop/a fails" in likely_cause(whole)


def test_the_health_port_overrides_an_older_report_but_not_a_stall():
    assert "Nothing is wrong" in likely_cause(facts(member(**failing("shop/a")), page=page()))
    assert "is stalled" in likely_cause(facts(member(stalled="no watch"), page=page()))


def test_a_waiting_key_is_not_called_idle():
    assert "waits for its slice to move" in likely_cause(facts(member(), page=page("waiting")))


def test_each_stage_of_a_crash_loop_is_explained():
    def cause(state, owner=None):
        loop = {"state": state, "deaths": 3, "delaySeconds": 120}
        of = vslice(phase="Active" if owner else "Pending", owner=owner and "web-0", crashLoop=loop)
        return likely_cause(facts(owner, of=of))

    assert "waits for its turn to be tested" in cause("Suspected")
    assert "is being tested on web-0" in cause("Testing", member())
    assert "nothing wrong" not in cause("Testing", member())
    assert "held back for 120 s" in cause("HeldBack")
    for state in ("Suspected", "HeldBack"):
        assert "`kubectl annotate vns web-00000 -n shop loadbalance.k8s.io/retry=now`" in cause(state)


def test_a_deferred_move_neither_pauses_a_key_nor_hides_its_failure():
    healthy = likely_cause(facts(member(), of=DEFERRED, page=page()))
    assert healthy.startswith("Nothing is wrong")
    assert "from web-0 to web-1" in healthy
    assert "called off after 600 s" in healthy
    assert likely_cause(facts(member(**failing("shop/a")), of=DEFERRED)).startswith("Its reconcile fails")
    forced = likely_cause(facts(member(), of=vslice(phase="Draining", target="web-1")))
    assert "are cancelled after 30 s" in forced


def test_members_that_differ_are_named():
    found = facts(member(), in_ring=ring(DIFFER))
    text = as_text(found, likely_cause(found))
    assert DIFFER[3] in text
    assert "web-0 may not see this key" in text
    assert "nothing wrong" not in text


def test_reported_text_cannot_control_the_terminal_or_add_a_line():
    def lines(error):
        watches = [{"resource": "v1/pods", "error": error}]
        found = facts(member(stalled=error, failingWatches=watches, **failing("shop/a", error=error)))
        return as_text(found, likely_cause(found)).splitlines()

    assert len(lines("\x1b[2J\nforged\r\u202e")) == len(lines("plain"))
    assert all(line.isprintable() for line in lines("\x1b[2J\nforged\r\u202e"))
