"""The Website example on FakeRequest, in the cases that are hard to bring about on a cluster."""

import pytest

from examples.website.website_operator import FINALIZER, LABEL, Operator, service
from vnodeslice import AlreadyOwned, NotOwned
from vnodeslice.testing import FakeRequest

SERVER = {
    "apiVersion": "example.com/v1",
    "kind": "WebServer",
    "metadata": {"name": "web"},
    "spec": {"image": "new"},
}


@pytest.fixture
def operator(tmp_path):
    return Operator(tmp_path)


def website(objects=(), **metadata):
    spec = {"host": "a.example.com", "webServer": "web", "replicas": 1}
    return FakeRequest(
        {"apiVersion": "example.com/v1", "kind": "Website", "spec": spec}
        | {"metadata": {"name": "a", "namespace": "team-a", **metadata}},
        objects={"example.com/v1/webservers": [SERVER], **dict(objects)},
    )


def ready_pod(image):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": image, "labels": {LABEL: "a"}},
        "spec": {"containers": [{"image": image}]},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]},
    }


def reason(request):
    return request.object["status"]["conditions"][0]["reason"]


@pytest.mark.parametrize(("image", "expected"), [("old", "Progressing"), ("new", "Available")])
def test_only_pods_of_the_current_image_count(operator, image, expected):
    request = website({"v1/pods": [ready_pod(image)]})
    request.run(operator.reconcile)
    assert reason(request) == expected


def test_someone_elses_service_is_not_taken_over(operator):
    request = website({"v1/services": [service("a")]})
    with pytest.raises(AlreadyOwned):
        request.run(operator.reconcile)
    assert "Service" not in [write.kind for write in request.writes]
    assert [reason(request)] == [event.reason for event in request.events] == ["NotApplied"]


@pytest.mark.parametrize(("finalizers", "records"), [([], []), ([FINALIZER], ["a.team-a"])])
def test_the_daemon_makes_no_record_without_the_finalizer(operator, finalizers, records):
    website(finalizers=finalizers).run_daemon(operator.renew_record, sleeps=1)
    assert [file.name for file in operator.records.iterdir()] == records


def test_a_former_owner_does_not_remove_the_record(operator):
    request = website(finalizers=[FINALIZER], deletionTimestamp="2026-01-01T00:00:00Z")
    operator.record(request).touch()
    request.lose_ownership()
    with pytest.raises(NotOwned):
        request.run(operator.reconcile)
    assert operator.record(request).exists()
