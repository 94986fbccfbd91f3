"""Matching, seats from shares, and borrowing."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.flowcontrol.objects import EVERYTHING, level, schema
from vnodeslice_server.endpoints.call import ANONYMOUS, RequestInfo, User
from vnodeslice_server.flowcontrol.borrowing import Claim, Demand, limits
from vnodeslice_server.flowcontrol.levels import Bounds
from vnodeslice_server.flowcontrol.policy import Policy
from vnodeslice_server.flowcontrol.work import ONE_SEAT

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


def test_the_lowest_precedence_wins_then_the_name_and_a_schema_needs_its_level():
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


def test_an_object_that_cannot_be_used_is_named_and_the_others_hold(caplog):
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


def test_a_busy_level_borrows_and_gives_back_when_the_lender_asks():
    policy = policy_of([], [level("busy", 45, length=500), level("idle", 50, lendablePercent=80)])
    busy, idle = policy.levels["busy"], policy.levels["idle"]
    for _ in range(300):
        busy.arrive(1, ONE_SEAT, 0)
    assert busy.seats_in_use == 45
    policy.end_period(10)
    assert (busy.seats_in_use, idle.limit) == (85, 10)
    for _ in range(50):
        idle.arrive(1, ONE_SEAT, 11)
    policy.end_period(20)
    assert (busy.limit, idle.seats_in_use) == (45, 50)


def test_a_change_keeps_requests_and_one_to_nothing_keeps_loans():
    levels = [level("a", 5), level("b", 90, lendablePercent=100)]
    policy = policy_of([], levels, seats=20)
    running, waiting = (policy.levels["a"].arrive(1, ONE_SEAT, 0) for _ in range(2))
    policy.configure([], [level("a", 50), levels[1]], 1)
    assert (running.started, waiting.started) == (0, 1)
    policy.end_period(10)
    borrowed = policy.levels["a"].limit
    policy.configure([schema("s", "a")], [level("a", 50), levels[1]], 11)
    assert policy.levels["a"].limit == borrowed > policy.levels["a"].bounds.nominal


def test_heavy_exempt_use_squeezes_the_others_down_to_their_lower_bounds():
    busy = Claim(Bounds(50, 30, 150), peak=50, smoothed=50)
    squeezed = [limits([Claim(Bounds(0, 0, 100), peak, exempt=True), busy, busy])[1] for peak in (0, 20, 500)]
    assert squeezed == [50, 40, 30]


@given(st.lists(st.tuples(*[st.integers(0, 100)] * 4, st.floats(0, 1_000)), min_size=1, max_size=8))
def test_limits_stay_within_bounds_and_use_all_seats(rows):
    claims = [
        Claim(Bounds(nominal, max(0, nominal - lends), nominal + borrows), peak, smoothed)
        for nominal, lends, borrows, peak, smoothed in rows
    ]
    given_ = limits(claims)
    assert all(
        claim.floor <= limit <= claim.bounds.upper for claim, limit in zip(claims, given_, strict=True)
    )
    assert abs(sum(given_) - sum(claim.bounds.nominal for claim in claims)) <= len(claims) / 2


def test_demand_rises_at_once_and_fades_slowly():
    demand = Demand(0)
    demand.change(10, 0)
    demand.change(-10, 5)
    demand.end_period(10)
    assert (demand.peak, demand.smoothed) == (10, pytest.approx(5 + 5))
    demand.end_period(20)
    assert (demand.peak, demand.smoothed) == (0, pytest.approx(9.77))
