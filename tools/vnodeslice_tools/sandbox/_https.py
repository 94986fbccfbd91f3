"""Sends one-off HTTPS requests to the sandbox's own ports. Unlike Cluster, it works in an event loop."""

import contextlib
import http.client
import json
import ssl
from pathlib import Path
from typing import Any

from vnodeslice_certs import PairFiles
from vnodeslice_tools.sandbox._ports import HOST


def request(
    port: int,
    path: str,
    *,
    ca: Path,
    client: PairFiles | None = None,
    method: str = "GET",
    body: Any = None,
    accept: str = "*/*",
    timeout_seconds: float = 5,
) -> tuple[int, str]:
    """Return the status and body, or 0 and the error if the request failed. PATCH is a server-side apply."""
    context = ssl.create_default_context(cafile=ca)
    if client:
        context.load_cert_chain(client.certificate, client.key)
    media_type = "application/apply-patch+yaml" if method == "PATCH" else "application/json"
    headers = {"Accept": accept} | ({} if body is None else {"Content-Type": media_type})
    connection = http.client.HTTPSConnection(HOST, port, context=context, timeout=timeout_seconds)
    try:
        with contextlib.closing(connection):
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, reply.read().decode(errors="replace")
    except (OSError, http.client.HTTPException) as error:
        return 0, str(error)
