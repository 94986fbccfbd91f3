"""The SharedSecret example on FakeRequest, in the cases that are hard to bring about on a cluster."""

import pytest

from examples.shared_secret.shared_secret_operator import COPIES, reconcile
from vnodeslice import ApiError
from vnodeslice.testing import FakeRequest


def namespace(name, **metadata):
    metadata = {"name": name, "labels": {"share": "yes"}, **metadata}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}


def secret(namespace, name, **data):
    metadata = {"namespace": namespace, "name": name}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": "Opaque", "data": data}


def shared(*namespaces, others=(), **metadata):
    spec = {"source": {"namespace": "home", "name": "key"}, "namespaceSelector": "share=yes"}
    return FakeRequest(
        {"apiVersion": "example.com/v1", "kind": "SharedSecret", "spec": spec}
        | {"metadata": {"name": "key", **metadata}},
        children={COPIES: []},
        objects={"v1/namespaces": list(namespaces), "v1/secrets": [secret("home", "key", a="YQ=="), *others]},
    )


def written(request):
    return [write.namespace for write in request.writes if write.kind == "Secret"]


def reason(request):
    return request.object["status"]["conditions"][0]["reason"]


def test_neither_the_source_nor_a_terminating_namespace_gets_a_copy():
    request = shared(
        namespace("home"), namespace("one"), namespace("two", deletionTimestamp="2026-01-01T00:00:00Z")
    )
    request.run(reconcile)
    assert (written(request), reason(request)) == (["one"], "Copied")
    assert request.is_woken_by(namespace("new"))
    assert not request.is_woken_by(namespace("new", labels={}))
    again = request.again()
    again.run(reconcile)
    assert again.writes == []


def test_someone_elses_secret_is_left_alone_and_watched():
    foreign = secret("one", "key", mine="eQ==")
    request = shared(namespace("one"), namespace("two"), others=[foreign])
    request.run(reconcile)
    assert (written(request), reason(request)) == (["two"], "NotCopied")
    assert request.is_woken_by(foreign)


def test_a_namespace_that_refuses_is_retried_and_holds_up_no_other():
    request = shared(namespace("one"), namespace("two"))
    request.fail_next_write(ApiError(403, "Forbidden", "exceeded quota"))
    with pytest.raises(ApiError, match="exceeded quota"):
        request.run(reconcile)
    assert (written(request), reason(request)) == (["two"], "NotCopied")


def test_nothing_is_made_during_a_foreground_deletion():
    request = shared(
        namespace("one"), deletionTimestamp="2026-01-01T00:00:00Z", finalizers=["foregroundDeletion"]
    )
    request.run(reconcile)
    assert request.writes == []


def test_a_copy_that_has_become_the_source_is_kept():
    request = shared(namespace("one"))
    request.run(reconcile)
    spec = {"source": {"namespace": "one", "name": "key"}, "namespaceSelector": "share=yes"}
    request.store(request.object | {"spec": spec})
    again = request.again()
    again.run(reconcile)
    assert (written(again), reason(again)) == ([], "Copied")


@pytest.mark.parametrize(
    "change", [{"namespaceSelector": "a=b-"}, {"source": {"namespace": "a", "name": "a%b"}}]
)
def test_a_selector_or_name_that_the_server_would_refuse_is_an_invalid_spec(change):
    request = shared(namespace("one"))
    request.store(request.object | {"spec": request.object["spec"] | change})
    again = request.again()
    again.run(reconcile)
    assert reason(again) == "InvalidSpec"
