"""The choice of a proxy from the environment."""

import pytest
from yarl import URL

from tests.support.kubeconfigs import write_kubeconfig
from vnodeslice._kube.credentials import Credentials
from vnodeslice._kube.proxy import from_environment

PROXY = "http://proxy.invalid:3128"


@pytest.mark.parametrize(
    ("server", "no_proxy", "proxied"),
    [
        ("a.example", "", True),
        ("localhost", "", False),
        ("127.1.2.3", "", False),
        ("[::1]", "", False),
        ("a.example", "b, *", False),
        ("a.example", "b, A.Example ,", False),
        ("b.a.example", "a.example", False),
        ("ba.example", "a.example", True),
        ("a.example", ".a.example", True),
        ("b.a.example", "*.a.example", False),
        ("a.example", "a.example:443", False),
        ("a.example:6443", "a.example:443", True),
        ("192.0.2.1", "192.0.2.0/24", False),
        ("192.0.2.1", "2.1,192.0.2.128/25,::/0", True),
        ("[2001:db8::1]:6443", "[2001:db8::1]:6443", False),
        ("[2001:db8::1]", "2001:db8::/32", False),
    ],
)
def test_no_proxy_is_read_as_go_reads_it(server, no_proxy, proxied):
    environ = {"HTTPS_PROXY": PROXY, "no_proxy": no_proxy}
    assert from_environment(URL(f"https://{server}"), environ) == (PROXY if proxied else None)


def test_the_servers_scheme_chooses_the_variable():
    environ = {"HTTP_PROXY": "proxy.invalid:3128", "http_proxy": "lower"}
    assert from_environment(URL("http://a.example"), environ) == PROXY
    assert from_environment(URL("https://a.example"), environ) is None


def test_the_proxy_is_used_only_until_the_server_accepts_a_direct_connection(tmp_path, monkeypatch, caplog):
    answers = [True, False]
    monkeypatch.setattr("vnodeslice._kube.proxy.accepts_connections", lambda server: answers.pop())
    monkeypatch.setattr("vnodeslice._kube.credentials._REREAD_SECONDS", 0.0)
    monkeypatch.setenv("HTTPS_PROXY", PROXY)
    monkeypatch.setenv("NO_PROXY", "other.invalid")
    credentials = Credentials.load(write_kubeconfig(tmp_path, {"server": "https://a.invalid"}, {}))
    proxies = []
    for _ in range(3):
        proxies.append(credentials.access().proxy)
        credentials._rereading.result(30)
    assert proxies == [PROXY, None, None]
    (warning,) = caplog.messages
    assert "HTTPS_PROXY is not used" in warning
