"""The doctor names each problem that a ring reports, and does not mistake a wait for one."""

from dataclasses import fields
from datetime import UTC, datetime

import pytest

from tests.unit.tools.ring_objects import failing, member, ring, unopened, vslice
from vnodeslice_tools.doctor import rings
from vnodeslice_tools.doctor.facts import Facts, Unknown

MESSAGE = "It names web-00003 and web-0."


def results(checked, members=(), moving=()):
    unknown = {field.name: Unknown("not collected") for field in fields(Facts)}
    given = {"rings": [checked], "rings_namespace": "", "members": members, "moving_slices": moving}
    return list(rings.stuck(Facts(**unknown | given | {"now": datetime(2026, 1, 1, 0, 5, tzinfo=UTC)})))


@pytest.mark.parametrize(
    ("conditions", "status", "remedy"),
    [
        ([("Ready", "False", "MemberStalled")], "failed", "restart its pod"),
        ([("Ready", "False", "SlicesNotOpen")], "failed", "what the member is waiting for"),
        ([("Ready", "False", "WatchFailing")], "failed", "Restore the resource"),
        ([("Ready", "False", "Assigning"), ("CrashLoop", "True", "Narrowing")], "failed", "Wait while"),
        ([("CrashLoop", "True", "Narrowing")], "failed", "Wait while"),
        (
            [("Ready", "False", "HeldBack"), ("CrashLoop", "True", "HeldBack")],
            "failed",
            "kubectl annotate vns SLICE -n shop loadbalance.k8s.io/retry=now",
        ),
        ([("Degraded", "True", "KeysFailing")], "warning", "vnodeslice why web --failing -n shop"),
        ([("Degraded", "True", "Backlog")], "warning", "Add replicas"),
        ([("MembersDiffer", "True", "WatchesDiffer")], "warning", "normal during a rollout"),
    ],
)
def test_each_condition_is_reported_once_with_its_message_and_remedy(conditions, status, remedy):
    (result,) = results(ring(*((*each, MESSAGE) for each in conditions)))
    assert result.status == status
    assert MESSAGE in result.message
    assert remedy in result.remedy


def test_false_conditions_are_healthy():
    false = [(name, "False", "None", "") for name in ("CrashLoop", "Degraded", "MembersDiffer")]
    assert [result.status for result in results(ring(*false), [member()])] == ["ok"]


def test_a_problem_that_the_conditions_leave_out_is_reported_once():
    watches = [{"resource": "v1/pods", "error": "403"}]
    health = {"stalled": "x", "failingWatches": watches, "backlog": True, **unopened(), **failing("shop/a")}
    members = [member(name, **health) for name in ("web-0", "web-1")]
    assert len({result.remedy for result in results(ring(), members)}) == 5
    said = ring(("Ready", "False", "SlicesNotOpen", ""), ("Degraded", "True", "KeysFailing", ""))
    assert [result.status for result in results(said, members)] == ["failed", *["warning"] * 4]


@pytest.mark.parametrize(
    ("moving", "target_health", "status"),
    [
        ({"phase": "Draining"}, {}, "failed"),
        ({"phase": "Draining", "deferrable": True}, {}, "ok"),
        ({"phase": "Warming"}, {}, "failed"),
        ({"phase": "Warming"}, {"listing": True}, "ok"),
    ],
)
def test_a_move_that_may_wait_is_not_stuck(moving, target_health, status):
    members = [member(), member("web-1", **target_health)]
    (result,) = results(ring(), members, [vslice(target="web-1", **moving)])
    assert result.status == status
