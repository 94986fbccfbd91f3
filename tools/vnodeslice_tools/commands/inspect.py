"""`vnodeslice top` and `vnodeslice why`."""

from typing import Annotated

import typer

from vnodeslice_tools.commands import options
from vnodeslice_tools.commands.terminal import Output, print_result

Ring = Annotated[str, typer.Argument(metavar="RING", help="The Ring's name.")]
RingNamespace = Annotated[
    str | None, typer.Option("--namespace", "-n", help="The Ring's namespace. Default: the context's.")
]


def top(
    ring: Ring,
    once: Annotated[bool, typer.Option("--once", help="Print the view once and exit.")] = False,
    namespace: RingNamespace = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    output: options.OutputFormat = Output.TEXT,
) -> None:
    """Watch a ring: who owns what, what moves, and how loaded each member is.

    The band shows the hash space. A letter is the owner of that part, ~ is warming, > is draining and . is
    unowned. Press q to quit. If the output is a pipe, or with -o json, the view is printed once.

    Example: vnodeslice top web -n shop
    """
    from vnodeslice_tools.cluster import Cluster
    from vnodeslice_tools.inspecting import lookup, overview
    from vnodeslice_tools.inspecting.top import top

    with Cluster(kubeconfig, context) as cluster:
        where = lookup.find_ring(cluster, namespace, ring)["metadata"]["namespace"]
        view = overview.Overview(where, ring)
        cluster.run(top(cluster.connection, view, as_json=output is Output.JSON, once=once))


def why(
    ring: Ring,
    key: Annotated[
        str,
        typer.Argument(
            metavar="KEY", help="NAMESPACE/NAME, or NAME if it is cluster-scoped. On a UID ring, its uid."
        ),
    ],
    resource: Annotated[
        str | None,
        typer.Option(help="On a UID ring, find KEY's uid in this resource, such as apps/v1/deployments."),
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="Use this address for the owner's health port, e.g. a port-forward."
        ),
    ] = None,
    namespace: RingNamespace = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    output: options.OutputFormat = Output.TEXT,
) -> None:
    """Explain why an object is not being reconciled.

    It shows the key's slice, owner, phase and token. If the owner's health port can be reached, it adds
    the owner's barrier, queue and last error. It ends with the likely cause.

    Example: vnodeslice why web shop/frontend -n shop
    """
    from vnodeslice_tools.cluster import Cluster
    from vnodeslice_tools.inspecting import diagnosis, lookup
    from vnodeslice_tools.inspecting.why import collect_key_facts, report

    with Cluster(kubeconfig, context) as cluster:
        found = lookup.find_ring(cluster, namespace, ring)
        facts = collect_key_facts(cluster, found, key, resource=resource, address=address)
    cause = diagnosis.likely_cause(facts)
    print_result(output, report(facts, cause), diagnosis.as_text(facts, cause))
