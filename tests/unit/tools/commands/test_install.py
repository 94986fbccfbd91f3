"""Tests `vnodeslice install --print`, which needs no cluster."""

import pytest
import yaml

from tests.support.commands import call
from vnodeslice_tools import shipped
from vnodeslice_tools.errors import ToolError

IMAGE = "example.test/vnodeslice:1"


def printed(*args):
    return list(yaml.safe_load_all(call("install", "--print", "--image", IMAGE, *args)))


def test_a_patch_merges_containers_by_name(tmp_path):
    change = {"containers": [{"name": "server", "resources": {"limits": None}}]}
    patch = {"kind": "Deployment", "metadata": {"name": "vnodeslice"}, "spec": {"template": {"spec": change}}}
    (tmp_path / "patch.yaml").write_bytes(yaml.safe_dump(patch).replace("\n", "\r\n").encode("utf-8-sig"))
    server = shipped.container(
        shipped.pick(printed("--patch", tmp_path / "patch.yaml"), "Deployment", "vnodeslice")
    )
    assert (server["image"], list(server["resources"])) == (IMAGE, ["requests"])


def test_without_keys_the_output_is_repeatable_and_leaves_the_apiservice_to_a_job():
    objects = printed("--no-keys")
    assert objects == printed("--no-keys")
    assert not {"Secret", "APIService"} & {item["kind"] for item in objects}
    assert [shipped.container(item)["args"] for item in objects if item["kind"] == "Job"] == [
        ["certs", "renew", "serving", "etcd", "--create"],
        ["apiservice", "register"],
    ]


def test_the_renewal_can_start_wherever_the_patched_server_can(tmp_path):
    pod = {"imagePullSecrets": [{"name": "registry"}], "tolerations": [{"operator": "Exists"}]}
    patches = [
        {"kind": "CronJob", "metadata": {"name": "vnodeslice-renewal"}, "spec": {"schedule": "@weekly"}},
        {"kind": "Deployment", "metadata": {"name": "vnodeslice"}, "spec": {"template": {"spec": pod}}},
    ]
    (tmp_path / "patch.yaml").write_text(yaml.safe_dump_all(patches))
    spec = shipped.pick(printed("--patch", tmp_path / "patch.yaml"), "CronJob", "vnodeslice-renewal")["spec"]
    assert spec["schedule"] == "@weekly"
    assert spec["jobTemplate"]["spec"]["template"]["spec"].items() >= pod.items()


@pytest.mark.parametrize(
    ("arguments", "patch", "message"),
    [
        (["-n", "../x"], None, "not a valid namespace name"),
        (["--image", "a b"], None, "not a valid image name"),
        (["--etcd-servers", "https://127.0.0.1:1"], None, "must all be set"),
        (["--etcd-image", ""], None, "not a valid image name"),
        (["--no-keys", "--certs-dir", "pki"], None, "takes no certificate files"),
        (["--no-keys", "--etcd-servers=https://etcd.test:1", "--etcd-image=e"], None, "does not apply"),
        ([], "kind: [", "is not YAML"),
        ([], "- 1", "a kind and a metadata.name"),
        ([], "{kind: Deployment, metadata: {name: nope}}", "not among the objects"),
    ],
)
def test_bad_arguments_name_the_cause(tmp_path, arguments, patch, message):
    (tmp_path / "patch.yaml").write_text(patch or "")
    with pytest.raises(ToolError, match=message):
        printed(*arguments, "--patch", tmp_path / "patch.yaml")
