"""Tests what the Helm chart renders, and that it agrees with `vnodeslice install` and kustomize."""

import json
import re
import tomllib

import pytest
import yaml

from tests.support.commands import call
from tests.support.helm import HelmError, helm
from vnodeslice_tools import shipped

CHART = shipped.directory()
VERSION = tomllib.loads((CHART.parent / "pyproject.toml").read_text())["project"]["version"]
IMAGE = {"repository": "example.test:5000/vnodeslice"}


@pytest.fixture
def render(tmp_path):
    def render(*args, **values):
        text = helm(
            tmp_path,
            "template",
            "any",
            CHART,
            "--kube-version=1.30.0",
            *args,
            values={"image": IMAGE} | values,
        )
        return by_name(yaml.safe_load_all(text))

    return render


def by_name(objects):
    """The names of Jobs end in a hash, which each tool computes in its own way."""
    return {(o["kind"], re.sub("-[0-9a-f]{8}$", "", o["metadata"]["name"])): o for o in objects}


def pods(objects):
    specs = [item["spec"].get("jobTemplate", item)["spec"] for item in objects.values() if "spec" in item]
    return [spec["template"]["spec"] for spec in specs if "template" in spec]


def test_the_chart_passes_lint_and_has_the_projects_version(tmp_path):
    helm(tmp_path, "lint", "--strict", CHART, values={"image": IMAGE})
    (chart,) = shipped.load("Chart.yaml")
    assert chart["version"] == chart["appVersion"] == VERSION


def test_rendering_is_repeatable_and_holds_no_key_and_no_apiservice(render):
    objects = render()
    assert objects == render()
    assert not {"Secret", "APIService"} & {kind for kind, _ in objects}


@pytest.mark.parametrize(
    ("values", "flags"),
    [
        ({}, []),
        ({"server": {"port": 10250}, "openshift": True}, ["--port=10250", "--openshift"]),
        (
            {"etcd": {"image": "etcd:3.7", "version": "3.7", "storageClass": "fast"}},
            [
                "--etcd-image=etcd:3.7",
                "--storage-class=fast",
                f"--patch={CHART}/overlays/etcd-3.6/patch.yaml",
            ],
        ),
        (
            {"externalEtcd": {"servers": ["https://a.test:1", "https://b.test:1"]}},
            ["--etcd-servers=https://a.test:1,https://b.test:1"],
        ),
    ],
)
def test_the_chart_and_install_agree(render, values, flags):
    # YAML would read this namespace as a number.
    chart = render("--namespace=123", **values)
    image = f"{IMAGE['repository']}:{VERSION}"
    ours = by_name(
        yaml.safe_load_all(call("install", "--print", "--no-keys", "-n123", "--image", image, *flags))
    )
    del ours["Namespace", "123"], chart["Job", "vnodeslice-unregister"]
    del chart["Job", "vnodeslice-register"]["spec"]["backoffLimit"]
    for name in ("vnodeslice-certificates", "vnodeslice-register"):
        assert chart.pop(("Job", name))["spec"] == ours.pop(("Job", name))["spec"]
    assert chart == ours


def test_cert_manager_and_monitoring_add_what_their_overlays_hold(render, sandbox):
    def overlay(name):
        return by_name(yaml.safe_load_all(sandbox.kubectl("kustomize", str(CHART / name)).stdout))

    enabled = {"enabled": True}
    plain, chart = render(), render("-n", shipped.NAMESPACE, certManager=enabled, monitoring=enabled)
    added = {name: item for name, item in overlay("overlays/cert-manager").items() if name not in plain}
    del added["Namespace", shipped.NAMESPACE], added["APIService", shipped.API_SERVICE]
    assert {name: chart[name] for name in chart.keys() - plain} == added | overlay("overlays/monitoring")
    assert plain.keys() - chart == {("CronJob", "vnodeslice-renewal"), ("Job", "vnodeslice-certificates")}


def test_a_failed_hook_is_deleted_because_uninstalling_would_leave_it(render):
    objects = render()
    for name in ("vnodeslice-register", "vnodeslice-unregister"):
        assert "hook-failed" in objects["Job", name]["metadata"]["annotations"]["helm.sh/hook-delete-policy"]


def test_the_servers_extra_flags_come_last(render):
    server = render(server={"extraArgs": ["--max-members=8000"]})["Deployment", "vnodeslice"]
    assert server["spec"]["template"]["spec"]["containers"][0]["args"][-1] == "--max-members=8000"


def test_values_reach_every_pod_that_they_concern(render):
    scheduling = {"nodeSelector": {"pool": "system"}, "tolerations": [{"operator": "Exists"}]}
    objects = render(
        image=IMAGE | {"tag": 20260101, "pullPolicy": "Always"},
        imagePullSecrets=[{"name": "registry"}],
        server=scheduling | {"replicas": 3, "resources": {"limits": {"memory": "4Gi"}}},
        etcd=scheduling | {"dataSize": "50Gi", "priorityClassName": "high"},
        monitoring={"enabled": True, "labels": {"release": "p"}, "prometheus": {"namespace": "metrics"}},
    )
    assert len(pods(objects)) == 6
    for pod in pods(objects):
        assert pod.items() >= (scheduling | {"imagePullSecrets": [{"name": "registry"}]}).items()
        (container,) = pod["containers"]
        assert (container["image"], container["imagePullPolicy"]) == (
            f"{IMAGE['repository']}:20260101",
            "Always",
        )
    server, etcd = objects["Deployment", shipped.NAME], objects["StatefulSet", shipped.ETCD]["spec"]
    assert server["spec"]["replicas"] == 3
    assert shipped.container(server)["resources"]["limits"] == {"memory": "4Gi"}
    assert shipped.container(server)["resources"]["requests"]
    assert etcd["template"]["spec"]["priorityClassName"] == "high"
    sizes = [claim["spec"]["resources"]["requests"]["storage"] for claim in etcd["volumeClaimTemplates"]]
    assert sizes == ["50Gi", "4Gi"]
    assert objects["PrometheusRule", "vnodeslice"]["metadata"]["labels"]["release"] == "p"
    assert '"monitoring"' not in json.dumps(list(objects.values()))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": {}}, "Set image.repository"),
        ({"image": {"repository": "vnodeslice:1"}}, "Put those in image.tag"),
        ({"image": {"repository": "a.test:5000/b@sha256:0"}}, "Put those in image.tag"),
        ({"etcd": {"dataSize": "8G"}}, "etcd.dataSize, 8G, is below etcd's quota"),
        (
            {"etcd": {"dataSize": "9Gi", "extraArgs": ["--quota-backend-bytes=9999999999"]}},
            "9999999999 bytes",
        ),
        ({"server": {"replicaz": 3}}, "replicaz"),
        ({"server": {"port": 443}}, "server.port"),
        ({"etcd": {"members": 2}}, "etcd.members"),
        ({"etcd": {"version": 3.6}}, "needs etcd.image"),
        ({"externalEtcd": {"servers": ["http://etcd.test:2379"]}}, "externalEtcd.servers"),
    ],
)
def test_bad_values_name_the_cause(render, values, message):
    with pytest.raises(HelmError, match=message):
        render(**values)
