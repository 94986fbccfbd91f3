"""Where credentials are found, how they are renewed, and what is said about those that cannot be used."""

import json
import os

import pytest

from tests.support import wait_for
from tests.support.kubeconfigs import V1, plugin_user, printing, script, write_kubeconfig
from vnodeslice import ConfigurationError
from vnodeslice._kube.credentials import Credentials

CLUSTER = {"server": "https://127.0.0.1:1", "insecure-skip-tls-verify": True}  # No request is sent.


def token(access):
    return dict(access.headers)["Authorization"].removeprefix("Bearer ")


def reread(credentials):
    credentials.access()
    return credentials._rereading.result(30)


@pytest.fixture
def always_stale(monkeypatch):
    monkeypatch.setattr("vnodeslice._kube.credentials._REREAD_SECONDS", 0.0)


@pytest.fixture
def counting_plugin(tmp_path):
    """Its token is the number of its runs. It never expires, as Go's zero time says."""
    answer = printing(token="N", expirationTimestamp="0001-01-01T00:00:00Z")
    script(tmp_path, f'echo >> {tmp_path}/runs\n{answer} | sed "s/N/$(grep -c "" {tmp_path}/runs)/"')
    return write_kubeconfig(tmp_path, CLUSTER, plugin_user())


def test_a_plugin_runs_again_once_for_a_401_and_not_when_files_are_reread(counting_plugin, always_stale):
    credentials = Credentials.load(counting_plugin)
    first = reread(credentials)
    assert token(first) == "1"
    credentials.access()  # The 401s may now arrive while the files are being read.
    futures = [credentials.replace(first) for _ in range(5)]
    assert {token(future.result(30)) for future in futures} == {"2"}
    assert token(credentials.replace(first).result(30)) == "2"


def test_a_plugin_outlives_its_kubeconfig(counting_plugin, caplog):
    credentials = Credentials.load(counting_plugin)
    counting_plugin.unlink()
    assert [token(credentials.replace(credentials.access()).result(30)) for _ in range(2)] == ["2", "3"]
    assert len(caplog.messages) == 1


def test_a_kubeconfig_may_be_a_pipe(tmp_path, caplog):
    reading, writing = os.pipe()
    os.write(writing, write_kubeconfig(tmp_path, CLUSTER, {"token": "t"}).read_bytes())
    os.close(writing)
    credentials = Credentials.load(f"/dev/fd/{reading}")
    assert token(credentials.replace(credentials.access()).result(30)) == "t"
    os.close(reading)
    assert not caplog.messages


def test_another_current_context_does_not_change_a_running_programs_identity(tmp_path, always_stale):
    def save(current, suffix):
        config = {
            "current-context": current,
            "clusters": [{"name": "c", "cluster": CLUSTER}],
            "contexts": [{"name": name, "context": {"cluster": "c", "user": name}} for name in "ab"],
            "users": [{"name": name, "user": {"token": name + suffix}} for name in "ab"],
        }
        (tmp_path / "config").write_text(json.dumps(config))

    save("a", "1")
    credentials = Credentials.load(tmp_path / "config")
    save("b", "2")
    assert token(reread(credentials)) == "a2"


def test_a_token_file_that_is_being_rewritten_does_not_bring_back_the_inline_token(tmp_path, always_stale):
    (tmp_path / "token").write_text("rotated")
    credentials = Credentials.load(
        write_kubeconfig(tmp_path, CLUSTER, {"token": "old", "tokenFile": "token"})
    )
    (tmp_path / "token").write_text("")
    assert token(reread(credentials)) == "rotated"


def test_a_plugin_that_hangs_is_ended_and_run_again(tmp_path, monkeypatch, caplog):
    script(tmp_path, printing(token="old"))
    credentials = Credentials.load(write_kubeconfig(tmp_path, CLUSTER, plugin_user()))
    script(tmp_path, "exec sleep 200")
    with monkeypatch.context() as patch:
        patch.setattr("vnodeslice._kube.exec_plugin._LATER_RUN_SECONDS", 0.1)
        patch.setattr("vnodeslice._kube.credentials._RETRY_SECONDS", 0.0)
        assert token(credentials.replace(credentials.access()).result(30)) == "old"
    assert "gave no answer within 0.1 s" in caplog.text
    script(tmp_path, printing(token="new"))
    wait_for(lambda: token(credentials.access()) == "new", "the next run")


