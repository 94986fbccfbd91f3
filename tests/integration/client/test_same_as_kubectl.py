"""The real kubectl and the client use one kubeconfig. The server, a proxy and a plugin must see the same."""

import asyncio
import base64
import json
import os
import socket
import time

import pytest
from aiohttp import web

from tests.support.kubeconfigs import (
    BETA,
    V1,
    EchoServer,
    connect_proxy,
    get,
    jwt,
    kubectl,
    plugin_user,
    printing,
    script,
    write_kubeconfig,
)
from vnodeslice import ConfigurationError
from vnodeslice._kube.credentials import Credentials
from vnodeslice._kube.errors import Unreachable

TOKEN = {"token": "inline"}
CERTIFICATE = {"client-certificate": "client.crt", "client-key": "client.key"}
LASTING = jwt(4_000_000_000)


@pytest.fixture
async def server(tmp_path):
    (tmp_path / "token").write_text("from-file\r\n")
    (tmp_path / "empty").touch()
    script(tmp_path, printing(token="from-plugin"))
    async with EchoServer(tmp_path).running() as server:
        yield server


async def seen_from_both(path):
    theirs = await kubectl(path, "get", "--raw=/seen")
    assert theirs.returncode == 0, theirs.stderr
    ours = await get(Credentials.load(path))
    assert ours == json.loads(theirs.stdout)
    return ours


async def refused_by_both(path, message):
    assert (await kubectl(path, "get", "--raw=/seen")).returncode != 0
    with pytest.raises((ConfigurationError, Unreachable), match=message):
        await get(Credentials.load(path))


def oidc(issuer, **config):
    config = {"idp-issuer-url": issuer, "client-id": "my app", **config}
    return {"auth-provider": {"name": "oidc", "config": config}}


@pytest.mark.parametrize(
    ("user", "authorization"),
    [
        (TOKEN | {"tokenFile": "token"}, "Bearer from-file"),
        (TOKEN | {"tokenFile": "absent"}, "Bearer inline"),
        (TOKEN | {"tokenFile": "empty"}, "Bearer inline"),
        ({"tokenFile": "absent/../token"}, "Bearer from-file"),
        (TOKEN | CERTIFICATE, "Bearer inline"),
        (TOKEN | {"client-key": "absent", "from-the-future": 1}, "Bearer inline"),
        ({"username": "zoë", "password": "a:b"}, "Basic em/DqzphOmI="),
        ({"username": "a"}, "Basic YTo="),
        (plugin_user(), "Bearer from-plugin"),
        (plugin_user() | TOKEN, "Bearer inline"),
        (plugin_user() | {"username": "a"}, "Basic YTo="),
        (plugin_user() | CERTIFICATE, None),
        (oidc("https://127.0.0.1", **{"id-token": LASTING}), f"Bearer {LASTING}"),
        (oidc("https://127.0.0.1", **{"id-token": LASTING}) | TOKEN, "Bearer inline"),
        ("{token: 12:30}", "Bearer 12:30"),
        ("{token: 2024-01-01T00:00:00Z}", "Bearer 2024-01-01T00:00:00Z"),
        ("{token: =}", "Bearer ="),
        ("{<<: {token: merged}, tokenFile: ~, exec: null}", "Bearer merged"),
        (TOKEN | {"as": "a\u00a0b", "as-uid": "1", "as-user-extra": {"é/%:~": ["x", "y"]}}, "Bearer inline"),
    ],
)
async def test_a_user_sends_the_same(server, user, authorization):
    seen = await seen_from_both(server.kubeconfig(user))
    assert seen.get("authorization", [None]) == [authorization]
    assert seen.get("certificate") == ("client" if "client-certificate" in user else None)


