"""Tests the manifests, `install`, `uninstall` and `certs` on a cluster that starts without vnodeslice."""

import base64
import json
import re
import shutil
import ssl

import pytest
import yaml

from tests.support import API, Api, wait_for
from tests.support.commands import call
from tests.support.kubelet import Heartbeats, Kubelet, add_storage_class, loopback, rolled_out
from vnodeslice_certs import describe, parse_certificates
from vnodeslice_tools import shipped
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.installation import jobs
from vnodeslice_tools.installation.rendering import wanted_leaves

IMAGE = "example.test/vnodeslice:1"


@pytest.fixture(scope="module")
def sandbox(new_module_sandbox):
    sandbox = new_module_sandbox(replicas=0)
    with Api(sandbox) as api:
        add_storage_class(api)
        add_storage_class(api, "fast", default=False)
    return sandbox


@pytest.fixture
def vnodeslice(sandbox):
    def vnodeslice(*args):
        return json.loads(call(*args, "--kubeconfig", sandbox.kubeconfig, "-o", "json"))

    vnodeslice("uninstall", "--delete-data")
    return vnodeslice


@pytest.fixture
def no_server(sandbox, tmp_path):
    """Points the APIService at the sandbox's balancer, which has no replicas and closes every connection."""
    return loopback(tmp_path, sandbox.process("balancer").port)


def kustomize(sandbox, name):
    return list(yaml.safe_load_all(sandbox.kubectl("kustomize", str(shipped.directory() / name)).stdout))


def by_name(objects):
    return {(item["kind"], item["metadata"]["name"]): item for item in objects}


def printed(*args):
    return list(yaml.safe_load_all(call("install", "--print", "--image", IMAGE, *args)))


def external_etcd(sandbox):
    pki = sandbox.pki
    return [
        f"--etcd-servers={sandbox.url('etcd-0')}",
        f"--etcd-cafile={pki.etcd_ca.certificate}",
        f"--etcd-certfile={pki.etcd_client.certificate}",
        f"--etcd-keyfile={pki.etcd_client.key}",
    ]


def dry_run(sandbox, objects):
    """Do a server-side dry run. Warnings fail it, which enforces the restricted Pod Security level."""
    for item in objects:
        if item["kind"] != "Namespace" and item["metadata"].get("namespace") == "default":
            item["metadata"]["namespace"] = shipped.NAMESPACE
    flags = [
        "--server-side",
        "--force-conflicts",
        "--dry-run=server",
        "--validate=strict",
        "--warnings-as-errors",
    ]
    result = sandbox.kubectl("apply", *flags, "-f", "-", input=yaml.safe_dump_all(objects))
    assert len(result.stdout.splitlines()) == len(objects)


@pytest.mark.parametrize("name", ["base", "overlays/external-etcd", "overlays/cert-manager", "workload"])
def test_kube_apiserver_accepts_every_object_of_a_kind_that_it_serves(sandbox, name):
    foreign = ("cert-manager.io/", "loadbalance.k8s.io/")
    dry_run(
        sandbox, [item for item in kustomize(sandbox, name) if not item["apiVersion"].startswith(foreign)]
    )


def test_the_workloads_file_is_valid_alone_and_moves_to_another_namespace(sandbox, tmp_path):
    dry_run(sandbox, [item for item in shipped.load("workload/controller.yaml") if item["kind"] != "Ring"])
    folder = shutil.copytree(shipped.directory() / "workload", tmp_path / "workload")
    settings = folder / "kustomization.yaml"
    settings.write_text(settings.read_text().replace("namespace: default", "namespace: shop"))
    assert set(re.findall(r"namespace: (\S+)", sandbox.kubectl("kustomize", str(folder)).stdout)) == {"shop"}


def test_the_kustomize_components_do_what_install_does(sandbox, tmp_path):
    shutil.copytree(shipped.directory(), tmp_path / "manifests")
    settings = {
        "resources": ["manifests/base"],
        "components": ["manifests/overlays/openshift", "manifests/overlays/etcd-3.6"],
        "images": [{"name": "vnodeslice", "newName": IMAGE}],
    }
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(settings))
    theirs = by_name(kustomize(sandbox, tmp_path))
    ours = by_name(
        printed("--no-keys", "--openshift", "--patch", tmp_path / "manifests/overlays/etcd-3.6/patch.yaml")
    )
    for name in (("Deployment", shipped.NAME), ("StatefulSet", shipped.ETCD)):
        assert ours[name] == theirs[name]
    assert not re.search('runAsUser|Group": 65532|--experimental', json.dumps(list(ours.values())))


def test_the_dry_run_would_notice_an_unrestricted_pod(sandbox):
    deployment = shipped.pick(shipped.base(), "Deployment", shipped.NAME)
    del shipped.container(deployment)["securityContext"]
    with pytest.raises(ToolError, match="PodSecurity"):
        dry_run(sandbox, [deployment])


