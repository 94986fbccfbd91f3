"""The `serve` command. It imports the server only when it runs, so that other commands start quickly."""

import enum
import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Option
from typer.models import OptionInfo


class LogLevel(enum.StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


def _budget(text: str) -> OptionInfo:
    option: OptionInfo = Option(min=0, help=text, rich_help_panel="Budgets")
    return option


def serve(
    *,
    tls_cert_file: Annotated[
        Path, Option(help="The serving certificate, for SERVICE.NAMESPACE.svc. Reloaded when it changes.")
    ],
    tls_private_key_file: Annotated[Path, Option(help="The private key of the serving certificate.")],
    etcd_servers: Annotated[
        str, Option(help="The server's etcd members, as https://host:port, separated by commas.")
    ],
    etcd_cafile: Annotated[Path, Option(help="The CA that signed etcd's certificates.")],
    etcd_certfile: Annotated[Path, Option(help="The client certificate for etcd.")],
    etcd_keyfile: Annotated[Path, Option(help="The private key of the etcd client certificate.")],
    etcd_prefix: Annotated[str, Option(help="The prefix of the server's keys in etcd.")] = "/vnodeslice",
    bind_address: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    secure_port: Annotated[int, Option(min=1, max=65535, help="The port to listen on.")] = 8443,
    kubeconfig: Annotated[
        Path | None, Option(help="The kubeconfig for the cluster. Default: the pod's service account.")
    ] = None,
    context: Annotated[str | None, Option(help="The kubeconfig's context. Default: its current one.")] = None,
    namespace: Annotated[
        str | None, Option("--namespace", "-n", help="Ignored. The server serves all namespaces.")
    ] = None,
    shutdown_delay_seconds: Annotated[
        float, Option(min=0, help="How long to keep serving after SIGTERM, while endpoints are updated.")
    ] = 0,
    flow_control: Annotated[
        bool, Option(help="Apply the cluster's FlowSchemas and priority levels to requests.")
    ] = True,
    flow_control_seats: Annotated[
        int, Option(min=1, max=100_000, help="The seats that the priority levels share, in each replica.")
    ] = 200,
    max_connections: Annotated[
        int, Option(min=1, help="The limit on open connections. Each watch needs one.")
    ] = 12_000,
    budgets: Annotated[
        bool,
        Option(help="Refuse what exceeds a budget. The defaults fit in 2 GiB.", rich_help_panel="Budgets"),
    ] = True,
    max_rings: Annotated[int, _budget("Rings in all namespaces.")] = 500,
    max_namespace_rings: Annotated[int, _budget("Rings in each namespace.")] = 200,
    max_slices: Annotated[int, _budget("Slices in all namespaces.")] = 100_000,
    max_namespace_slices: Annotated[int, _budget("Slices in each namespace.")] = 70_000,
    max_members: Annotated[int, _budget("Places for Members in all namespaces.")] = 4_000,
    max_namespace_members: Annotated[int, _budget("Places for Members in each namespace.")] = 3_000,
    max_object_bytes: Annotated[
        int, _budget("The memory of unusually large objects in all namespaces.")
    ] = 50_000_000,
    max_namespace_object_bytes: Annotated[int, _budget("The same in each namespace.")] = 25_000_000,
    max_watches: Annotated[int, _budget("Watches on each replica, besides two for each Member.")] = 500,
    max_namespace_watches: Annotated[int, _budget("The same in each namespace.")] = 100,
    log_level: Annotated[
        LogLevel, Option(case_sensitive=False, help="The lowest level that is logged.")
    ] = LogLevel.info,
) -> None:
    """Run the API server of loadbalance.k8s.io/v1."""
    # gRPC's C code would write to stderr past the log's queue. Its errors also reach the log as exceptions.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")

    import uvloop

    from vnodeslice._kube.errors import ConfigurationError
    from vnodeslice._log_streams import queued
    from vnodeslice._logging import log_to_stderr
    from vnodeslice_certs import CertificateError
    from vnodeslice_server.registry.budgets import Limit, Limits
    from vnodeslice_server.serving.options import Options
    from vnodeslice_server.serving.server import run
    from vnodeslice_server.storage.errors import UnknownFormat

    log_to_stderr(log_level.upper(), "%(asctime)s %(levelname)s %(name)s: %(message)s")
    sys.stdout = queued(sys.stdout, wait=False)  # This is the audit log.
    limits = Limits(
        rings=Limit(max_namespace_rings, max_rings),
        slices=Limit(max_namespace_slices, max_slices),
        members=Limit(max_namespace_members, max_members),
        object_bytes=Limit(max_namespace_object_bytes, max_object_bytes),
        watches=Limit(max_namespace_watches, max_watches),
    )
    options = Options(
        bind_address=bind_address,
        secure_port=secure_port,
        tls_cert_file=tls_cert_file,
        tls_private_key_file=tls_private_key_file,
        etcd_servers=etcd_servers,
        etcd_cafile=etcd_cafile,
        etcd_certfile=etcd_certfile,
        etcd_keyfile=etcd_keyfile,
        etcd_prefix=etcd_prefix,
        kubeconfig=kubeconfig,
        context=context,
        shutdown_delay_seconds=shutdown_delay_seconds,
        flow_control=flow_control,
        flow_control_seats=flow_control_seats,
        max_connections=max_connections,
        limits=limits if budgets else Limits(),
    )
    try:
        uvloop.run(run(options))
    except* (ConfigurationError, CertificateError, UnknownFormat) as failures:
        failure: BaseException = failures
        while isinstance(failure, BaseExceptionGroup):
            failure = failure.exceptions[0]
        sys.exit(f"error: {failure}")