def test_a_plugin_may_leave_a_daemon_that_holds_its_stdout(tmp_path):
    script(tmp_path, f"while [ -e {tmp_path}/plugin ]; do sleep 0.1; done &\n{printing(token='t')}")
    try:
        assert token(Credentials.load(write_kubeconfig(tmp_path, CLUSTER, plugin_user())).access()) == "t"
    finally:
        (tmp_path / "plugin").unlink()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("true", "is not an ExecCredential"),
        ("echo 'secret: secret: secret'", "line 1: not valid YAML"),
        ("yes secret", "wrote more than 4 MiB"),
        ("kill -KILL $$", "was ended by signal 9"),
        (f"echo 'apiVersion: {V1}'", "neither a status.token nor"),
        (printing(token="secret", clientKeyData="secret"), "only one of"),
        (printing(token="secret", expirationTimestamp="soon"), "expirationTimestamp"),
        (printing(token="secret\nsecret"), "line break"),
        (printing(clientCertificateData="secret", clientKeyData="secret"), "holds no PEM certificate"),
    ],
)
def test_a_plugins_bad_answer_is_explained_and_not_quoted(tmp_path, code, message):
    script(tmp_path, code)
    with pytest.raises(ConfigurationError, match=message) as caught:
        Credentials.load(write_kubeconfig(tmp_path, CLUSTER, plugin_user()))
    assert "secret" not in str(caught.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("cluster", "user", "warning"),
    [
        ({}, {"tokenfile": "a"}, "unknown field 'tokenfile'"),
        ({}, {"token": "t"} | plugin_user(arg=[]), "unknown field 'exec.arg'"),
        ({}, {"token": "t"} | plugin_user(), "exec is not used"),
        ({}, {"token": "t", "username": "a"}, "username and password are not used"),
        ({"certificate-authority": "config"}, {}, "certificate-authority is not used"),
        ({"server": "a.invalid:6443"}, {"token": "t"}, "the user's token is not used"),
        ({"server": "http://a.invalid"}, {"token": "t"}, "sent unencrypted"),
        ({"server": "http://127.0.0.1"}, {"client-certificate": "a"}, "client-certificate is not used"),
        ({"server": "https://a.invalid"}, {}, "HTTPS_PROXY names a SOCKS proxy"),
    ],
)
def test_what_has_no_effect_is_named_once(
    tmp_path, monkeypatch, caplog, always_stale, cluster, user, warning
):
    monkeypatch.setattr(os, "environ", {"HTTPS_PROXY": "socks5://127.0.0.1:1"})
    reread(Credentials.load(write_kubeconfig(tmp_path, CLUSTER | cluster, user)))
    assert caplog.text.count(warning) == 1


@pytest.mark.parametrize(
    ("cluster", "user", "expected"),
    [
        (CLUSTER, "{token: 0123}", "0123"),
        ({"server": "http://127.0.0.1:1"}, {"token": "t"}, "t"),
        (CLUSTER, {"exec": {"apiVersion": V1, "command": "./plugin"}}, "from-plugin"),
        (CLUSTER, {"auth-provider": {"name": "gcp", "config": {"access-token": "t"}}}, "t"),
    ],
)
def test_some_users_that_kubectl_refuses_or_ignores_work(tmp_path, cluster, user, expected):
    script(tmp_path, printing(token="from-plugin"))
    assert token(Credentials.load(write_kubeconfig(tmp_path, cluster, user)).access()) == expected


def test_a_pod_uses_its_service_account_and_without_one_the_home_kubeconfig(tmp_path, monkeypatch):
    monkeypatch.setattr("vnodeslice._kube.credentials.SERVICE_ACCOUNT", tmp_path)
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:1")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "2001:db8::1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "6443")
    monkeypatch.setattr("vnodeslice._kube.proxy.accepts_connections", lambda server: False)
    with pytest.raises(ConfigurationError, match="automountServiceAccountToken"):
        Credentials.load()
    (tmp_path / ".kube").mkdir()
    write_kubeconfig(tmp_path / ".kube", CLUSTER, {"token": "home"})
    assert token(Credentials.load().access()) == "home"
    (tmp_path / "token").write_text("pod")
    (tmp_path / "namespace").write_text("\n")
    access = Credentials.load().access()
    assert (token(access), access.namespace, access.proxy) == ("pod", "default", None)
    assert access.server == "https://[2001:db8::1]:6443"