def test_install_and_kustomize_agree(sandbox):
    assert by_name(shipped.base()) == by_name(kustomize(sandbox, "base"))
    setup = by_name(shipped.load(*jobs.FILES))
    ours = {name for name in by_name(printed(*external_etcd(sandbox))).keys() - setup if name[0] != "Secret"}
    assert ours == by_name(kustomize(sandbox, "overlays/external-etcd")).keys()


def test_cert_manager_is_asked_for_what_install_would_issue(sandbox):
    objects = by_name(kustomize(sandbox, "overlays/cert-manager"))
    for leaves in wanted_leaves(shipped.NAMESPACE).values():
        issuers = set()
        for name, leaf in leaves.items():
            spec = objects["Certificate", f"vnodeslice-{name}"]["spec"]
            assert (spec["secretName"], spec["commonName"]) == (f"vnodeslice-{name}", leaf.common_name)
            assert {host for host in leaf.hosts if host.endswith(".svc")} <= set(spec.get("dnsNames", []))
            assert ("client auth" in spec["usages"]) == leaf.client
            issuers.add(spec["issuerRef"]["name"])
        (issuer,) = issuers
        assert objects["Certificate", objects["Issuer", issuer]["spec"]["ca"]["secretName"]]["spec"]["isCA"]


def test_printed_yaml_is_complete_repeatable_and_in_the_chosen_namespace(sandbox, tmp_path):
    call("certs", "issue", "--dir", tmp_path, "-n", "elsewhere")
    objects = printed("-n", "elsewhere", "--certs-dir", tmp_path)
    assert objects == printed("-n", "elsewhere", "--certs-dir", tmp_path)
    assert (objects[0]["kind"], objects[-1]["kind"]) == ("Namespace", "APIService")
    assert shipped.NAMESPACE not in json.dumps(objects)
    assert base64.b64decode(objects[-1]["spec"]["caBundle"]) == (tmp_path / "serving-ca.crt").read_bytes()
    assert "CronJob" not in {item["kind"] for item in objects}, (
        "the folder's certificates would undo a renewal"
    )
    dry_run(sandbox, printed())
    dry_run(sandbox, printed("--no-keys"))
    with pytest.raises(ToolError, match="issue it with `-n vnodeslice-system`"):
        printed("--certs-dir", tmp_path)


def test_a_dry_run_changes_nothing(vnodeslice, api):
    assert (
        "APIService/v1.loadbalance.k8s.io"
        in vnodeslice("install", "--image", IMAGE, "-n", "dry", "--dry-run")["accepted"]
    )
    assert api.get("/api/v1/namespaces/dry").status_code == 404
    assert vnodeslice("uninstall", "-n", "default", "--delete-data")["deleted"] == []


def test_nothing_is_applied_if_one_object_would_be_refused(vnodeslice, namespace, tmp_path, no_server):
    (tmp_path / "typo.yaml").write_text(
        "{kind: Deployment, metadata: {name: vnodeslice}, spec: {replicaz: 3}}"
    )
    with pytest.raises(ToolError, match="replicaz"):
        vnodeslice(
            "install",
            "--image",
            IMAGE,
            "-n",
            namespace,
            "--patch",
            tmp_path / "typo.yaml",
            *no_server,
        )
    assert vnodeslice("uninstall", "-n", namespace, "--delete-data")["deleted"] == []


def test_no_apiservice_is_left_without_a_server_behind_it(vnodeslice, sandbox, api, namespace, no_server):
    install = ["install", "--image", IMAGE, "-n", namespace, "--timeout", 1, *no_server]
    with pytest.raises(ToolError, match="APIService is not registered"):
        vnodeslice(*install, *external_etcd(sandbox))
    assert api.get(shipped.API_SERVICE_PATH).status_code == 404
    assert (
        "pod-security.kubernetes.io/enforce"
        not in api.read(f"/api/v1/namespaces/{namespace}")["metadata"]["labels"]
    )

    deployment = f"/apis/apps/v1/namespaces/{namespace}/deployments/vnodeslice"
    api.merge(f"{deployment}/status", rolled_out(api.read(deployment)))
    with pytest.raises(ToolError, match="APIService has been removed again"):
        vnodeslice(*install)
    assert api.get(shipped.API_SERVICE_PATH).status_code == 404
    # The second install had no etcd flags, so it kept the external etcd.
    assert api.read(deployment)["metadata"]["generation"] == 1
    assert api.read(f"/apis/apps/v1/namespaces/{namespace}/statefulsets")["items"] == []

    with pytest.raises(ToolError, match="runs on another etcd"):
        vnodeslice(*install, *external_etcd(sandbox), f"--etcd-servers={sandbox.url('core-etcd')}")
    with pytest.raises(ToolError, match=f"installed in the namespace {namespace}"):
        vnodeslice(*install, "-n", "default")
    with pytest.raises(ToolError, match="something else issues it"):
        vnodeslice("certs", "rotate", "etcd")


