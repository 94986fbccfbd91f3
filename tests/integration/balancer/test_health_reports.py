"""Tests health reports and deferrable moves with plain HTTP requests to a real server."""

import pytest

from tests.integration.balancer.ring_client import RingClient, reports
from tests.support import wait_for
from tests.support.scrape import Scrape

WATCHES = {"fingerprint": "1", "items": ["v1/pods in team-a"]}


@pytest.fixture
def ring(api, namespace):
    return RingClient(api, namespace)


def gauges(sandbox, namespace, *names):
    scrape = Scrape.of(sandbox, "server-0")
    return [scrape.sum(f"vnodeslice_ring_{name}", ring_namespace=namespace) for name in names]


def test_a_report_reaches_the_ring_the_tables_and_the_metrics(ring, sandbox, namespace):
    a = ring.join("a", watches=WATCHES)
    ring.join("b", weight=0, watches={"fingerprint": "2", "items": ["v1/pods in team-b"]})
    owned = reports(ring.wait_for(4, "status.owner.name=a"))
    health = {
        "unopened": [each | {"cause": "403 Forbidden"} for each in owned[:3]],
        "failingWatches": [{"resource": "v1/pods"}],
        "failingCount": 2,
        "queued": 70,
        "backlog": True,
    }
    assert ring.heartbeat(a, health=health).status_code == 201
    problems = "SlicesNotOpen,KeysFailing,WatchesDiffer"
    wait_for(lambda: ring.table("rings")[0]["Problems"] == problems, "the conditions")
    assert ring.table("members")[0]["Problems"] == "backlog,unopened=3,failingWatches=1,failingKeys=2"
    wait_for(lambda: "team-b" in ring.heartbeat(a).json()["status"].get("membersDiffer", ""), "the response")
    names = ("unopened_slices", "failing_watches", "failing_keys", "queued_keys", "backlogged_members")
    expected = [3, 1, 2, 70, 1, 1]
    wait_for(lambda: gauges(sandbox, namespace, *names, "members_differ") == expected, "the metrics")


def test_a_malformed_report_is_ignored_with_a_warning_and_the_lease_is_renewed(ring):
    member = ring.join("a")
    for health in (
        "fine",
        {"queued": 1 << 70},
        {"stalled": 7},
        {"unopened": [{"slice": "web-00000", "epoch": -1}]},
        {"failing": [{"error": "no key"}]},
        {"watches": {"fingerprint": "x" * 65}},
    ):
        reply = ring.heartbeat(member, health=health)
        assert (reply.status_code, reply.json()["status"]["leaseDurationSeconds"]) == (201, 120), health
        assert "the health report was ignored: spec.health" in reply.headers["Warning"]
    assert "health" not in ring.api.read(f"{ring.base}/members/a")["status"]


def test_a_deferrable_drain_is_not_counted_as_a_slow_move(ring, sandbox, namespace):
    ring.join("a", defersMoves=True)
    ring.wait_for(4, "status.owner.name=a")
    ring.heartbeat(ring.join("b"), ready=reports(ring.wait_for(2, "status.phase=Warming")))
    assert [each["status"]["deferrable"] for each in ring.wait_for(2, "status.phase=Draining")] == [True] * 2
    assert [row["Note"] for row in ring.table("virtualnodeslices")].count("Deferrable") == 2
    wait_for(
        lambda: gauges(sandbox, namespace, "deferred_slices", "oldest_move_seconds") == [2, 0], "metrics"
    )


def test_what_a_member_registered_with_survives_an_update_and_cannot_change(ring):
    fields, path = {"watches": WATCHES, "defersMoves": True, "replaces": "1234"}, f"{ring.base}/members/a"
    member = ring.join("a", **fields)
    old_client = member | {"spec": {"ring": "web", "identity": "a", "weight": 5}}
    assert ring.api.put(path, json=old_client).json()["spec"] == member["spec"] | {"weight": 5}
    plain = ring.join("b")
    for name, value in fields.items():
        reply = ring.api.put(f"{ring.base}/members/b", json=plain | {"spec": plain["spec"] | {name: value}})
        assert (reply.status_code, "immutable" in reply.text) == (422, True), name


def test_what_a_member_registers_with_is_bounded_and_printable(ring):
    for field, spec in {
        "spec.replaces": {"replaces": "a\nb"},
        "spec.watches.fingerprint": {"watches": {"fingerprint": "\x1b"}},
        "spec.watches.items": {"watches": {"fingerprint": "1", "items": ["x"] * 33}},
        "spec.watches.items[0]": {"watches": {"fingerprint": "1", "items": ["x" * 401]}},
        "spec.watches.items[1]": {"watches": {"fingerprint": "1", "items": ["x", "\n"]}},
    }.items():
        assert [cause["field"] for cause in ring.try_join("a", **spec).json()["details"]["causes"]] == [field]
