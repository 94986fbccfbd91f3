"""`why --failing` lists every key that it can find, and says what it could not."""

import contextlib

import pytest
from aiohttp import test_utils, web

from tests.support.commands import run
from tests.unit.tools.ring_objects import failing, member, ring
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.inspecting.failing import MemberFailures, as_text, report
from vnodeslice_tools.inspecting.why_failing import complete_lists

KEYS = [f"shop/{number:03}" for number in range(40)]
CUT = failing(*KEYS[:32], count=40)


async def listing(*members, address=None, in_ring=None):
    found = [MemberFailures.from_status(each) for each in members]
    await complete_lists(found, address)
    return report(in_ring or ring(), found)


@contextlib.asynccontextmanager
async def health_port(name, body):
    """Serve a member's two pages on the loopback interface, and yield the address."""

    async def handle(request):
        if request.path == "/failing":
            return web.json_response(body, status=200 if body else 404)
        who = {"name": name, "registered": True, "deadlineSeconds": 8, "waiting": ""}
        gate = {"open": False, "stage": None, "token": None, "reason": ""}
        return web.json_response({"key": "", "member": who, "gate": gate, "barrier": [], "controllers": []})

    async with test_utils.RawTestServer(handle, host="127.0.0.1") as server:
        yield f"127.0.0.1:{server.port}"


def all_keys(count=40):
    return {"count": count, "keys": failing(*KEYS)["failing"]}


async def test_keys_are_sorted_and_their_text_stays_text():
    found = await listing(
        member(**failing("shop/b")), member("web-1", **failing("shop/a", error="\x1b[2J\n[b]"))
    )
    assert found["complete"]
    assert as_text(found).splitlines() == [
        "KEY      MEMBER   CONTROLLER   ERROR",
        r"shop/a   web-1    v1/pods      \x1b[2J\n[b]",
        "shop/b   web-0    v1/pods      KeyError: 'image'",
        "",
        "2 keys are failing.",
    ]


async def test_an_empty_list_says_when_it_proves_little():
    assert as_text(await listing(member())) == "No member reports a failing key."
    found = await listing(member(), member("old", old=True))
    assert not found["complete"]
    assert "too old: old." in as_text(found)
    unready = ring(("Ready", "False", "NoMembers", "No member has registered."))
    assert "not Ready (NoMembers)" in as_text(await listing(in_ring=unready))


async def test_a_cut_list_is_completed_from_the_health_port():
    async with health_port("web-0", all_keys()) as address:
        published = await listing(member(address=address, **CUT))
        forwarded = await listing(member("web-1"), member(**CUT), address=address)
    assert published == forwarded
    assert ([each["key"] for each in published["keys"]], published["complete"]) == (KEYS, True)


@pytest.mark.parametrize(
    ("name", "body", "shown", "reason"),
    [
        ("other", all_keys(), 32, "belongs to another member"),
        ("web-0", None, 32, "not a member's health port"),
        ("web-0", {"count": "many"}, 32, "not a member's health port"),
        ("web-0", all_keys(20_000), 40, "of 20,000 on web-0 are listed: its health port lists no more"),
    ],
)
async def test_a_list_that_stays_cut_says_why(name, body, shown, reason):
    async with health_port(name, body) as address:
        found = await listing(member(address=address, **CUT))
    assert not found["complete"]
    assert f"The list is cut, and shows {shown}." in as_text(found)
    assert reason in as_text(found)


async def test_the_notes_and_the_requests_are_bounded():
    assert "it has no health_port" in as_text(await listing(member(**CUT)))
    async with health_port("web-39", all_keys()) as address:
        found = await listing(*(member(f"web-{number}", address=address, **CUT) for number in range(40)))
    assert len(found["keys"]) == 40 * 32
    assert found["notes"][5:] == ["Other members whose lists are cut: 35."]


async def test_an_address_of_no_member_is_an_error():
    async with health_port("other", all_keys()) as address:
        with pytest.raises(ToolError, match="does not belong to a member of this ring"):
            await listing(member(**CUT), address=address)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ([], "give either a KEY or --failing"),
        (["shop/a", "--failing"], "not both"),
        (["--failing", "--resource", "v1/pods"], "--resource looks up a KEY"),
    ],
)
def test_arguments_that_do_not_go_together_are_refused(tmp_path, arguments, error):
    result = run("why", "web", *arguments, "--kubeconfig", tmp_path / "absent")
    assert result.returncode == 2
    assert error in result.stderr
