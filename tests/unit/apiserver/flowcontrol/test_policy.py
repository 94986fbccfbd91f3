"""Matching requests to FlowSchemas, converting shares into seats, and borrowing seats."""

import pytest

from tests.support.flow_control_objects import EVERYTHING, level, schema
from vnodeslice_server.endpoints.request_context import ANONYMOUS, RequestInfo, User
from vnodeslice_server.flowcontrol.policy import Policy
from vnodeslice_server.flowcontrol.work_estimate import ONE_SEAT

ROBOT = User("system:serviceaccount:team:robot", ("robots", "system:authenticated"))
LIST = RequestInfo("list", "/ignored", "loadbalance.k8s.io", "v1", "rings", namespace="team")


def policy_of(schemas, levels, seats=100):
    policy = Policy(seats, 0)
    policy.configure(schemas, levels, 0)
    return policy


def matched(schemas, user=ROBOT, info=LIST):
    return policy_of(schemas, [level("l")]).classify(user, info)[0].metadata.name


def test_exempt_and_catch_all_need_no_objects():
    assert matched([], User("root", ("system:masters",))) == "exempt"
    assert matched([], ANONYMOUS) == matched([], info=RequestInfo("get", "/apis")) == "catch-all"


def test_schemas_match_by_precedence_then_name_and_only_if_their_level_exists():
    schemas = [schema("c", "l", 400), schema("b", "l", 400), schema("a", "l", 401), schema("d", "missing", 2)]
    assert matched(schemas) == "b"


@pytest.mark.parametrize(
    ("subject", "matches"),
    [
        ({"user": {"name": ROBOT.name}}, True),
        ({"user": {"name": "*"}}, True),
        ({"user": {"name": "robots"}}, False),
        ({"group": {"name": "robots"}}, True),
        ({"group": {"name": "people"}}, False),
        ({"serviceAccount": {"namespace": "team", "name": "robot"}}, True),
        ({"serviceAccount": {"namespace": "team", "name": "*"}}, True),
        ({"serviceAccount": {"namespace": "tea", "name": "*"}}, False),
        ({"serviceAccount": {"namespace": "team", "name": "rob"}}, False),
    ],
)
def test_subjects(subject, matches):
    assert (matched([schema("s", "l", subject=subject)]) == "s") == matches


@pytest.mark.parametrize(
    ("rule", "request_", "matches"),
    [
        ({"verbs": ["get"]}, {}, False),
        ({"apiGroups": [""]}, {}, False),
        ({"resources": ["rings"]}, {}, True),
        ({"resources": ["rings"]}, {"subresource": "status"}, False),
        ({"resources": ["rings/status"]}, {"subresource": "status"}, True),
        ({"namespaces": ["team"], "clusterScope": False}, {}, True),
        ({"namespaces": None}, {}, False),
        ({"namespaces": None}, {"namespace": ""}, True),
        ({"clusterScope": False}, {"namespace": ""}, False),
        ({}, {"resource": ""}, False),
    ],
)
def test_resource_rules(rule, request_, matches):
    found = matched([schema("s", "l", resources=EVERYTHING | rule)], info=LIST._replace(**request_))
    assert (found == "s") == matches


@pytest.mark.parametrize(
    ("url", "path", "matches"),
    [
        ("*", "/apis", True),
        ("/readyz", "/readyz", True),
        ("/readyz", "/readyz/etcd", True),
        ("/readyz/*", "/readyz/etcd", True),
        ("/readyz/*", "/readyz", False),
        ("/ready", "/readyz", False),
    ],
)
def test_path_rules(url, path, matches):
    schemas = [schema("s", "l", paths={"verbs": ["get"], "nonResourceURLs": [url]})]
    assert (matched(schemas, info=RequestInfo("get", path)) == "s") == matches


@pytest.mark.parametrize(("by", "flow"), [("ByUser", ROBOT.name), ("ByNamespace", "team"), (None, "")])
def test_distinguishers(by, flow):
    found, _ = policy_of([schema("s", "l", by=by)], [level("l")]).classify(ROBOT, LIST)
    assert found.distinguisher(ROBOT, LIST) == flow


def test_an_invalid_object_is_logged_and_the_others_still_apply(caplog):
    policy = policy_of([schema("a", "bad"), schema("b", "l")], [level("bad", queues=2, hand=3), level("l")])
    assert policy.classify(ROBOT, LIST)[0].metadata.name == "b"
    assert "'bad': handSize exceeds queues" in caplog.text


def test_seats_follow_from_shares():
    levels = [level("a", 30, lendablePercent=25, borrowingLimitPercent=50), level("b", 10)]
    assert {name: each.bounds for name, each in policy_of([], levels).levels.items()} == {
        "a": (67, 50, 101),
        "b": (23, 23, 123),
        "catch-all": (12, 12, 112),
        "exempt": (0, 0, 100),
    }


def test_a_busy_level_borrows_seats_and_returns_them_when_the_lender_has_demand():
    policy = policy_of([], [level("busy", 45, length=500), level("idle", 50, lendablePercent=80)])
    busy, idle = policy.levels["busy"], policy.levels["idle"]
    for _ in range(300):
        busy.start_request(1, ONE_SEAT, 0)
    assert busy.seats_in_use == 45
    policy.end_period(10)
    assert (busy.seats_in_use, idle.limit) == (85, 10)
    for _ in range(50):
        idle.start_request(1, ONE_SEAT, 11)
    policy.end_period(20)
    assert (busy.limit, idle.seats_in_use) == (45, 50)


def test_reconfiguring_keeps_requests_and_unchanged_levels_keep_borrowed_seats():
    levels = [level("a", 5), level("b", 90, lendablePercent=100)]
    policy = policy_of([], levels, seats=20)
    running, waiting = (policy.levels["a"].start_request(1, ONE_SEAT, 0) for _ in range(2))
    policy.configure([], [level("a", 50), levels[1]], 1)
    assert (running.started, waiting.started) == (0, 1)
    policy.end_period(10)
    borrowed = policy.levels["a"].limit
    policy.configure([schema("s", "a")], [level("a", 50), levels[1]], 11)
    assert policy.levels["a"].limit == borrowed > policy.levels["a"].bounds.nominal
