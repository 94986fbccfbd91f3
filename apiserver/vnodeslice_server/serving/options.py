"""The server's options, as the `serve` command collects them."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from vnodeslice._kube.errors import ConfigurationError
from vnodeslice_server.registry.budgets import Limits

_ETCD_PORT = 2379


@dataclass(frozen=True, kw_only=True)
class Options:
    bind_address: str
    secure_port: int
    tls_cert_file: Path
    tls_private_key_file: Path
    etcd_servers: str
    etcd_cafile: Path
    etcd_certfile: Path
    etcd_keyfile: Path
    etcd_prefix: str
    kubeconfig: Path | None
    context: str | None = None
    shutdown_delay_seconds: float
    flow_control: bool
    flow_control_seats: int
    max_connections: int
    limits: Limits

    def etcd_endpoints(self) -> list[str]:
        """Return each etcd server as host:port."""
        endpoints = []
        for server in filter(None, map(str.strip, self.etcd_servers.split(","))):
            try:
                url = urlsplit(server)
                port = url.port or _ETCD_PORT
            except ValueError as error:
                raise ConfigurationError(f"--etcd-servers: {server!r} is not a URL: {error}") from None
            if url.scheme != "https" or not url.hostname:
                raise ConfigurationError(f"--etcd-servers: {server!r} must have the form https://host:port")
            endpoints.append(f"[{url.hostname}]:{port}" if ":" in url.hostname else f"{url.hostname}:{port}")
        if not endpoints:
            raise ConfigurationError("--etcd-servers names no server")
        return endpoints