def test_each_step_for_etcds_ca_restarts_both_workloads_and_waits_for_them(
    vnodeslice, api, namespace, no_server
):
    with pytest.raises(ToolError, match="not registered"):
        vnodeslice("install", "--image", IMAGE, "-n", namespace, "--timeout", 1, *no_server)
    paths = [
        f"/apis/apps/v1/namespaces/{namespace}/{w}"
        for w in ("deployments/vnodeslice", "statefulsets/vnodeslice-etcd")
    ]
    step = ["certs", "rotate", "etcd", "--ca", "--settle-seconds", 0]
    for generation, name in enumerate(["trust", "switch", "retire"], start=1):
        for path in paths:
            with pytest.raises(ToolError, match="has not reached every pod"):
                vnodeslice(*step)
            workload = api.read(path)
            assert workload["metadata"]["generation"] == generation
            api.merge(f"{path}/status", rolled_out(workload))
        assert vnodeslice(*step)["done"] == name


def served_certificates(kubelet):
    pems = [ssl.get_server_certificate(("127.0.0.1", kubelet.pod_port(8443, index))) for index in range(2)]
    return {describe(parse_certificates(pem.encode(), "served")[0]).sha256 for pem in pems}


def test_install_upgrade_rotate_and_uninstall(vnodeslice, sandbox, api, tmp_path):
    """The shipped workloads run for real here, with their own arguments, Secrets and RBAC."""

    def certificates():
        return {(c["source"], c["sha256"]) for c in vnodeslice("certs", "inspect")["certificates"]}

    def wait_for_serving_certificate():
        stored = {sha for source, sha in certificates() if source == "secret/vnodeslice-serving/tls.crt"}
        wait_for(lambda: served_certificates(kubelet) == stored, "both replicas to serve the new certificate")

    with Kubelet(sandbox, "platform", tmp_path) as kubelet:
        install = ["install", "--image", IMAGE, "--timeout", 90, *loopback(tmp_path, kubelet.port)]
        applied = vnodeslice(*install, "-n", "platform", "--storage-class", "fast")["applied"]
        assert applied[-1].startswith("APIService/")
        pods, first = dict(kubelet.pods), certificates()
        ring = shipped.pick(kustomize(sandbox, "workload"), "Ring", "web")
        assert (
            api.post(
                f"{API}/namespaces/default/rings?dryRun=All&fieldValidation=Strict", json=ring
            ).status_code
            == 201
        )

        with Heartbeats(sandbox) as heartbeats:
            vnodeslice(*install)
            assert certificates() == first
            vnodeslice("certs", "rotate", "etcd")
            vnodeslice(*install)
            vnodeslice("certs", "rotate", "serving")
            wait_for_serving_certificate()
            for step in ("trust", "switch", "retire"):
                assert vnodeslice("certs", "rotate", "serving", "--ca", "--settle-seconds", 0)["done"] == step
                wait_for_serving_certificate()
        assert heartbeats.failures == []
        assert kubelet.pods == pods, "nothing needed a restart"
        assert {source for source, _ in first & certificates()} == {
            f"secret/vnodeslice-{name}/ca.crt" for name in ("etcd", "etcd-client")
        }

        # A step that was interrupted before it set the caBundle is completed before the next one starts.
        bundle = api.read(shipped.API_SERVICE_PATH)["spec"]["caBundle"]
        vnodeslice("certs", "rotate", "serving", "--ca")
        api.merge(shipped.API_SERVICE_PATH, {"spec": {"caBundle": bundle}})
        assert vnodeslice("certs", "rotate", "serving", "--ca") == {"done": "repair", "next": "switch"}
        assert api.read(shipped.API_SERVICE_PATH)["spec"]["caBundle"] != bundle

        claims = "/api/v1/namespaces/platform/persistentvolumeclaims"
        statefulset = api.read("/apis/apps/v1/namespaces/platform/statefulsets/vnodeslice-etcd")["spec"]
        claim = statefulset["volumeClaimTemplates"][0]["spec"]
        assert claim["storageClassName"] == "fast"
        api.create(
            claims,
            {"metadata": {"name": "data", "labels": statefulset["selector"]["matchLabels"]}, "spec": claim},
        )
        api.create(claims, {"metadata": {"name": "someone-elses"}, "spec": claim})
        uid = api.read(f"{API}/namespaces/default/rings/web")["metadata"]["uid"]

        deleted = vnodeslice("uninstall")["deleted"]
        assert deleted[0].startswith("APIService/")
        assert {name.partition("/")[0] for name in set(applied) - set(deleted)} == {"Namespace", "Secret"}
        wait_for(lambda: not kubelet.pods, "the pods to exit")
        vnodeslice(*install, "-n", "platform")
        assert api.read(f"{API}/namespaces/default/rings/web")["metadata"]["uid"] == uid

        deleted = vnodeslice("uninstall", "--delete-data")["deleted"]
        assert [name for name in deleted if name.startswith("Persistent")] == ["PersistentVolumeClaim/data"]
        assert api.read("/api/v1/namespaces/platform/secrets")["items"] == []
