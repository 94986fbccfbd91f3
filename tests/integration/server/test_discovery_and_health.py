"""Discovery, OpenAPI, health checks and timeouts, as the aggregator and the kubelet use them."""

import pytest

from tests.support import API, Api, wait_for
from vnodeslice._api.kinds import GROUP

AGGREGATED = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
RESOURCES = ["heartbeats", "members", "rings", "virtualnodeslices"]


@pytest.fixture
def replica(sandbox):
    with Api(sandbox, "server-0") as replica:
        yield replica


def test_aggregated_discovery_repeats_its_media_type_and_reaches_kube_apiserver(replica, api):
    def ours(client):
        groups = client.get("/apis", headers={"Accept": AGGREGATED}).json()["items"]
        versions = [v for group in groups if group["metadata"]["name"] == GROUP for v in group["versions"]]
        return [each["resource"] for v in versions if v["freshness"] == "Current" for each in v["resources"]]

    reply = replica.get("/apis", headers={"Accept": f"{AGGREGATED},application/json"})
    assert (reply.headers["Content-Type"], reply.headers["Vary"]) == (AGGREGATED, "Accept")
    assert ours(replica) == RESOURCES
    assert wait_for(lambda: ours(api), "kube-apiserver's discovery", timeout=90) == RESOURCES


@pytest.mark.parametrize("accept", [None, f"application/json,{AGGREGATED}", AGGREGATED.replace("v2", "v9")])
def test_other_accept_headers_get_legacy_discovery(replica, accept):
    assert replica.get("/apis", headers={"Accept": accept}).json()["kind"] == "APIGroupList"
    assert replica.read(f"/apis/{GROUP}")["preferredVersion"]["version"] == "v1"
    assert [each["name"] for each in replica.read(API)["resources"]] == RESOURCES


@pytest.mark.parametrize("path", ["/apis", API, "/openapi/v2", "/openapi/v3", f"/openapi/v3{API}"])
def test_every_replica_serves_a_document_with_the_same_etag(replica, sandbox, path):
    tag = replica.get(path).headers["ETag"]
    with Api(sandbox, "server-1") as other:
        same, changed = (other.get(path, headers={"If-None-Match": each}) for each in (tag, '"other"'))
    assert (same.status_code, same.content, changed.status_code) == (304, b"", 200)


def test_openapi_under_its_hash_never_changes_and_a_stale_hash_is_redirected(replica):
    url = replica.read("/openapi/v3")["paths"][API[1:]]["serverRelativeURL"]
    assert replica.get(url).headers["Cache-Control"] == "public, immutable"
    stale = replica.get(f"/openapi/v3{API}?hash=0", allow_redirects=False)
    assert (stale.status_code, stale.headers["Location"]) == (301, url)


def test_health_checks_can_be_listed_excluded_and_run_alone(replica):
    assert replica.get("/readyz?verbose&exclude=etcd").text.splitlines() == [
        "[+]ping ok",
        "[+]etcd excluded: ok",
        "[+]shutdown ok",
        "readyz check passed",
    ]
    assert "etcd" not in replica.get("/livez?verbose").text
    assert (replica.get("/readyz/etcd").text, replica.get("/readyz/other").status_code) == ("ok", 404)


def test_a_request_ends_at_its_timeout(replica):
    reply = replica.get(f"{API}/rings", params={"resourceVersion": 10**12, "timeout": "50ms"})
    assert (reply.status_code, reply.json()["reason"]) == (504, "Timeout")
    assert "allotted timeout" in reply.json()["message"]
    assert reply.headers["Cache-Control"] == "no-cache, private"


@pytest.mark.parametrize(
    ("method", "path", "code"),
    [
        ("GET", "/apis/other.k8s.io/v1/rings", 404),
        ("GET", f"{API}/rings/web", 404),
        ("GET", f"{API}/namespaces/default/rings/web/status", 404),
        ("GET", f"{API}/namespaces//rings", 404),
        ("GET", f"{API}/namespaces/default/heartbeats", 405),
        ("POST", f"{API}/rings", 405),
        ("DELETE", f"{API}/rings", 405),
        ("POST", f"{API}/namespaces/default/virtualnodeslices", 405),
        ("DELETE", f"{API}/namespaces/default/virtualnodeslices", 405),
        ("OPTIONS", f"{API}/namespaces/default/rings", 405),
    ],
)
def test_an_unserved_path_or_method_gets_a_status(replica, method, path, code):
    status = replica.request(method, path).json()
    assert (status["kind"], status["code"]) == ("Status", code)
