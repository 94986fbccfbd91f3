"""Kubeconfigs and plugins, and a loopback server that answers with what it saw of a request."""

import asyncio
import base64
import contextlib
import json
import ssl
import subprocess
from datetime import UTC, datetime, timedelta

from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from vnodeslice._kube.connection import Connection
from vnodeslice_certs import KeyPair, issue
from vnodeslice_tools.sandbox._binaries import find_programs

V1 = "client.authentication.k8s.io/v1"
BETA = "client.authentication.k8s.io/v1beta1"


def write_kubeconfig(folder, cluster, user):
    """`cluster` and `user` are dictionaries, or YAML in flow style."""
    cluster, user = (each if isinstance(each, str) else json.dumps(each) for each in (cluster, user))
    path = folder / "config"
    path.write_text(
        "current-context: here\n"
        "contexts: [{name: here, context: {cluster: c, user: u}}]\n"
        f"clusters: [{{name: c, cluster: {cluster}}}]\n"
        f"users: [{{name: u, user: {user}}}]\n"
    )
    return path


def script(folder, code, name="plugin"):
    (folder / name).write_text(f"#!/bin/sh\n{code}\n")
    (folder / name).chmod(0o755)


def printing(api_version=V1, **status):
    """Return a shell command that prints an ExecCredential."""
    return (
        f"printf %s '{json.dumps({'apiVersion': api_version, 'kind': 'ExecCredential', 'status': status})}'"
    )


def plugin_user(**fields):
    return {"exec": {"apiVersion": V1, "command": "./plugin", "interactiveMode": "IfAvailable", **fields}}


def jwt(expiry):
    payload = base64.urlsafe_b64encode(json.dumps({"exp": expiry}).encode()).decode().rstrip("=")
    return f"e30.{payload}.c2ln"


async def kubectl(kubeconfig, *args):
    program = find_programs(["kubectl"], None, None, print)["kubectl"]
    command = [program, f"--kubeconfig={kubeconfig}", f"--cache-dir={kubeconfig.parent / 'cache'}", *args]
    return await asyncio.to_thread(
        subprocess.run, command, input="", capture_output=True, text=True, timeout=60, check=False
    )


async def get(credentials, path="/seen"):
    async with Connection(credentials) as connection:
        return json.loads(await connection.request("GET", path, timeout=30))


def _authority(name, signer=None):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    builder = x509.CertificateBuilder(
        signer.certificate.subject if signer else subject,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        now - timedelta(days=1),
        now + timedelta(days=1),
    ).add_extension(x509.BasicConstraints(True, None), critical=True)
    return KeyPair(builder.sign(signer.key if signer else key, hashes.SHA256()), key)


class EchoServer:
    """An intermediate CA signs its certificate and its clients'. It writes all PEM files into `folder`."""

    def __init__(self, folder):
        self.folder = folder
        self.routes = {}
        root = _authority("root")
        middle = _authority("intermediate", root)
        pairs = {
            "root": root,
            "intermediate": middle,
            "other": _authority("other"),
            "server": issue(middle, "server", hosts=["127.0.0.1", "cluster.invalid"]),
            "client": issue(middle, "client", client=True),
        }
        for name, pair in pairs.items():
            chain = middle.certificate_pem if name in ("server", "client") else b""
            (folder / f"{name}.crt").write_bytes(pair.certificate_pem + chain)
            (folder / f"{name}.key").write_bytes(pair.key_pem)
        (folder / "leaf.crt").write_bytes(pairs["server"].certificate_pem)

    def kubeconfig(self, user, **cluster):
        cluster = {"server": self.url, "certificate-authority": "root.crt", **cluster}
        return write_kubeconfig(self.folder, cluster, user)

    async def _handle(self, request):
        if request.path in self.routes:
            return await self.routes[request.path](request)
        seen = {"path": request.raw_path, "host": request.host}
        for name, value in request.headers.items():
            if name.lower().startswith(("authorization", "impersonate-")):
                seen.setdefault(name.lower(), []).append(value)
        if certificate := request.transport.get_extra_info("peercert"):
            seen["certificate"] = certificate["subject"][0][0][1]
        return web.json_response(seen)

    @contextlib.asynccontextmanager
    async def running(self):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.folder / "server.crt", self.folder / "server.key")
        tls.load_verify_locations(self.folder / "root.crt")
        tls.verify_mode = ssl.CERT_OPTIONAL
        runner = web.ServerRunner(web.Server(self._handle, access_log=None), shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            self.port, self.plain_port = (port for _, port in runner.addresses)
            self.url = f"https://127.0.0.1:{self.port}"
            yield self
        finally:
            await runner.cleanup()


@contextlib.asynccontextmanager
async def connect_proxy(port, answer=b"200 OK"):
    """Yield a proxy's address and its requests. Whatever they name, it connects to `port` on loopback."""
    requests, tasks = [], []

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while chunk := await reader.read(1 << 16):
                writer.write(chunk)

    async def tunnel(reader, writer):
        first, *headers = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")
        requests.append([first, *(each for each in headers if "Authorization" in each)])
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 " + answer + b"\r\n\r\n")
        tasks.append(asyncio.create_task(copy(reader, upstream_writer)))
        tasks.append(asyncio.create_task(copy(upstream_reader, writer)))

    async with await asyncio.start_server(tunnel, "127.0.0.1", 0) as server:
        try:
            yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", requests
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
