"""What only FakeRequest offers. test_fake_parity.py compares the rest with a real cluster."""

import asyncio

import pytest

from vnodeslice import ApiError, NotOwned, Requeue, Resource
from vnodeslice.testing import FakeRequest, RecordedEvent, Write

SITES = "example.com/v1/websites"


def make(api_version, kind, name, metadata=None, **fields):
    metadata = {"name": name, "namespace": "ns", **(metadata or {})}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def website(name="a", **metadata):
    return make("example.com/v1", "Website", name, metadata, spec={"replicas": 1})


def secret(name, **metadata):
    return make("v1", "Secret", name, metadata)


def owned_by(name, uid="fake-uid", kind="Website"):
    return [{"apiVersion": "example.com/v1", "kind": kind, "name": name, "uid": uid, "controller": True}]


def names(values):
    return [value["metadata"]["name"] for value in values]


async def reconcile(request):
    await request.add_finalizer("example.com/f")
    await request.apply(secret("child"), field_manager="mine", timeout=9)
    await request.set_condition("Ready", True, reason="Done")
    request.event("Done", "all is there")


def test_writes_and_events_are_recorded():
    request = FakeRequest(website(generation=3))
    assert request.run(reconcile) is None
    assert [(w.verb, w.kind, w.subresource, w.field_manager, w.timeout) for w in request.writes] == [
        ("patch", "Website", "", "", None),
        ("apply", "Secret", "", "mine", 9),
        ("patch", "Website", "status", "", None),
    ]
    assert request.events == [RecordedEvent("Done", "all is there")]
    assert request.object["status"]["conditions"][0]["observedGeneration"] == 3
    assert (request.children("v1/secrets"), names(request.again().children("v1/secrets"))) == ([], ["child"])

    again = request.again()
    again.run(reconcile)
    assert [write.verb for write in again.writes] == ["apply"]


async def test_ownership_can_be_lost_between_writes():
    request = FakeRequest(website())
    request.lose_ownership(after_writes=1)
    with pytest.raises(NotOwned):
        await request.run(reconcile)
    assert (len(request.writes), request.stored("v1/secrets", "child")) == (1, None)


def test_a_plain_handler_can_be_called_directly():
    def handler(request):
        if request.object:
            request.patch({"spec": {"replicas": 2}})
        return Requeue(after=request.token)

    request = FakeRequest(website(), token=7)
    request.fail_next_write(ApiError(409, "Conflict"))
    with pytest.raises(ApiError):
        handler(request)
    assert handler(request) == Requeue(after=7)
    assert request.object["spec"] == {"replicas": 2}
    deleted = FakeRequest(key="ns/a")
    handler(deleted)
    assert (deleted.name, deleted.writes) == ("a", [])


def test_a_handler_that_is_called_directly_gets_the_results_of_the_first_release():
    request = FakeRequest(website(finalizers=["f"]), children={"v1/secrets": [secret("child")]})
    request.patch({"status": {"seen": True}})
    request.patch([{"op": "remove", "path": "/spec/not/given"}])
    request.remove_finalizer("f")
    assert (request.object["status"], request.object["metadata"]["finalizers"]) == ({"seen": True}, [])
    assert request.writes[1].body[-1] == {"op": "add", "path": "/metadata/resourceVersion", "value": "1001"}
    assert request.apply(secret("child") | {"stringData": {"a": "b"}}, owned=False)["stringData"] == {
        "a": "b"
    }
    body = secret("child") | {"stringData": {"a": "b"}}
    assert request.writes[-1] == Write("apply", "v1", "Secret", "ns", "child", body, force=True)


def test_an_unknown_object_exists_unless_its_resource_was_given():
    def handler(request):
        unknown = secret("s", uid="u", resourceVersion="7")
        request.patch([{"op": "remove", "path": "/data/x"}], of=unknown)
        request.patch({"data": {"a": "Yg=="}}, of=unknown)
        request.delete(secret("t", uid="v", resourceVersion="8"))

    request = FakeRequest(website())
    request.run(handler)
    assert (len(request.writes), request.stored("v1/secrets", "s")["data"]) == (3, {"a": "Yg=="})
    with pytest.raises(ApiError, match="NotFound"):
        FakeRequest(website(), objects={"v1/secrets": []}).run(handler)


