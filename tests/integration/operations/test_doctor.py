"""Breaks each thing that `vnodeslice doctor` checks. test_runbooks.py covers a full etcd."""

import base64
import contextlib
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from tests.integration.operations.doctor_client import doctor, statuses, wait_for_result
from tests.support import API, wait_for
from tests.support.commands import run
from vnodeslice_certs import issue, new_authority
from vnodeslice_tools import shipped
from vnodeslice_tools.cluster import collection_path, object_path
from vnodeslice_tools.doctor import CHECKS, etcd, rings
from vnodeslice_tools.doctor.collector import collect_facts
from vnodeslice_tools.doctor.facts import Unknown
from vnodeslice_tools.installation.rendering import encoded

HOST = f"{shipped.NAME}.{shipped.NAMESPACE}.svc"
FROM_THE_SERVER = [check for check in CHECKS if check.startswith(("etcd-", "budgets", "rings"))]


@pytest.fixture(scope="module")
def sandbox(new_module_sandbox):
    return new_module_sandbox(replicas=1)


@pytest.fixture
def admin(sandbox):
    return sandbox.kubeconfig


@pytest.fixture(scope="module")
def healthy(sandbox):
    wait_for_result(sandbox.kubeconfig, "etcd-space", "ok")
    return collect_facts(sandbox.kubeconfig, None, None, 30)


def shipped_object(kind, name):
    return shipped.pick(shipped.base(), kind, name)


@contextlib.contextmanager
def without(api, item):
    saved = api.read(object_path(item))
    assert api.delete(object_path(item)).ok
    try:
        yield
    finally:
        api.create(collection_path(item), saved | {"metadata": item["metadata"]})


@contextlib.contextmanager
def patched(api, item, field, value):
    saved = api.read(object_path(item))[field]
    api.merge(object_path(item), {field: value})
    try:
        yield
    finally:
        api.merge(object_path(item), {field: saved})


@contextlib.contextmanager
def added(api, item):
    api.create(collection_path(item), item)
    try:
        yield object_path(item)
    finally:
        api.delete(object_path(item))


def serving_secret(certificate):
    metadata = {"name": "vnodeslice-serving", "namespace": shipped.NAMESPACE}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": metadata,
        "data": {"tls.crt": encoded(certificate)},
    }


def with_samples(facts, name, change):
    return replace(facts, samples=[change(s) if s.name == f"vnodeslice_{name}" else s for s in facts.samples])


def test_a_healthy_installation_passes(healthy, admin):
    result = run("doctor", "--kubeconfig", admin, "--timeout=60")
    assert result.returncode == 0, result.stdout
    found = {line.split()[1]: line.split()[0] for line in result.stdout.splitlines()[:-2] if line[0] != " "}
    # These two checks depend on the machine, and a sandbox has no pods and no CronJob.
    assert {found.pop("etcd-version"), found.pop("etcd-fsync")} <= {"ok", "warning"}
    assert found.pop("pods") == "skipped"
    assert list(found.values()) == ["ok"] * (len(CHECKS) - 4), result.stdout


def test_skipped_checks_name_the_missing_permission(sandbox, namespace):
    kubeconfig = sandbox.service_account_kubeconfig(namespace, "member")
    sandbox.grant_member(namespace, "member")
    report = wait_for_result(kubeconfig, "rings", "ok", f"in the namespace {namespace}")
    assert statuses(report) == dict.fromkeys(CHECKS, "skipped") | {"request": "ok", "rings": "ok+skipped"}
    for check, resource in (
        ("rbac", "subjectaccessreviews"),
        ("etcd-space", "metrics"),
        ("pods", "deployments"),
    ):
        assert f'resource "{resource}"' in report[check][0]["message"]


def test_the_wrong_namespace_is_reported(admin):
    wait_for_result(admin, "apiservice", "failed", "not default", "-n", "default")


