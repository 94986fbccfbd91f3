"""Tests load reports with plain HTTP requests to a real server."""

import json
from pathlib import Path

import pytest
import yaml

from tests.integration.balancer.ring_client import RingClient, reports
from tests.support import Api, wait_for
from tests.support.scrape import Scrape


@pytest.fixture
def ring(api, namespace):
    return RingClient(api, namespace, balanceBy="Load")


def load_of(ring, name):
    return ring.api.read(f"{ring.base}/members/{name}")["status"].get("load")


def test_a_report_reaches_the_planner_and_the_metrics_through_any_replica(ring, sandbox, namespace):
    a, b = ring.join("a"), ring.join("b", weight=0)
    owned = reports(ring.wait_for(4, "status.owner.name=a"))
    assert ring.heartbeat(a).json()["status"]["loadAfterSeconds"] == 0
    load = {"busy": 2, "workers": 6, "slices": [each | {"cost": 0.5, "objects": 3} for each in owned]}
    with Api(sandbox, "server-0") as first, Api(sandbox, "server-1") as second:
        assert ring.heartbeat(a, first, load=load).json()["status"]["loadAfterSeconds"] > 0
        stored = wait_for(lambda: load_of(ring, "a"), "the report")
        assert ring.heartbeat(a, second, load=load | {"busy": 5}).status_code == 201
        assert ring.heartbeat(b, second, load=load | {"busy": 0, "workers": 2}).status_code == 201
    assert (stored["cost"], stored["objects"], len(stored["slices"])) == (2, 12, 4)
    assert load_of(ring, "a") == stored, "the second report came too soon, and must not be stored"
    assert wait_for(lambda: load_of(ring, "b"), "the report").keys() == stored.keys() - {"slices"}
    assert [row["Load"] for row in ring.table("members")] == ["2", "0"]
    for replica in ("server-0", "server-1"):
        wait_for(
            lambda replica=replica: (
                Scrape.of(sandbox, replica).sum("vnodeslice_ring_utilization", ring_namespace=namespace)
                == 0.25
            ),
            "the metric",
        )
    ring.api.merge(f"{ring.base}/members/a", {"spec": {"weight": 50}, "status": {"load": None}})
    assert load_of(ring, "a") == stored


def test_the_autoscaling_example_names_the_real_metric(ring, sandbox, namespace):
    folder = Path(__file__).parents[3] / "examples" / "autoscaling"
    scaler = yaml.safe_load((folder / "hpa.yaml").read_text())
    (rule,) = yaml.safe_load((folder / "prometheus-adapter.yaml").read_text())["externalRules"]
    path = f"/apis/autoscaling/v2/namespaces/{namespace}/horizontalpodautoscalers?fieldValidation=Strict"
    metric = ring.api.create(path, scaler)["spec"]["metrics"][0]["external"]["metric"]
    labels = metric["selector"]["matchLabels"] | dict.fromkeys(rule["resources"]["overrides"], namespace)
    assert rule["seriesQuery"] == metric["name"]
    ring.heartbeat(ring.join("a"), load={"busy": 3, "workers": 4})
    wait_for(lambda: Scrape.of(sandbox, "server-0").sum(metric["name"], **labels) == 0.75, "the metric")


@pytest.mark.parametrize(
    ("load", "warning"),
    [
        ({"cost": -1}, "spec.load.cost must be between 0 and"),
        ({"slices": [{"slice": "web-00000", "epoch": 1, "cost": 1e300}]}, "spec.load.slices[0].cost must be"),
        ({"slices": [{"slice": "x", "epoch": 1}] * 513}, "more than 512 slices"),
    ],
)
def test_an_invalid_report_is_ignored_with_a_warning_and_the_lease_is_renewed(ring, load, warning):
    reply = ring.heartbeat(ring.join("a"), load=load)
    assert (reply.status_code, reply.json()["status"]["leaseDurationSeconds"]) == (201, 120)
    assert warning in reply.headers["Warning"]
    assert load_of(ring, "a") is None


@pytest.mark.parametrize("figure", ["NaN", "Infinity", "1e999", '"much"'])
def test_a_report_that_is_not_a_number_is_refused_and_the_member_stays_registered(ring, figure):
    member = ring.join("a")
    reference = {key: member["metadata"][key] for key in ("name", "uid")}
    body = json.dumps({"spec": {"member": reference, "load": {"cost": "?"}}}).replace('"?"', figure)
    reply = ring.api.post(f"{ring.base}/heartbeats", data=body, headers={"Content-Type": "application/json"})
    assert reply.status_code in (400, 422), reply.text
    assert ring.heartbeat(member).status_code == 201
