"""Kubeconfigs in many encodings and with each kind of credential, on a real kube-apiserver."""

import base64
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.support import wait_for_async
from tests.support.kubeconfigs import kubectl
from vnodeslice import ConfigurationError
from vnodeslice._kube.connection import Connection
from vnodeslice._kube.credentials import Credentials


async def user_info(credentials):
    async with Connection(credentials) as connection:
        body = b'{"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}'
        path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
        answer = await connection.request("POST", path, body=body, timeout=30)
    return json.loads(answer)["status"]["userInfo"]


async def whoami(credentials):
    return (await user_info(credentials))["username"].rpartition(":")[2]


@pytest.fixture
def token(sandbox, namespace):
    def of(name):
        config = yaml.safe_load(sandbox.service_account_kubeconfig(namespace, name).read_text())
        return config["users"][0]["user"]["token"]

    return of


def kubeconfig(sandbox, user, **cluster):
    cluster = cluster or {"certificate-authority": str(sandbox.pki.cluster_ca.certificate)}
    return {
        "current-context": "here",
        "contexts": [{"name": "here", "context": {"cluster": "c", "user": "u", "namespace": "team"}}],
        "clusters": [{"name": "c", "cluster": {"server": sandbox.url(), **cluster}}],
        "users": [{"name": "u", "user": user}],
    }


def load(folder, config):
    (folder / "config").write_text(yaml.safe_dump(config))
    return Credentials.load(folder / "config")


SAVED_AS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "tabs": lambda text: text.replace(": ", ":\t").replace("\n", "\t\n").encode(),
    "second document": lambda text: f"---\n{text}---\n".encode(),
    "untidy": lambda text: ("# Zoë's\n\n" + text.replace("\n", "  \n").rstrip()).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("inline", [False, True])
async def test_files_work_however_they_were_saved(sandbox, tmp_path, form, inline):
    save, pki = SAVED_AS[form], sandbox.pki

    def field(name, path):
        content = save(path.read_text())
        (tmp_path / name).write_bytes(content)
        return {f"{name}-data": base64.b64encode(content).decode()} if inline else {name: f"./{name}"}

    user = field("client-certificate", pki.admin.certificate) | field("client-key", pki.admin.key)
    config = kubeconfig(sandbox, user, **field("certificate-authority", pki.cluster_ca.certificate))
    (tmp_path / "config").write_bytes(save(yaml.safe_dump(config)))
    credentials = Credentials.load(tmp_path / "config")
    assert (
        await whoami(credentials)
        == pki.admin.read().certificate.subject.rfc4514_string().split("CN=")[1].split(",")[0]
    )
    assert credentials.namespace == "team"


async def test_json_may_be_indented_with_tabs(sandbox, tmp_path, token):
    (tmp_path / "config").write_text(json.dumps(kubeconfig(sandbox, {"token": token("tabs")}), indent="\t"))
    assert await whoami(Credentials.load(tmp_path / "config")) == "tabs"


async def test_several_files_merge_as_for_kubectl(sandbox, tmp_path, token, monkeypatch):
    whole = kubeconfig(sandbox, {"tokenFile": "token"})
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "token").write_text(token("first") + "\r\n")
    files = {
        "empty": None,
        "sub/user": {"current-context": "here", "users": whole["users"]},
        "rest": {**kubeconfig(sandbox, {"token": token("second")}), "current-context": "elsewhere"},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(yaml.safe_dump(content) if content else "")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", ":".join(["missing", "", *files]))
    assert await whoami(Credentials.load()) == "first"


async def test_a_pods_token_is_read_again_when_refused_and_as_it_ages(sandbox, tmp_path, token, monkeypatch):
    (tmp_path / "ca.crt").write_bytes(sandbox.pki.cluster_ca.certificate.read_bytes())
    (tmp_path / "namespace").write_text("of-the-pod")
    (tmp_path / "token").write_text("expired")
    monkeypatch.setattr("vnodeslice._kube.credentials.SERVICE_ACCOUNT", tmp_path)
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(sandbox.process("kube-apiserver").port))
    credentials = Credentials.load()
    monkeypatch.setattr("vnodeslice._kube.credentials._REREAD_SECONDS", 0.0)
    (tmp_path / "token").write_text(token("first"))
    assert (await whoami(credentials), credentials.namespace) == ("first", "of-the-pod")
    (tmp_path / "token").write_text(token("second"))

    async def rotated():
        return await whoami(credentials) == "second"

    await wait_for_async(rotated, "the new token")


