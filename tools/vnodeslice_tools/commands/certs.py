"""`vnodeslice certs`."""

import base64
import contextlib
import enum
import json
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

import typer

from vnodeslice_certs import CertificateError, CertificateSet, Step, describe, parse_certificates, read_file
from vnodeslice_tools._text import table
from vnodeslice_tools.commands import options
from vnodeslice_tools.commands.terminal import Output, print_json, print_result
from vnodeslice_tools.errors import ToolError

app = typer.Typer(
    no_args_is_help=True, help="Issue, inspect and rotate the server's and etcd's certificates."
)


class Authority(enum.StrEnum):
    SERVING = "serving"
    ETCD = "etcd"


@app.command()
def issue(
    directory: Annotated[Path, typer.Option("--dir", help="The folder to write the files to.")],
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", help="The server's namespace.")
    ] = "vnodeslice-system",
    host: Annotated[
        list[str] | None, typer.Option(help="An extra DNS name or IP of the server. May be repeated.")
    ] = None,
    kubeconfig: options.UnusedKubeconfig = None,
    context: options.UnusedContext = None,
    output: options.OutputFormat = Output.TEXT,
) -> None:
    """Write two new CAs, and the certificates that they sign, to files. `install` does not need them."""
    from vnodeslice_tools.cluster import check_name
    from vnodeslice_tools.installation import certificates, rendering

    check_name("namespace", namespace)
    wanted = rendering.wanted_leaves(namespace)
    serving = wanted["serving"]["serving"]
    wanted["serving"]["serving"] = replace(serving, hosts=[*serving.hosts, *(host or ())])
    folders = {name: certificates.FolderStore(directory, name) for name in wanted}
    files = [path for folder in folders.values() for path in folder.files()]
    if taken := [path for path in files if path.exists()]:
        raise ToolError(f"{taken[0]} exists; choose another folder, or use `vnodeslice certs rotate --dir`")
    now = datetime.now(UTC)
    cert_sets = {
        name: CertificateSet.new(f"vnodeslice-{name}-ca", now).completed(wanted[name], now) for name in wanted
    }
    for name, cert_set in cert_sets.items():
        folders[name].save(cert_set)
    names = list(map(str, files))
    print_result(output, {"files": names}, table([[name] for name in names]))


@app.command()
def inspect(
    paths: Annotated[
        list[Path] | None, typer.Argument(help="PEM files, or folders of .crt files. Default: the cluster's.")
    ] = None,
    namespace: options.ServerNamespace = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    output: options.OutputFormat = Output.TEXT,
) -> None:
    """Show each certificate's names and expiry. Fails if any is expired or not yet valid."""
    sources = _in_files(paths) if paths else _in_cluster(kubeconfig, context, namespace)
    found = [
        (source, describe(each)) for source, data in sources for each in parse_certificates(data, source)
    ]
    if not found:
        raise ToolError("found no certificate")
    now = datetime.now(UTC)
    if output is Output.JSON:
        report = [
            {
                "source": source,
                "commonName": each.common_name,
                "issuer": each.issuer,
                "hosts": each.hosts,
                "authority": each.authority,
                "client": each.client,
                "notBefore": f"{each.not_before:%FT%TZ}",
                "notAfter": f"{each.not_after:%FT%TZ}",
                "sha256": each.sha256,
            }
            for source, each in found
        ]
        print_json({"certificates": report})
    else:
        rows = [["SOURCE", "NAME", "ISSUER", "EXPIRES", "DAYS", "HOSTS"]]
        for source, each in found:
            expires, days = f"{each.not_after:%F}", str((each.not_after - now).days)
            rows.append([source, each.common_name, each.issuer, expires, days, ",".join(each.hosts)])
        print(table(rows))
    problems = [f"{c.common_name!r} in {source} has expired" for source, c in found if c.not_after < now]
    problems += [
        f"{c.common_name!r} in {source} is not valid yet" for source, c in found if now < c.not_before
    ]
    if problems:
        raise ToolError("; ".join(problems))