@pytest.mark.parametrize(
    ("kind", "name", "check", "text"),
    [
        ("ClusterRoleBinding", "vnodeslice-auth-delegator", "rbac", "create subjectaccessreviews"),
        ("ClusterRoleBinding", "vnodeslice-server", "rbac", "get namespaces"),
        ("RoleBinding", "vnodeslice-authentication-reader", "rbac", "extension-apiserver-authentication"),
        ("ClusterRole", "vnodeslice-member", "rbac", "no ClusterRole vnodeslice-member"),
        ("FlowSchema", "vnodeslice-heartbeats", "flowschema", "no FlowSchema vnodeslice-heartbeats"),
        ("PriorityLevelConfiguration", "vnodeslice-heartbeats", "flowschema", "no priority level"),
    ],
)
def test_a_missing_object_is_reported(api, admin, kind, name, check, text):
    with without(api, shipped_object(kind, name)):
        wait_for_result(admin, check, "failed", text)


def test_a_member_role_that_lacks_a_rule_is_reported(api, admin):
    role = shipped_object("ClusterRole", shipped.MEMBER_ROLE)
    with patched(api, role, "rules", role["rules"][:-1]):
        wait_for_result(admin, "rbac", "failed", "lacks create heartbeats")


def test_a_flow_schema_that_misses_or_captures_heartbeats_is_reported(api, admin):
    ours = shipped_object("FlowSchema", "vnodeslice-heartbeats")
    with patched(
        api, ours, "spec", {"rules": shipped_object("FlowSchema", "vnodeslice-reviews")["spec"]["rules"]}
    ):
        wait_for_result(admin, "flowschema", "failed", "matches no heartbeat")
    spec = ours["spec"] | {"matchingPrecedence": 249, "priorityLevelConfiguration": {"name": "workload-low"}}
    with added(api, ours | {"metadata": {"name": "greedy"}, "spec": spec}):
        wait_for_result(admin, "flowschema", "warning", "greedy takes precedence")


def test_pods_that_do_not_start_are_reported(api, admin):
    deployment, members = (
        shipped_object("Deployment", shipped.NAME),
        shipped_object("StatefulSet", shipped.ETCD),
    )
    template = deployment["spec"]["template"]
    metadata = template["metadata"] | {"name": "crashing", "namespace": shipped.NAMESPACE}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
    container = {
        "name": "server",
        "state": {"waiting": {"reason": "CrashLoopBackOff"}},
        "lastState": {"terminated": {"reason": "OOMKilled", "exitCode": 137}},
    }
    with added(api, deployment) as servers, added(api, members) as stores, added(api, pod) as crashing:
        api.merge(f"{crashing}/status", {"status": {"containerStatuses": [container]}})
        wait_for_result(
            admin,
            "pods",
            "failed",
            "0 of 2 server pods are ready; crashing is waiting: CrashLoopBackOff, after OOM",
        )
        api.merge(f"{servers}/status", {"status": {"replicas": 2, "updatedReplicas": 2, "readyReplicas": 2}})
        for ready, status in ((1, "failed"), (2, "warning"), (3, "ok")):
            api.merge(
                f"{stores}/status", {"status": {"replicas": 3, "updatedReplicas": 3, "readyReplicas": ready}}
            )
            wait_for_result(admin, "pods", status, f"{ready} of 3 etcd pods")


def test_a_bad_certificate_in_the_secret_is_found_before_it_is_served(sandbox, api, admin):
    authority, now = sandbox.pki.serving_ca.read(), datetime.now(UTC)

    def made(signer=authority, host=HOST, days=365, at=now):
        return issue(signer, "s", hosts=[host], lifetime=timedelta(days=days), now=at).certificate_pem

    for certificate, check, status, text in (
        (made(), "certificate-name", "ok", f"is for {HOST}"),
        (made(host="other.test"), "certificate-name", "failed", f"is for other.test, not {HOST}"),
        (
            made(new_authority("unknown-ca")),
            "certificate-name",
            "failed",
            "no CA in the APIService's caBundle",
        ),
        (made(days=5), "certificate-expiry", "warning", "certs rotate serving`"),
        (made(days=1, at=now - timedelta(days=2)), "certificate-expiry", "failed", "expired on"),
        (b"garbage", "certificate-name", "failed", "vnodeslice-serving"),
    ):
        with added(api, serving_secret(certificate)):
            wait_for_result(admin, check, status, text)


