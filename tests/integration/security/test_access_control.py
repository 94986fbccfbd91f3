"""Authentication, authorization and audit on a real replica."""

import json
from datetime import UTC, datetime, timedelta

import pytest
import requests

from tests.support import API, Api, wait_for
from tests.support.scrape import Scrape
from vnodeslice_certs import PairFiles, issue, new_authority

RINGS = f"{API}/namespaces/default/rings"
AS_ADMIN = {"X-Remote-User": "root", "X-Remote-Group": "system:masters"}
RBAC = "/apis/rbac.authorization.k8s.io/v1"


@pytest.fixture
def call(sandbox, tmp_path):
    """Return a function that calls a replica directly, with only the credentials that it is given."""

    def call(pair=None, headers=None, path=RINGS, method="GET", **options):
        files = PairFiles.named(tmp_path, "caller")
        if pair:
            files.write(pair)
        with Api(sandbox, "server-0", cert=files if pair else None) as api:
            api.headers.pop("Authorization", None)
            return api.request(method, path, headers=headers, **options)

    return call


def forbidden_user(reply):
    assert reply.status_code == 403, reply.text
    return json.JSONDecoder().raw_decode(reply.json()["message"].partition("User ")[2])[0]


def client(authority, name, *groups, **options):
    return issue(authority.read(), name, client=True, organizations=groups, **options)


def allow(api, name, subject, rule):
    api.create(f"{RBAC}/clusterroles", {"metadata": {"name": name}, "rules": [rule]})
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name}
    api.create(
        f"{RBAC}/clusterrolebindings", {"metadata": {"name": name}, "roleRef": role, "subjects": [subject]}
    )


def test_without_credentials_only_the_probes_answer(call):
    assert [call(path=path).text for path in ("/livez", "/readyz", "/healthz")] == ["ok"] * 3
    for path in (RINGS, "/metrics", f"{API}/metrics", "/readyz/etcd", "/openapi/v3", "/apis"):
        assert forbidden_user(call(path=path, headers=AS_ADMIN)) == "system:anonymous"


def test_there_is_no_plain_http(sandbox):
    with requests.Session() as plain, pytest.raises(requests.ConnectionError):
        plain.trust_env = False
        plain.get(sandbox.url("server-0").replace("https", "http") + "/livez", timeout=30)


@pytest.mark.parametrize("authorization", ["Bearer wrong", "Bearer", "Basic YTpi"])
def test_bad_credentials_are_401_and_not_anonymous(call, authorization):
    reply = call(headers={"Authorization": authorization})
    assert (reply.status_code, reply.json()["reason"]) == (401, "Unauthorized")


def test_a_token_has_the_rights_of_its_account_and_no_others(sandbox, namespace):
    kubeconfig = sandbox.service_account_kubeconfig(namespace, "robot")
    sandbox.grant_member(namespace, "robot")
    own, robot = f"{API}/namespaces/{namespace}/rings", f"system:serviceaccount:{namespace}:robot"
    for process in ("server-0", "kube-apiserver"):
        with Api(sandbox, process, kubeconfig=kubeconfig) as api:
            assert api.get(own).status_code == 200
            assert forbidden_user(api.get(RINGS, headers=AS_ADMIN)) == robot
            assert forbidden_user(api.delete(f"{own}/any")) == robot
            assert forbidden_user(api.get(f"{API}/rings", params={"watch": "true"})) == robot
            assert forbidden_user(api.get("/metrics")) == robot


def test_a_client_certificate_names_the_user_and_the_groups(sandbox, api, call, namespace):
    rule = {"nonResourceURLs": ["/metrics"], "verbs": ["get"]}
    allow(api, namespace, {"kind": "Group", "name": namespace}, rule)
    names = (f"scraper-{number}" for number in range(1_000))  # A denial is cached for each user.
    wait_for(lambda: call(client(sandbox.pki.cluster_ca, next(names), namespace), path="/metrics").ok, "RBAC")
    assert forbidden_user(call(client(sandbox.pki.cluster_ca, "ann", namespace))) == "ann"
    assert forbidden_user(call(client(sandbox.pki.cluster_ca, "bob"), path="/metrics")) == "bob"


def test_the_front_proxy_names_the_user(sandbox, call):
    proxy = sandbox.pki.front_proxy_client.read()
    assert call(proxy, AS_ADMIN).status_code == 200
    assert forbidden_user(call(proxy, {"X-Remote-User": "zoë".encode()})) == "zoë"
    assert call(proxy).status_code == 401


def test_a_certificate_from_the_client_ca_is_never_the_front_proxy(sandbox, call):
    assert (
        forbidden_user(call(client(sandbox.pki.cluster_ca, "front-proxy-client"), AS_ADMIN))
        == "front-proxy-client"
    )


