"""Checks the monitoring overlay and etcd's settings against what real processes expose."""

import asyncio
import json
import re
from collections import defaultdict

import promql_parser as promql
import pytest
import requests
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.integration.operations import runbook
from tests.support import API, Api, wait_for_async
from vnodeslice import Controller
from vnodeslice_tools import shipped
from vnodeslice_tools.doctor import CHECKS
from vnodeslice_tools.sandbox import _https, _ports

OVERLAY = shipped.directory() / "overlays" / "monitoring"
DASHBOARD = json.loads((OVERLAY / "dashboard.json").read_text())
(RULE_FILE,) = shipped.load("overlays/monitoring/alerts.yaml")
RULES = [rule for group in RULE_FILE["spec"]["groups"] for rule in group["rules"]]
TARGET_LABELS = {"job", "instance", "namespace", "pod"}
"""Prometheus adds these labels, and would rename any of ours that clashed with them."""

ETCD_SETTINGS = {
    "--quota-backend-bytes": str(8 << 30),
    "--auto-compaction-mode": "periodic",
    "--auto-compaction-retention": "5m",
    "--heartbeat-interval": "250",
    "--election-timeout": "1250",
    "--max-request-bytes": str(32 << 20),
    "--experimental-corrupt-check-time": "15m",
    "--experimental-enable-lease-checkpoint": "true",
}


def series_in(*scrapes):
    """Return the values of each label of each metric."""
    series = defaultdict(lambda: defaultdict(set))
    for text in scrapes:
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                labels = series[sample.name]
                for label, value in sample.labels.items():
                    labels[label].add(value)
    return dict(series)


def labels_of(expr, series):
    """Return the labels of an expression's result. Fail on any name that the series do not have."""
    match expr:
        case promql.MatrixSelector():
            return labels_of(expr.vector_selector, series)
        case promql.VectorSelector():
            assert expr.name in series, f"no metric {expr.name}"
            labels = series[expr.name]
            assert not labels.keys() & TARGET_LABELS
            for matcher in expr.matchers.matchers:
                assert matcher.name in labels.keys() | TARGET_LABELS, f"no label {matcher.name}"
                # A healthy server has not yet returned every status code.
                for option in matcher.value.split("|") if matcher.name != "code" else ():
                    assert option.startswith("$") or option in labels[matcher.name], f"no value {option}"
            return labels.keys() | TARGET_LABELS
        case promql.AggregateExpr():
            kept = set(expr.modifier.labels if expr.modifier else ())
            assert kept <= labels_of(expr.expr, series), f"no label among {kept}"
            return kept
        case promql.BinaryExpr():
            sides = [found for side in (expr.lhs, expr.rhs) if (found := labels_of(side, series)) is not None]
            if expr.modifier and expr.modifier.matching:
                assert all(set(expr.modifier.matching.labels) <= side for side in sides), (
                    "no label to match on"
                )
            else:
                assert all(side == sides[0] for side in sides), "the sides never match"
            return sides[0] if sides else None
        case promql.Call():
            labels = labels_of(expr.args[-1], series) if expr.args else None
            if expr.func.name == "histogram_quantile":
                assert "le" in labels, "no label le"
                return labels - {"le"}
            return set() if expr.func.name == "absent" else labels
        case promql.ParenExpr():
            return labels_of(expr.expr, series)
        case promql.NumberLiteral():
            return None
    raise AssertionError(f"cannot check {expr}")


def check(query, shown, series):
    """`shown` are the labels that a legend or an annotation prints."""
    try:
        labels = labels_of(promql.parse(query.replace("$__rate_interval", "1m")), series)
        assert set(shown) <= labels, f"no label among {shown}"
    except AssertionError as error:
        raise AssertionError(f"{query}: {error}") from None


@pytest.fixture(scope="module")
def overlay(sandbox):
    return list(yaml.safe_load_all(sandbox.kubectl("kustomize", str(OVERLAY)).stdout))


@pytest.fixture
async def series(sandbox, api, namespace):
    """The series that a server replica and a working controller expose."""
    api.create(f"{API}/namespaces/{namespace}/rings", {"metadata": {"name": "web"}, "spec": {"slices": 2}})
    api.create(f"/api/v1/namespaces/{namespace}/configmaps", {"metadata": {"name": "one"}})

    async def reconcile(request):
        pass

    def scrape():
        with Api(sandbox, "server-0") as server, requests.Session() as plain:
            plain.trust_env = False
            try:
                found = series_in(server.get("/metrics").text, plain.get(metrics, timeout=30).text)
            except requests.ConnectionError:
                return None
        return "vnodeslice_reconciles_total" in found and "vnodeslice_etcd_alarm" in found and found

    # Make sure that this replica has seen a heartbeat, even if it rejects it.
    with Api(sandbox, "server-0") as server:
        server.post(
            f"{API}/namespaces/{namespace}/heartbeats", json={"spec": {"member": {"name": "m", "uid": "u"}}}
        )
    with _ports.claim_block() as claim:
        port = claim.getsockname()[1] + 1
        metrics = f"http://127.0.0.1:{port}/metrics"
        controller = Controller(
            ring="web",
            resource="v1/configmaps",
            reconcile=reconcile,
            namespace=namespace,
            watch_namespace=namespace,
            kubeconfig=sandbox.kubeconfig,
            health_host="127.0.0.1",
            health_port=port,
        )
        serving = asyncio.create_task(controller.serve())
        try:
            return await wait_for_async(lambda: asyncio.to_thread(scrape), "a reconcile", 60, 0.2)
        finally:
            serving.cancel()
            await asyncio.wait([serving])


