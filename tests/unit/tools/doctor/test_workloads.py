"""Tests the doctor's checks of rollouts and of the renewal Job."""

import dataclasses
from datetime import UTC, datetime

import pytest

from vnodeslice_tools import shipped
from vnodeslice_tools.doctor import workloads
from vnodeslice_tools.doctor.facts import Facts, Unknown


def facts(**given):
    unknown = {field.name: Unknown("not given") for field in dataclasses.fields(Facts)}
    usual = {"now": datetime(2026, 1, 1, 0, 5, tzinfo=UTC), "namespace": "n", "pods": []}
    return Facts(**unknown | usual | {"deployment": workload("Deployment", 2), "stateful_set": None} | given)


def workload(kind, wanted, **status):
    item = shipped.pick(shipped.base(), kind, shipped.NAME if kind == "Deployment" else shipped.ETCD)
    item["metadata"] |= {"uid": kind, "generation": 1}
    item["spec"] |= {"replicas": wanted, "updateStrategy": {"type": "RollingUpdate"}}
    counts = dict.fromkeys(["replicas", "updatedReplicas", "readyReplicas"], wanted)
    return item | {"status": counts | {"observedGeneration": 1, "updateRevision": "new"} | status}


def pod(name, component, owner="", revision="new", running=False):
    labels = {"app.kubernetes.io/component": component, "controller-revision-hash": revision}
    state = {"running": {}} if running else {"waiting": {"reason": "ImagePullBackOff"}}
    return {
        "metadata": {"name": name, "namespace": "n", "labels": labels, "ownerReferences": [{"uid": owner}]},
        "spec": {"containers": [{"image": "x:typo"}]},
        "status": {"containerStatuses": [{"state": state}]},
    }


def cron_job(image="x:1"):
    (item,) = shipped.load("setup/renewal.yaml")
    item["metadata"]["uid"] = "cron"
    shipped.container(item["spec"]["jobTemplate"])["image"] = image
    return item


def job(status, created="2026-01-01T00:04:00Z"):
    metadata = {"name": "j", "uid": "j", "creationTimestamp": created, "ownerReferences": [{"uid": "cron"}]}
    return {"metadata": metadata, "status": status}


def test_an_upgrade_to_an_image_that_cannot_be_pulled_is_reported():
    stuck = facts(
        deployment=workload("Deployment", 2, replicas=3, updatedReplicas=1),
        pods=[pod("p", "server")],
        cron_job=cron_job("x:typo"),
    )
    (rollout,), (renewal,) = workloads.pods(stuck), workloads.renewal(stuck)
    assert rollout.status == renewal.status == "warning"
    assert "server rollout is unfinished, with 1 of 3 pods up to date; p cannot pull" in rollout.message
    assert "x:typo" in renewal.message


@pytest.mark.parametrize(("wanted", "ready", "scale"), [(1, 1, True), (0, 0, True), (1, 0, False)])
def test_scaling_is_advised_only_if_it_helps(wanted, ready, scale):
    (result,) = workloads.pods(facts(deployment=workload("Deployment", wanted, readyReplicas=ready)))
    assert result.remedy.startswith("Scale") == scale


@pytest.mark.parametrize("new_pod_runs", [True, False])
def test_deleting_outdated_etcd_pods_is_advised_only_once_the_new_one_runs(new_pod_runs):
    pods = [pod(name, "etcd", "StatefulSet", "old") for name in "ab"]
    pods.append(pod("c", "etcd", "StatefulSet", running=new_pod_runs))
    etcd = workload("StatefulSet", 3, readyReplicas=0, updatedReplicas=1)
    (result,) = workloads.pods(facts(stateful_set=etcd, pods=pods))
    assert "etcd rollout is unfinished" in result.message
    assert ("`kubectl delete pod -n n a b`" in result.remedy) == new_pod_runs


def test_a_scaled_etcd_is_reported():
    (result,) = workloads.pods(facts(stateful_set=workload("StatefulSet", 5)))
    assert "wrong number of pods" in result.remedy


FAILED, COMPLETE = ({"conditions": [{"type": name, "status": "True"}]} for name in ("Failed", "Complete"))
EARLIER = "2025-12-31T00:00:00Z"


@pytest.mark.parametrize(
    ("jobs", "pods", "status"),
    [
        ([], [], "ok"),
        ([job({})], [], "ok"),
        ([job(COMPLETE), job(FAILED, EARLIER)], [], "ok"),
        ([job(FAILED), job(COMPLETE, EARLIER)], [], "warning"),
        ([job({"failed": 1})], [], "warning"),
        ([job({}, EARLIER)], [], "warning"),
        ([job({})], [pod("p", "", "j")], "warning"),
    ],
)
def test_the_last_renewal_job_decides(jobs, pods, status):
    (result,) = workloads.renewal(facts(cron_job=cron_job(), jobs=jobs, pods=pods))
    assert result.status == status