def test_given_children_are_shown_unless_they_are_another_objects(caplog):
    children = [
        secret("bare"),
        secret("by-key", ownerReferences=owned_by("x", kind="Page")),
        secret("earlier", ownerReferences=owned_by("a", "old")),
        secret("theirs", ownerReferences=owned_by("b")),
    ]
    request = FakeRequest(website(uid="new"), children={"v1/secrets": children})
    assert names(request.children("v1/secrets")) == ["bare", "by-key"]
    assert request.apply(secret("bare"), adopt=False)["metadata"]["ownerReferences"][0]["uid"] == "new"
    assert request.cached("v1/secrets", "theirs") is None
    assert ["request.get" in message for message in caplog.messages] == [True]


def test_a_cached_object_without_a_namespace_is_found_as_a_cluster_scoped_one():
    plans, plan = "example.com/v1/plans", {"metadata": {"name": "gold"}}
    request = FakeRequest(website(), cached={plans: [plan]})
    assert [request.cached(plans, name) for name in ("gold", "/gold", "silver")] == [plan, plan, None]


def test_a_resource_with_a_key_places_children():
    pods = Resource("v1/pods", key=lambda pod: f"ns/{pod['metadata']['labels']['site']}")
    mine, theirs = (make("v1", "Pod", site, {"labels": {"site": site}}) for site in "ab")
    request = FakeRequest(website(), children={pods: [mine, theirs]})
    assert request.children(pods) == [mine]
    assert (request.is_woken_by(mine), request.is_woken_by(theirs)) == (True, False)


@pytest.mark.parametrize(
    ("kind", "plural"), [("Policy", "policies"), ("Gateway", "gateways"), ("Ingress", "ingresses")]
)
def test_a_written_object_is_found_by_its_usual_plural(kind, plural):
    request = FakeRequest(website())
    request.create(make("example.com/v1", kind, "x"))
    assert request.get(f"example.com/v1/{plural}", "x")["kind"] == kind


def test_an_irregular_plural_and_a_scope_are_learned_from_the_arguments():
    mice = "example.com/v1/mice"
    request = FakeRequest(
        website(), objects={mice: [make("example.com/v1", "Mouse", "x")]}, cluster_scoped=["Mouse"]
    )
    request.create({"apiVersion": "example.com/v1", "kind": "Mouse", "metadata": {"name": "y"}}, owned=False)
    assert names(request.list(mice, namespace="elsewhere")) == ["x", "y"]


def test_a_deleted_object_that_is_made_again_has_another_uid():
    request = FakeRequest(website())
    request.remove(website())
    gone = request.again()
    assert (gone.object, gone.uid) == (None, "fake-uid")
    gone.store(website())
    assert gone.again().uid not in ("", "fake-uid")


async def count_async(request):
    while True:
        try:
            await request.patch_status({"count": request.object.get("status", {}).get("count", 0) + 1})
            await request.sleep(3600)
        except Exception:
            await asyncio.sleep(3600)


def count_plain(request):
    while True:
        request.patch_status({"count": request.object.get("status", {}).get("count", 0) + 1})
        request.sleep(3600)


@pytest.mark.parametrize("daemon", [count_async, count_plain])
def test_a_daemon_is_stopped_after_its_sleeps_or_without_ownership(daemon):
    request = FakeRequest(website())
    assert request.run_daemon(daemon, sleeps=2) is None
    assert request.object["status"] == {"count": 3}
    request.lose_ownership(after_writes=2)
    request.run_daemon(daemon, sleeps=1000)
    assert request.stored(SITES, "a")["status"] == {"count": 5}


def test_a_daemon_is_stopped_by_a_deletion_and_its_errors_reach_the_test():
    request, steps = FakeRequest(website(finalizers=["f"])), []

    async def daemon(_):
        try:
            request.remove(website())
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            steps.append("cleaned up")

    with pytest.raises(ZeroDivisionError):
        request.run_daemon(lambda _: 1 / 0)
    request.run_daemon(daemon)
    request.run_daemon(daemon)
    assert steps == ["cleaned up"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"objects": [secret("s")]}, "objects must map resources to lists"),
        ({"objects": {"secrets": []}}, "version/plural"),
        ({"objects": {"v1/secrets": [{"metadata": {"name": "s"}}]}}, "needs apiVersion and kind"),
        ({"cached": {"v1/secrets": [{}]}}, "needs metadata.name"),
        ({"resource": "v1/pods"}, "resource= is v1/pods"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FakeRequest(website(), **arguments)