@app.command(short_help="Replace the certificates, or their CA.")
def rotate(
    authority: Annotated[Authority, typer.Argument(help="Which certificates to rotate.")],
    ca: Annotated[
        bool, typer.Option("--ca", help="Take the next of the three steps that replace the CA itself.")
    ] = False,
    settle_seconds: Annotated[
        int, typer.Option(min=0, max=86_400, help="Seconds for a step of --ca to reach every process.")
    ] = 300,
    directory: Annotated[
        Path | None, typer.Option("--dir", help="Rotate the files in this folder, not the cluster's Secrets.")
    ] = None,
    namespace: options.ServerNamespace = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    output: options.OutputFormat = Output.TEXT,
) -> None:
    """Replace the certificates and their keys; with --ca, their CA too, without interrupting TLS."""
    from vnodeslice_tools.cluster import Cluster
    from vnodeslice_tools.installation import certificates, live

    with contextlib.ExitStack() as stack:
        store: certificates.CertificateStore
        if directory:
            store = certificates.FolderStore(directory, authority)
        else:
            cluster = stack.enter_context(Cluster(kubeconfig, context))
            store = certificates.SecretStore(cluster, live.server_namespace(cluster, namespace), authority)
        now = datetime.now(UTC)
        following = None
        if not ca:
            certificates.renew(store, now)
            done, text = "renew", f"Renewed the {authority} certificates."
        else:
            step, upcoming = certificates.advance(store, timedelta(seconds=settle_seconds), now)
            if step is None:
                done, text = "repair", "Completed the previous change, which was interrupted."
            else:
                done = step.name.lower()
                text = f"Step {list(Step).index(step) + 1} of 3 is done: {step.value}."
            if upcoming is not Step.TRUST:
                following = upcoming.name.lower()
                text += f" Run this again in {settle_seconds} s, to {upcoming.value}."
    print(json.dumps({"done": done, "next": following}) if output is Output.JSON else text)


@app.command(short_help="Replace the certificates that expire soon.")
def renew(
    authorities: Annotated[list[Authority], typer.Argument(help="Which certificates to renew.")],
    create: Annotated[bool, typer.Option("--create", help="Also create a CA that is missing.")] = False,
    namespace: options.ServerNamespace = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    output: options.OutputFormat = Output.TEXT,
) -> None:
    """Replace the certificates that are missing or in the last third of their life. A CronJob runs this."""
    from vnodeslice_tools.cluster import Cluster
    from vnodeslice_tools.installation import certificates, live

    issued: list[str] = []
    failures = []
    with Cluster(kubeconfig, context) as cluster:
        where = live.server_namespace(cluster, namespace)
        for authority in authorities:
            store = certificates.SecretStore(cluster, where, authority)
            try:
                issued += certificates.renew_if_due(store, where, authority, datetime.now(UTC), create=create)
            except (ToolError, CertificateError) as error:  # The other CA's certificates must not expire too.
                failures.append(str(error))
    if failures:
        raise ToolError("; ".join(failures))
    print_result(output, {"issued": issued}, f"Issued: {', '.join(issued)}." if issued else "Nothing is due.")


def _in_files(paths: list[Path]) -> Iterator[tuple[str, bytes]]:
    for path in paths:
        for file in sorted(path.glob("*.crt")) if path.is_dir() else [path]:
            yield str(file), read_file(file)


def _in_cluster(
    kubeconfig: Path | None, context: str | None, namespace: str | None
) -> Iterator[tuple[str, bytes]]:
    from vnodeslice_tools import shipped
    from vnodeslice_tools.cluster import Cluster
    from vnodeslice_tools.installation import live

    with Cluster(kubeconfig, context) as cluster:
        where = live.server_namespace(cluster, namespace)
        api_service = cluster.find(shipped.API_SERVICE_PATH)
        if api_service and (bundle := api_service["spec"].get("caBundle")):
            yield f"apiservice/{shipped.API_SERVICE}", base64.b64decode(bundle)
        for name in ("serving", "etcd", "etcd-client"):
            secret = live.secret(cluster, where, name)
            for key in ("tls.crt", "ca.crt"):
                if secret and key in secret.get("data", {}):
                    yield f"secret/{secret['metadata']['name']}/{key}", live.secret_value(secret, key)