def test_a_served_certificate_with_the_wrong_name_or_past_its_expiry_is_reported(sandbox, api, admin):
    pki, bundle = sandbox.pki, sandbox.pki.serving_ca.certificate.read_bytes()
    good = pki.serving.read()

    def serve(host, days_left):
        issued = datetime.now(UTC) + timedelta(days_left - 10)
        hosts = [host, "127.0.0.1"]
        pki.serving.write(issue(pki.serving_ca.read(), "s", hosts=hosts, lifetime=timedelta(10), now=issued))

    try:
        serve("other.test", 5)
        wait_for_result(admin, "certificate-expiry", "warning", "the server's serving certificate expires on")
        # Changing the caBundle makes kube-apiserver reconnect.
        api.merge(shipped.API_SERVICE_PATH, {"spec": {"caBundle": base64.b64encode(bundle * 2).decode()}})
        report = wait_for_result(admin, "certificate-name", "failed", f"valid for other.test, not {HOST}")
        assert (statuses(report)["apiservice"], statuses(report)["request"]) == ("ok", "failed")
        serve(HOST, -1)
        wait_for_result(admin, "certificate-expiry", "failed", "x509: certificate has expired")
    finally:
        pki.serving.write(good)
    wait_for_result(admin, "request", "ok")


@pytest.mark.parametrize(
    ("version", "status"),
    [
        *((version, "warning") for version in ("3.3.27", "3.4.41", "3.5.9", "3.5.27", "3.6.0-rc.1", "3.6.8")),
        *((version, "ok") for version in ("3.4.42", "3.5.28", "3.6.9", "3.7.0")),
    ],
)
def test_etcd_versions(healthy, version, status):
    facts = with_samples(healthy, "etcd_info", lambda s: s._replace(labels=s.labels | {"version": version}))
    assert [result.status for result in etcd.version(facts)] == [status]


def test_a_certificate_that_the_apiservices_probe_rejects_is_reported(healthy):
    """From Kubernetes 1.36 the probe verifies the certificate, and requests then get a plain 503."""
    message = "failing or missing response: tls: x509: certificate signed by unknown authority"
    available = {"type": "Available", "status": "False", "reason": "FailedDiscoveryCheck", "message": message}
    facts = replace(
        healthy,
        api_service=healthy.api_service | {"status": {"conditions": [available]}},
        request_failure=Unknown("service unavailable", code=503),
    )
    assert "see the certificate checks" in next(CHECKS["apiservice"](facts)).remedy
    assert "unknown authority" in next(CHECKS["certificate-name"](facts)).message


def test_a_corrupt_alarm_is_reported(healthy):
    facts = with_samples(healthy, "etcd_alarm", lambda s: s._replace(value=s.labels["alarm"] == "CORRUPT"))
    assert [(f.status, f.message[:7]) for f in etcd.alarms(facts)] == [("failed", "CORRUPT")]


@pytest.mark.parametrize(("share", "status"), [(0.79, "ok"), (0.81, "warning"), (0.96, "failed")])
def test_etcd_space(healthy, share, status):
    facts = with_samples(healthy, "etcd_db_size_bytes", lambda s: s._replace(value=share * 2**33))
    assert [result.status for result in etcd.space(facts)] == [status]