@pytest.mark.parametrize(
    "cluster",
    [
        "server: URL, certificate-authority: intermediate.crt",
        "server: URL, certificate-authority: leaf.crt",
        "server: URL, certificate-authority: bundle.crt",
        "server: URL, certificate-authority: root.crt, tls-server-name: cluster.invalid",
        "server: URL, insecure-skip-tls-verify: y",
        "server: 'HTTPS://127.0.0.1:PORT/', insecure-skip-tls-verify: true",
        "server: 'https://me:p%40ss@127.0.0.1:PORT', insecure-skip-tls-verify: true",
        "server: 127.0.0.1:PLAIN, certificate-authority: root.crt",
    ],
)
async def test_a_cluster_is_reached_in_the_same_way(server, tmp_path, cluster):
    damaged = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
    parts = [(tmp_path / name).read_text() for name in ("other.key", "other.crt", "root.crt")]
    (tmp_path / "bundle.crt").write_bytes("".join(["Zoë's CAs\n", damaged, *parts]).encode("latin-1"))
    for name, value in {"URL": server.url, "PORT": server.port, "PLAIN": server.plain_port}.items():
        cluster = cluster.replace(name, str(value))
    seen = await seen_from_both(write_kubeconfig(tmp_path, f"{{{cluster}}}", TOKEN))
    assert seen["path"] == "/seen"


@pytest.mark.parametrize("prefix", ["/k8s/clusters/c-1/", "//zoë a/./b?query#fragment"])
async def test_a_path_prefix_is_kept(server, prefix):
    paths = []

    async def version(request):
        paths.append(request.raw_path.partition("?")[0])
        return web.json_response({"major": "1", "minor": "32", "gitVersion": "v1.32.0"})

    server.routes = dict.fromkeys(["/k8s/clusters/c-1/version", "/zoë a/b/version"], version)
    path = server.kubeconfig(TOKEN, server=server.url + prefix)
    await kubectl(path, "version")  # `get --raw` drops the prefix.
    theirs = set(paths)
    paths.clear()
    await get(Credentials.load(path), "/version")
    assert len(paths) == 1
    assert set(paths) == theirs


async def test_a_key_may_have_the_label_of_another_format(server, tmp_path):
    key = tmp_path / "client.key"
    key.write_text(key.read_text().replace("PRIVATE KEY", "ECDSA PRIVATE KEY"))
    assert (await seen_from_both(server.kubeconfig(CERTIFICATE)))["certificate"] == "client"


@pytest.mark.parametrize(
    ("user", "cluster", "message"),
    [
        (TOKEN, {"certificate-authority": "other.crt"}, "certificate is not trusted: unable to get local"),
        (TOKEN, {"tls-server-name": "wrong.invalid"}, "not valid for 'wrong.invalid'"),
        (TOKEN, {"insecure-skip-tls-verify": "false"}, "Expected `bool`.*insecure-skip-tls-verify"),
        ({"tokenFile": "empty"}, {}, "empty' is empty"),
        (TOKEN | {"as-uid": "1"}, {}, "need `as` too"),
        (TOKEN | {"as": "a\r\nb"}, {}, "`as` holds a line break"),
        ({"auth-provider": {"name": "azure"}}, {}, "auth-provider 'azure' is not supported"),
        (oidc("https://127.0.0.1", **{"id-token": jwt(1)}), {}, "no valid id-token, and no refresh-token"),
        (oidc("https://127.0.0.1") | plugin_user(), {}, "both exec and auth-provider"),
        (plugin_user(interactiveMode="Sometimes"), {}, "'Sometimes'.*interactiveMode"),
        (plugin_user(apiVersion=BETA), {}, f"asks for an ExecCredential of '{BETA}'"),
        (plugin_user(command="no-such-plugin", installHint="Run\nmake."), {}, "not found.*Run make."),
    ],
)
async def test_what_kubectl_refuses_is_refused_by_name(server, user, cluster, message):
    await refused_by_both(server.kubeconfig(user, **cluster), message)