def test_the_front_proxy_ca_is_trusted_only_for_an_allowed_name(sandbox, call):
    other = client(sandbox.pki.front_proxy_ca, "other", "system:masters")
    assert call(other, AS_ADMIN).status_code == call(other).status_code == 401


@pytest.mark.parametrize("fault", ["same name, other key", "our serving CA", "expired", "not for clients"])
def test_an_invalid_certificate_fails_the_handshake(sandbox, call, fault):
    pki, name = sandbox.pki, "front-proxy-client"
    pair = {
        "same name, other key": lambda: issue(new_authority("sandbox-front-proxy-ca"), name, client=True),
        "our serving CA": lambda: client(pki.serving_ca, name),
        "expired": lambda: client(
            pki.front_proxy_ca, name, now=datetime.now(UTC) - timedelta(days=2), lifetime=timedelta(days=1)
        ),
        "not for clients": lambda: issue(pki.front_proxy_ca.read(), name, hosts=["localhost"]),
    }[fault]()
    with pytest.raises(requests.ConnectionError):
        call(pair, AS_ADMIN)


def test_the_aggregator_may_fetch_openapi_and_nothing_else(sandbox, call):
    """The aggregator's user has no groups, and it never retries after a 403."""
    proxy, aggregator = sandbox.pki.front_proxy_client.read(), {"X-Remote-User": "system:aggregator"}
    assert [call(proxy, aggregator, f"/openapi/{v}").status_code for v in ("v2", "v3")] == [200, 200]
    assert forbidden_user(call(proxy, aggregator)) == "system:aggregator"


def test_etcd_refuses_a_client_without_our_certificate(sandbox):
    with requests.Session() as direct:
        direct.trust_env, direct.verify = False, str(sandbox.pki.etcd_ca.certificate)
        for files in (None, sandbox.pki.admin):
            cert = files and (str(files.certificate), str(files.key))
            with pytest.raises(requests.ConnectionError):
                direct.get(sandbox.url("etcd-0") + "/version", cert=cert, timeout=30)


def audited(sandbox, audit_id):
    logs = "".join(sandbox.log(f"server-{index}").read_text() for index in range(2))
    return [json.loads(line) for line in logs.splitlines() if f'"auditID":"{audit_id}"' in line]


def audit_of(sandbox, reply):
    (audit_id,) = set(reply.headers["Audit-Id"].split(", "))  # kube-apiserver sends the same id.
    (line,) = wait_for(lambda: audited(sandbox, audit_id), "the audit line")
    return line


def test_each_write_is_audited_and_reads_and_heartbeats_are_not(sandbox, api, call, namespace):
    path = f"{API}/namespaces/{namespace}"
    with Api(sandbox, "server-0") as replica:
        unaudited = [replica.get(f"{path}/rings"), replica.post(f"{path}/heartbeats", json={})]
    impersonating = {
        "Impersonate-User": "ann",
        "Impersonate-Group": "system:masters",
        "Impersonate-Extra-a%2Fb": "c",
    }
    ring = {"metadata": {"generateName": "r-"}, "spec": {"slices": 1}}
    created = api.post(f"{path}/rings", json=ring, headers=impersonating)
    line = audit_of(sandbox, created)
    assert (line["verb"], line["responseStatus"]) == ("create", {"code": 201})
    assert (line["user"]["username"], line["user"]["extra"]) == ("ann", {"a/b": ["c"]})
    assert line["objectRef"] == {
        "apiGroup": "loadbalance.k8s.io",
        "apiVersion": "v1",
        "resource": "rings",
        "namespace": namespace,
        "name": created.json()["metadata"]["name"],
    }

    headers = {"Authorization": "Bearer s3cret", "Audit-Id": "not an id"}
    line = audit_of(sandbox, call(headers=headers, method="DELETE", path=f"{path}/rings/a%0Ab%1B"))
    assert (line["objectRef"]["name"], line["responseStatus"]["code"]) == ("a\nb\x1b", 401)
    assert "s3cret" not in sandbox.log("server-0").read_text()
    assert [audited(sandbox, reply.headers["Audit-Id"]) for reply in unaudited] == [[], []]


def test_a_caller_cannot_choose_label_values(sandbox, call):
    def others():
        return Scrape.of(sandbox, "server-0").sum("vnodeslice_requests_total", verb="other", resource="other")

    before = others()
    assert call(method="UNHEARDOF", path=f"{API}/namespaces/unheardof/unheardof").status_code == 403
    wait_for(lambda: others() == before + 1, "the request to be counted")
    assert "unheardof" not in str(Scrape.of(sandbox, "server-0").samples).lower()


def test_oversized_paths_and_headers_are_refused(call):
    assert call(path="/" + "x" * 3_000).json()["message"] == "the path is longer than 2048 characters"
    assert call(path="/livez", headers={"X-Big": "x" * 100_000}).status_code == 200
    assert call(path="/livez", headers={"X-Big": "x" * 140_000}).status_code == 431