@pytest.mark.parametrize(
    ("slow", "status", "text"), [(1, "ok", "up to 1 ms"), (2, "warning", "up to 128 ms")]
)
def test_etcd_fsync(healthy, slow, status, text):
    """A test cannot slow a disk, so this fills the real buckets: of 100 fsyncs, `slow` took 100 ms."""

    def count(sample):
        return sample._replace(value=100 - slow * (float(sample.labels["le"]) < 0.1))

    (result,) = etcd.fsync(with_samples(healthy, "etcd_wal_fsync_duration_seconds_bucket", count))
    assert result.status == status
    assert text in result.message


def test_rings_that_are_unowned_paused_or_stuck_deleting_are_reported(api, admin, namespace):
    ours = f"{API}/namespaces/{namespace}"
    spec = {"slices": 2, "maxSlicesPerMember": 1, "leaseDurationSeconds": 600, "settleSeconds": 0}
    api.create(f"{ours}/rings", {"metadata": {"name": "web"}, "spec": spec})
    wait_for_result(admin, "rings", "warning", "2 of 2 (NoMembers) Start the controller")
    api.create(f"{ours}/members", {"metadata": {"name": "m"}, "spec": {"ring": "web", "identity": "m"}})
    wait_for_result(admin, "rings", "warning", "1 of 2 (NoRoom) Add members")
    facts = collect_facts(admin, None, None, 30)
    (result,) = rings.stuck(replace(facts, now=facts.now + timedelta(seconds=610)))
    assert result.status == "failed"

    # Without a planner, a Ring's status is stale or missing.
    (ring,) = facts.rings
    stale = ring | {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
    for shown, text in ((stale, "says Ready, but 1 slices"), (ring | {"status": {}}, "has not been planned")):
        (result,) = rings.stuck(replace(facts, rings=[shown]))
        assert text in result.message

    api.merge(f"{ours}/rings/web", {"spec": {"maxSlicesPerMember": None}})
    wait_for_result(admin, "rings", "ok", "none of 1")
    api.merge(f"{ours}/rings/web", {"spec": {"paused": True}})
    api.create(f"{ours}/members", {"metadata": {"name": "n"}, "spec": {"ring": "web", "identity": "n"}})
    wait_for_result(admin, "rings", "warning", "Unset spec.paused")

    api.merge(f"{ours}/rings/web", {"metadata": {"finalizers": ["example.com/keep"]}})
    api.delete(f"{ours}/rings/web")
    wait_for_result(admin, "rings", "warning", "waits for its members to leave")
    for member in api.read(f"{ours}/members")["items"]:
        reference = {key: member["metadata"][key] for key in ("name", "uid")}
        api.post(f"{ours}/heartbeats", json={"spec": {"member": reference, "stopped": True}})
    wait_for_result(admin, "rings", "warning", "waits for the finalizers example.com/keep")


def test_the_report_follows_each_component_going_down(sandbox, api, admin):
    sandbox.stop("etcd-0", grace_seconds=0)
    report = wait_for_result(admin, "etcd-members", "failed")
    assert "see the etcd checks" in report["request"][0]["remedy"]

    sandbox.stop("server-0", grace_seconds=0)
    assert api.delete(f"/api/v1/namespaces/{shipped.NAMESPACE}/services/{shipped.NAME}").ok
    report = wait_for_result(admin, "apiservice", "failed", "ServiceNotFound")
    found = statuses(report)
    assert (found["request"], found["pods"], found["rbac"], found["flowschema"]) == (
        "failed",
        "failed",
        "ok",
        "ok",
    )
    for check in FROM_THE_SERVER:
        assert (found[check], "does not respond" in report[check][0]["message"]) == ("skipped", True)

    assert api.delete(shipped.API_SERVICE_PATH).ok
    wait_for(lambda: api.get(f"{API}/rings").status_code == 404, "the API to be gone")
    report = doctor(admin)
    assert [report[check][0]["remedy"] for check in ("apiservice", "request")] == [
        "Run `vnodeslice install`."
    ] * 2

    sandbox.stop("kube-apiserver", grace_seconds=0)
    result = run("doctor", "--kubeconfig", admin)
    assert result.returncode == 1
    assert result.stderr.startswith("error: cannot run any check")