async def test_a_plugin_is_given_the_same(server, tmp_path, monkeypatch):
    record = 'printf "%s\\n" "$KUBERNETES_EXEC_INFO" "$PWD" "$A" "${B-unset}" "$INHERITED" "$@" "$(cat)"'
    script(tmp_path, f"{record} > $(mktemp {tmp_path}/given.XXXX)\n{printing(BETA, token='t')}", "recorder")
    monkeypatch.setenv("INHERITED", "yes")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    scalars = "[n, Off, 12:30, 2024-01-01, 1e3, 1.5, 0o17, 017, 08, 0x1F, 1_000, '1', 1.2.3, =, ~, {1: a}]"
    async with connect_proxy(server.port) as (proxy, _):
        cluster = (
            f"{{server: {server.url}, certificate-authority: root.crt, tls-server-name: cluster.invalid, "
            f"proxy-url: http://{proxy}, disable-compression: true, "
            "extensions: [{name: other, extension: {}}, {name: client.authentication.k8s.io/exec, "
            f"extension: {{audience: zoë, scalars: {scalars}}}}}]}}"
        )
        user = (
            f"{{exec: {{apiVersion: {BETA}, command: recorder, provideClusterInfo: yes, "
            "args: [a b, '', 1:30], "
            "env: [{name: A, value: 2024-01-01}, {name: B}, {name: PATH, value: '/usr/bin:/bin'}]}}"
        )
        await seen_from_both(write_kubeconfig(tmp_path, cluster, user))
    runs = [file.read_text().split("\n", 1) for file in tmp_path.glob("given.*")]
    info, rest = json.loads(runs[0][0]), runs[0][1]
    assert len(runs) >= 2
    assert all((json.loads(each[0]), each[1]) == (info, rest) for each in runs)
    given = info["spec"]["cluster"]
    assert base64.b64decode(given["certificate-authority-data"]) == (tmp_path / "root.crt").read_bytes()
    assert given["config"]["scalars"][:5] == [False, False, "12:30", "2024-01-01", 1000]


async def test_a_plugin_may_answer_in_yaml_with_both_a_token_and_a_certificate(server, tmp_path):
    chain, key = (json.dumps((tmp_path / name).read_text()) for name in ("client.crt", "client.key"))
    status = f"{{token: t, clientCertificateData: {chain}, clientKeyData: {key}, expirationTimestamp: null}}"
    script(tmp_path, f"cat <<'END'\napiVersion: {V1}\nstatus: {status}\nEND")
    seen = await seen_from_both(server.kubeconfig(plugin_user()))
    assert (seen["authorization"], seen["certificate"]) == (["Bearer t"], "client")


@pytest.mark.parametrize("source", ["proxy-url", "HTTPS_PROXY"])
async def test_a_proxy_is_asked_the_same(server, monkeypatch, source):
    resolve = socket.getaddrinfo

    def only_loopback(host, *args, **options):
        if host != "127.0.0.1":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    async with connect_proxy(server.port) as (proxy, requests):
        url = f"http://me:secret@{proxy}"
        monkeypatch.setenv("HTTPS_PROXY", url if source == "HTTPS_PROXY" else "")
        monkeypatch.setenv("NO_PROXY", "other.invalid" if source == "HTTPS_PROXY" else "*")
        cluster = {"proxy-url": url} if source == "proxy-url" else {}
        await seen_from_both(server.kubeconfig(TOKEN, server="https://cluster.invalid:6443", **cluster))
    expected = ["CONNECT cluster.invalid:6443 HTTP/1.1", "Proxy-Authorization: Basic bWU6c2VjcmV0"]
    assert len(requests) >= 2
    assert all(request == expected for request in requests)


@pytest.mark.parametrize("takes_header", [True, False])
async def test_an_oidc_token_is_refreshed_in_the_same_way(server, tmp_path, takes_header, caplog):
    requests, fresh = [], jwt(int(time.time()) + 3600)

    async def discovery(request):
        return web.json_response({"token_endpoint": f"{server.url}/token"})

    async def token(request):
        requests.append((request.headers.get("Authorization"), dict(await request.post())))
        if "Authorization" in request.headers and not takes_header:
            return web.json_response({"error": "invalid_client"}, status=401)
        return web.json_response({"access_token": "a", "id_token": fresh, "refresh_token": "second"})

    server.routes = {"/.well-known/openid-configuration": discovery, "/token": token}
    config = {"id-token": jwt(1), "refresh-token": "first", "client-secret": "a&b"}
    with pytest.raises(ConfigurationError, match=r"cannot refresh the id-token.*certificate verify failed"):
        await asyncio.to_thread(Credentials.load, server.kubeconfig(oidc(server.url, **config)))
    config["idp-certificate-authority"] = str(tmp_path / "root.crt")
    path = server.kubeconfig(oidc(server.url, **config))
    ours = await get(await asyncio.to_thread(Credentials.load, path))
    our_requests, requests[:] = requests[:], []
    assert ours == json.loads((await kubectl(path, "get", "--raw=/seen")).stdout)
    assert (ours["authorization"], our_requests) == ([f"Bearer {fresh}"], requests)
    assert "replaced the refresh-token" in caplog.text
