"""FakeRequest, used on the Website example."""

import runpy
from pathlib import Path

import pytest
import yaml

from vnodeslice import ApiError, NotOwned, Requeue
from vnodeslice.testing import FakeRequest

EXAMPLES = Path(__file__).parents[3] / "examples"


WEBSITE = EXAMPLES / "website"


def website(**metadata):
    return yaml.safe_load(
        "{apiVersion: example.com/v1, kind: Website, spec: {host: a.example.com, replicas: 1}}"
    ) | {"metadata": {"name": "a", "namespace": "ns", "generation": 3, **metadata}}


@pytest.fixture
def reconcile(tmp_path):
    return runpy.run_path(str(WEBSITE / "website_operator.py"))["Operator"]("ns", tmp_path).reconcile


async def test_a_fake_request_records_writes(reconcile):
    settings = {"metadata": {"name": "website-settings", "namespace": "ns"}, "data": {"image": "mine"}}
    request = FakeRequest(website(), cached={"v1/configmaps": [settings]})
    await reconcile(request)
    assert [(write.verb, write.kind, write.subresource) for write in request.writes] == [
        ("patch", "Website", ""),
        ("apply", "Deployment", ""),
        ("apply", "Service", ""),
        ("patch", "Website", "status"),
    ]
    deployment = request.writes[1].body
    assert deployment["spec"]["template"]["spec"]["containers"][0]["image"] == "mine"
    assert deployment["metadata"]["ownerReferences"][0]["kind"] == "Website"
    (condition,) = request.object["status"]["conditions"]
    assert (condition["status"], condition["observedGeneration"]) == ("False", 3)

    again = FakeRequest(request.object)
    await reconcile(again)
    assert [write.verb for write in again.writes] == ["apply", "apply"]


async def test_a_fake_request_can_lose_ownership(reconcile, tmp_path):
    request = FakeRequest(website())
    request.lose_ownership(after_writes=1)
    with pytest.raises(NotOwned):
        await reconcile(request)
    assert (len(request.writes), list(tmp_path.iterdir())) == (1, [])


def test_a_fake_request_serves_plain_functions():
    def handler(request):
        if request.object:
            request.patch({"spec": {"replicas": 2}})
        return Requeue(after=request.token)

    request = FakeRequest(website(), token=7)
    request.fail_next_write(ApiError(409, "Conflict"))
    with pytest.raises(ApiError):
        handler(request)
    assert handler(request) == Requeue(after=7)
    assert request.object["spec"] == {"host": "a.example.com", "replicas": 2}
    deleted = FakeRequest(key="ns/a")
    handler(deleted)
    assert (deleted.name, deleted.writes) == ("a", [])
