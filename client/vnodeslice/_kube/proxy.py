"""Chooses the proxy for an API server, from `proxy-url` or from the variables that Go reads."""

import ipaddress
import socket
from collections.abc import Mapping

from yarl import URL

from vnodeslice._kube.errors import ConfigurationError

_DIRECT_SECONDS = 3.0


def parse_proxy(value: str, name: str) -> str:
    """Check a proxy's URL. The errors do not quote it, as it may hold a password."""
    try:
        url = URL(value.strip())
    except ValueError:
        url = URL()
    if url.scheme.startswith("socks"):
        raise ConfigurationError(f"{name} names a SOCKS proxy, which is not supported; use an HTTP proxy")
    if url.scheme not in ("http", "https") or not url.host:
        raise ConfigurationError(f"{name} must be like http://host:3128")
    return str(url)


def from_environment(server: URL, environ: Mapping[str, str]) -> str | None:
    """Return the proxy that kubectl would take from `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`."""

    def variable(name: str) -> str:
        return environ.get(name) or environ.get(name.lower(), "")

    name = f"{server.scheme.upper()}_PROXY"
    proxy = variable(name)
    exempt = variable("NO_PROXY").lower().split(",")
    if not proxy or is_loopback(server) or any(_matches(each.strip(), server) for each in exempt):
        return None
    return parse_proxy(proxy if "://" in proxy else f"http://{proxy}", name)


def is_loopback(server: URL) -> bool:
    return server.host == "localhost" or _matches("127.0.0.0/8", server) or _matches("::1", server)


def accepts_connections(server: URL) -> bool:
    try:
        socket.create_connection((server.raw_host, server.port or 0), _DIRECT_SECONDS).close()
    except (OSError, UnicodeError):
        return False
    return True


def _matches(entry: str, server: URL) -> bool:
    """An entry is `*`, a CIDR, or an address or a domain with an optional port."""
    if entry == "*":
        return True
    if entry.count(":") == 1 or "]:" in entry:
        entry, _, port = entry.rpartition(":")
        if port and port != str(server.port):
            return False
    host = server.raw_host or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        domain = entry[1:] if entry.startswith("*.") else entry
        return bool(domain) and (host == domain or host.endswith(f".{domain.removeprefix('.')}"))
    try:
        return address in ipaddress.ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        return False
