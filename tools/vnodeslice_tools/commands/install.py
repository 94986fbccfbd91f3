"""`vnodeslice install` and `vnodeslice uninstall`."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vnodeslice_certs import PairFiles, encode_certificates, parse_certificates, read_file
from vnodeslice_tools.commands import options
from vnodeslice_tools.commands.terminal import Output, clean_up_on_signals, print_json, print_result, say
from vnodeslice_tools.errors import ToolError

if TYPE_CHECKING:
    from vnodeslice_tools.installation.rendering import ExternalEtcd


def install(
    image: Annotated[str, typer.Option(help="The image that you built from the Dockerfile.")],
    etcd_image: Annotated[
        str | None,
        typer.Option(help="etcd's image. Default: the image that etcd runs now, or at first the server's."),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            min=1024, max=65535, help="The server pods' port: 10250 on private GKE. Default: as now, or 8443."
        ),
    ] = None,
    openshift: Annotated[
        bool,
        typer.Option("--openshift", help="Set no user or group ids. Without --print, OpenShift is detected."),
    ] = False,
    storage_class: Annotated[
        str | None, typer.Option(help="The storage class of etcd's volumes. Default: the cluster's.")
    ] = None,
    patch: Annotated[
        list[Path] | None,
        typer.Option(help="A YAML file of patches, each with its object's kind and name. May be repeated."),
    ] = None,
    etcd_servers: Annotated[
        str | None, typer.Option(help="Use your own etcd, at these comma-separated https://HOST:PORT.")
    ] = None,
    etcd_cafile: Annotated[Path | None, typer.Option(help="Your etcd's CA.")] = None,
    etcd_certfile: Annotated[Path | None, typer.Option(help="A client certificate for your etcd.")] = None,
    etcd_keyfile: Annotated[Path | None, typer.Option(help="That certificate's key.")] = None,
    print_only: Annotated[
        bool, typer.Option("--print", help="Print the YAML, private keys included, instead of applying it.")
    ] = False,
    no_keys: Annotated[
        bool, typer.Option("--no-keys", help="With --print, let Jobs make the certificates in the cluster.")
    ] = False,
    certs_dir: Annotated[
        Path | None, typer.Option(help="With --print, use the certificates that `certs issue` wrote here.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Validate every object on the server, and change nothing.")
    ] = False,
    timeout: Annotated[
        int, typer.Option(min=1, help="Seconds to wait for the pods, and then for the API.")
    ] = 600,
    namespace: options.ServerNamespace = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    output: options.OutputFormat = Output.TEXT,
) -> None:
    """Install the server and its etcd, or upgrade them. The APIService is registered last."""
    import yaml

    from vnodeslice_tools import shipped
    from vnodeslice_tools.cluster import Cluster
    from vnodeslice_tools.installation import certificates, lifecycle, live, rendering

    if certs_dir and not print_only:
        raise ToolError("--certs-dir requires --print; otherwise the certificates are stored in the cluster")
    if dry_run and print_only:
        raise ToolError("give either --print or --dry-run")
    if no_keys and (not print_only or certs_dir or etcd_cafile or etcd_certfile or etcd_keyfile):
        raise ToolError("--no-keys requires --print, and takes no certificate files")
    if no_keys and etcd_servers:
        say("Put etcd's ca.crt and a client's tls.crt and tls.key in the Secret vnodeslice-etcd-client.")
        external: ExternalEtcd | None = rendering.ExternalEtcd(_addresses(etcd_servers))
    else:
        external = _external_etcd(etcd_servers, etcd_cafile, etcd_certfile, etcd_keyfile)
    patches = [document for path in patch or () for document in _read_patches(path)]

    def settings(where: str) -> rendering.InstallSettings:
        return rendering.InstallSettings(
            namespace=where,
            image=image,
            etcd_image=etcd_image,
            port=port,
            openshift=openshift,
            # Whatever applies the folder's certificates would undo a renewal in the cluster.
            renewal=not certs_dir,
            storage_class=storage_class,
            external_etcd=external,
            patches=patches,
        )

    if print_only:
        chosen = settings(namespace or shipped.NAMESPACE)
        names = ["serving"] if external else ["serving", "etcd"]
        if no_keys:
            cert_sets = None
        elif certs_dir:
            cert_sets = {
                name: certificates.for_namespace(certs_dir, chosen.namespace, name) for name in names
            }
        else:
            say("The output has new certificates and their private keys. --no-keys leaves them out.")
            cert_sets = {
                name: certificates.complete(None, chosen.namespace, name, datetime.now(UTC)) for name in names
            }
        objects = rendering.render(chosen, cert_sets)
        if output is Output.JSON:
            print_json({"apiVersion": "v1", "kind": "List", "items": objects})
        else:
            print(yaml.safe_dump_all(objects, sort_keys=False), end="")
        return

    with clean_up_on_signals(), Cluster(kubeconfig, context) as cluster:
        chosen = settings(live.server_namespace(cluster, namespace))
        objects = lifecycle.install(cluster, chosen, dry_run=dry_run, timeout_seconds=timeout, progress=say)
    closing = "Nothing was changed." if dry_run else f"vnodeslice is running in namespace {chosen.namespace}."
    _report(output, chosen.namespace, "accepted" if dry_run else "applied", objects, closing)


def uninstall(
    delete_data: Annotated[
        bool,
        typer.Option(
            "--delete-data", help="Also delete etcd's volumes and the certificates. This resets tokens."
        ),
    ] = False,
    namespace: options.ServerNamespace = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    output: options.OutputFormat = Output.TEXT,
) -> None:
    """Remove the APIService, then the server and its etcd. Every sharded controller stops working."""
    from vnodeslice_tools.cluster import Cluster
    from vnodeslice_tools.installation import lifecycle, live

    with Cluster(kubeconfig, context) as cluster:
        where = live.server_namespace(cluster, namespace)
        deleted = lifecycle.uninstall(cluster, where, delete_data=delete_data)
    if not deleted:
        closing = f"Found nothing to delete in the namespace {where}."
    elif delete_data:
        closing = f"The namespace {where} was kept."
    else:
        closing = (
            f"etcd's volumes and the certificates were kept for the next `vnodeslice install -n {where}`."
        )
    _report(output, where, "deleted", deleted, closing)


def _external_etcd(
    servers: str | None, ca: Path | None, certificate: Path | None, key: Path | None
) -> "ExternalEtcd | None":
    from vnodeslice_tools.installation.rendering import ExternalEtcd

    if servers is None and not (ca or certificate or key):
        return None
    if not (servers and ca and certificate and key):
        raise ToolError("--etcd-servers, --etcd-cafile, --etcd-certfile and --etcd-keyfile must all be set")
    bundle = encode_certificates(parse_certificates(read_file(ca), str(ca)))
    return ExternalEtcd(_addresses(servers), bundle, PairFiles(certificate, key).read())


def _addresses(servers: str) -> str:
    return ",".join(server.strip().rstrip("/") for server in servers.split(","))


def _read_patches(path: Path) -> list[Any]:
    import yaml

    try:
        documents = [document for document in yaml.safe_load_all(path.read_bytes()) if document is not None]
        return list(json.loads(json.dumps(documents)))
    except yaml.YAMLError as error:
        raise ToolError(f"{path} is not YAML: {error}") from None
    except (TypeError, ValueError) as error:
        raise ToolError(f"{path} has a value that is not valid JSON; put it in quotes ({error})") from None


def _report(output: Output, namespace: str, verb: str, objects: list[dict[str, Any]], closing: str) -> None:
    names = [f"{item['kind']}/{item['metadata']['name']}" for item in objects]
    print_result(
        output, {"namespace": namespace, verb: names}, "\n".join([*(f"{n} {verb}" for n in names), closing])
    )