async def test_every_query_names_metrics_and_labels_that_exist(series):
    for rule in RULES:
        check(rule["expr"], re.findall(r"\$labels\.(\w+)", json.dumps(rule["annotations"])), series)
    variables = DASHBOARD["templating"]["list"]
    for variable in variables[1:]:
        query, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        check(query, [label], series)
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"] if panel["type"] != "row" else ():
            check(target["expr"], re.findall(r"{{(\w+)}}", target.get("legendFormat", "")), series)
    used = set(re.findall(r"\$(?!__)(\w+)", json.dumps(DASHBOARD)))
    assert used == {variable["name"] for variable in variables}

    for query, shown, fault in (
        ("vnodeslice_ring_unowned", [], "no metric"),
        ('vnodeslice_slices{phase="open"}', [], "no label phase"),
        ('vnodeslice_slices{stage="opened"}', [], "no value opened"),
        ("max by (rings) (vnodeslice_ring_slices)", [], "no label among"),
        ("max by (ring) (vnodeslice_ring_slices)", ["ring_namespace"], "no label among"),
        ("vnodeslice_etcd_alarm / vnodeslice_etcd_up", [], "never match"),
        ("histogram_quantile(0.9, sum(vnodeslice_event_loop_lag_seconds_bucket))", [], "no label le"),
    ):
        with pytest.raises(AssertionError, match=fault):
            check(query, shown, series)


async def test_the_overlay_lets_its_own_account_scrape_and_do_nothing_else(sandbox, overlay):
    native = [item for item in overlay if not item["apiVersion"].startswith("monitoring.coreos.com/")]
    strictly = ["--server-side", "--validate=strict", "--warnings-as-errors"]
    sandbox.kubectl("apply", *strictly, "-f", "-", input=yaml.safe_dump_all(native))
    (endpoint,) = shipped.pick(overlay, "ServiceMonitor", shipped.NAME)["spec"]["endpoints"]
    token = shipped.pick(overlay, "Secret", endpoint["authorization"]["credentials"]["name"])
    account = token["metadata"]["annotations"]["kubernetes.io/service-account.name"]
    kubeconfig = sandbox.service_account_kubeconfig(shipped.NAMESPACE, account)
    with Api(sandbox, "server-0", kubeconfig=kubeconfig) as scraper:
        await wait_for_async(lambda: "vnodeslice_planner" in scraper.get("/metrics").text, "a scrape")
        assert scraper.get(f"{API}/rings").status_code == 403


def test_the_monitors_and_the_policy_find_the_shipped_services(overlay):
    for name in (shipped.NAME, shipped.ETCD):
        monitor = shipped.pick(overlay, "ServiceMonitor", name)["spec"]
        service = shipped.pick(shipped.base(), "Service", name)
        assert monitor["selector"]["matchLabels"] == service["metadata"]["labels"]
        ports = {port["name"]: port["port"] for port in service["spec"]["ports"]}
        port = ports[monitor["endpoints"][0]["port"]]
    policy = shipped.pick(overlay, "NetworkPolicy", "vnodeslice-etcd-metrics")["spec"]
    assert policy["podSelector"]["matchLabels"] == service["spec"]["selector"]
    assert policy["ingress"][0]["ports"] == [{"port": port}]
    assert json.loads(shipped.pick(overlay, "ConfigMap", "vnodeslice-dashboard")["data"]["vnodeslice.json"])


def test_the_docs_name_every_alert_and_every_check():
    documented = re.findall(r"`(Vnodeslice\w+)`", runbook.section("Alerts and the dashboard"))
    assert documented == [rule["alert"] for rule in RULES]
    assert re.findall(r"^\| `([\w-]+)`", runbook.section("The doctor"), re.M) == list(CHECKS)


def test_the_manifests_the_sandbox_and_the_docs_agree_on_etcds_settings(sandbox):
    container = shipped.container(shipped.pick(shipped.base(), "StatefulSet", shipped.ETCD))
    in_manifest = runbook.flags(container["command"] + container["args"])
    in_sandbox = runbook.flags(runbook.command_line(sandbox, "etcd-0"))
    in_docs = runbook.flags(re.findall(r"`(--[\w-]+=\w+)`", runbook.section("etcd's settings")))
    for flags in (in_manifest, in_sandbox, in_docs):
        assert flags.items() >= ETCD_SETTINGS.items()

    def volume(flag):
        return [
            m["name"] for m in container["volumeMounts"] if in_manifest[flag].startswith(f"{m['mountPath']}/")
        ]

    assert (volume("--data-dir"), volume("--wal-dir")) == (["data"], ["wal"])
    for flag in ("--data-dir", "--wal-dir"):
        assert f"echo {in_manifest[flag]};" in runbook.steps("Set up the shell")
    (source,) = container["envFrom"]
    assert f"create configmap {source['configMapRef']['name']} " in runbook.steps("Set up the shell")
    assert list((sandbox.directory / in_sandbox["--wal-dir"]).glob("*.wal"))
    pki = sandbox.pki
    _, metrics = _https.request(
        sandbox.process("etcd-0").port, "/metrics", ca=pki.etcd_ca.certificate, client=pki.etcd_client
    )
    assert float(re.search(r"^etcd_server_quota_backend_bytes (.*)", metrics, re.M)[1]) == 8 << 30