def plugin(folder, code):
    script = folder / "plugin"
    script.write_text(f"#!{sys.executable}\n{code}")
    script.chmod(0o755)
    return {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "./plugin"}}


async def test_an_exec_plugin_runs_again_when_its_credentials_are_refused_or_expire(sandbox, tmp_path, token):
    def plugin_returning(**status):
        answer = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status}
        return plugin(tmp_path, f"print({json.dumps(answer)!r})")

    credentials = load(tmp_path, kubeconfig(sandbox, plugin_returning(token="revoked")))
    plugin_returning(token=token("first"), expirationTimestamp="2020-01-01T00:00:00Z")
    assert await whoami(credentials) == "first"
    admin = sandbox.pki.admin
    plugin_returning(clientCertificateData=admin.certificate.read_text(), clientKeyData=admin.key.read_text())

    async def rotated():
        return await whoami(credentials) != "first"

    await wait_for_async(rotated, "the certificate", interval=0.2)


def test_concurrent_loads_do_not_share_temporary_files(sandbox, tmp_path):
    data = base64.b64encode(sandbox.pki.cluster_ca.certificate.read_bytes()).decode()
    load(tmp_path, kubeconfig(sandbox, {"token": "t"}, **{"certificate-authority-data": data}))
    with ThreadPoolExecutor(8) as pool:
        loaded = pool.map(Credentials.load, [tmp_path / "config"] * 100)
        assert {credentials.server for credentials in loaded} == {sandbox.url()}


async def test_the_impersonated_user_is_the_same_as_for_kubectl(sandbox, tmp_path):
    user = yaml.safe_load(sandbox.kubeconfig.read_text())["users"][0]["user"]
    extra = {"example.com/zoë 100%": ["a b", "ü"], "Scopes": ["read"]}
    user |= {"as": "Zoë", "as-uid": "42", "as-groups": ["a,b", "c"], "as-user-extra": extra}
    ours = await user_info(load(tmp_path, kubeconfig(sandbox, user)))
    theirs = await kubectl(tmp_path / "config", "auth", "whoami", "-o=json")
    assert ours == json.loads(theirs.stdout)["status"]["userInfo"]
    assert (ours["username"], ours["uid"], ours["extra"]["example.com/zoë 100%"]) == (
        "Zoë",
        "42",
        ["a b", "ü"],
    )


def test_the_error_for_an_invalid_kubeconfig_gives_the_cause(sandbox, tmp_path):
    pki = sandbox.pki
    mismatched = {"client-certificate": str(pki.admin.certificate), "client-key": str(pki.serving.key)}
    for config, message in [
        ([], "no current-context"),
        ("text", "not a kubeconfig"),
        ({"users": {"u": {}}}, "`users` must be a list"),
        ({**kubeconfig(sandbox, {}), "users": []}, "no user 'u'"),
        (kubeconfig(sandbox, {"client-certificate": "absent.pem"}), "absent.pem"),
        (kubeconfig(sandbox, mismatched), "not a matching"),
        (kubeconfig(sandbox, {}, **{"certificate-authority": "config"}), "no PEM certificate"),
        (kubeconfig(sandbox, {"token": "a\nb"}), "line break"),
        (kubeconfig(sandbox, {}, server="https://127.0.0.1:port"), "server must be like"),
        (kubeconfig(sandbox, {}, server="127.0.0.1:6443/prefix"), "server must be like"),
        (json.loads(json.dumps(kubeconfig(sandbox, {})).replace("team", "a/b")), "context's namespace must"),
        (kubeconfig(sandbox, {}, server=[]), "server"),
        (
            kubeconfig(sandbox, {}, **{"proxy-url": "socks5://127.0.0.1:1080"}),
            "proxy-url names a SOCKS proxy",
        ),
        (kubeconfig(sandbox, {"as": "a", "as-groups": "admins"}), "Expected `array`.*as-groups"),
        (kubeconfig(sandbox, plugin(tmp_path, "raise SystemExit(3)")), "exited with status 3"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            load(tmp_path, config)
    (tmp_path / "config").write_text("a: b\ntoken: secret: x\n")
    with pytest.raises(ConfigurationError, match="line 2") as caught:
        Credentials.load(tmp_path / "config")
    assert "secret" not in str(caught.value)
