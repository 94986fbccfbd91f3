"""`vnodeslice apiservice`, which the chart's hooks run."""

from typing import Annotated

import typer

from vnodeslice_tools.commands import options
from vnodeslice_tools.commands.terminal import Output, clean_up_on_signals, print_result, say

app = typer.Typer(
    no_args_is_help=True,
    help="Register and unregister the APIService, as the Helm chart's hooks do.",
)


@app.command(short_help="Register the APIService once the pods are ready.")
def register(
    timeout: Annotated[
        int, typer.Option(min=1, help="Seconds to wait for the pods, and then for the API.")
    ] = 600,
    namespace: options.ServerNamespace = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    output: options.OutputFormat = Output.TEXT,
) -> None:
    """Wait for the pods, register the APIService, and wait until the API answers."""
    from vnodeslice_tools.cluster import Cluster
    from vnodeslice_tools.installation import live, registration

    with clean_up_on_signals(), Cluster(kubeconfig, context) as cluster:
        where = live.server_namespace(cluster, namespace)
        registration.wait_for_pods(cluster, where, timeout, say)
        registration.register(cluster, where, registration.api_service_for(cluster, where), timeout, say)
    print_result(output, {"namespace": where}, f"vnodeslice is running in namespace {where}.")


@app.command()
def unregister(
    namespace: options.ServerNamespace = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    output: options.OutputFormat = Output.TEXT,
) -> None:
    """Delete the APIService. Every sharded controller stops working."""
    from vnodeslice_tools import shipped
    from vnodeslice_tools.cluster import Cluster
    from vnodeslice_tools.installation import live

    with Cluster(kubeconfig, context) as cluster:
        live.server_namespace(cluster, namespace)
        deleted = cluster.delete(shipped.API_SERVICE_PATH)
    print_result(
        output, {"deleted": deleted}, "Deleted the APIService." if deleted else "Found no APIService."
    )
