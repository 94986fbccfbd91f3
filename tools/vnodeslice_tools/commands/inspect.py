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

    The band shows the hash space. A letter is the owner of that part, ~ is warming, > is draining, . is
    unowned, ! is owned but not open, and # is held back because its owners keep dying. Press q to quit. If
    the output is a pipe, or with -o json, the view is printed once.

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
        str | None,
        typer.Argument(
            metavar="KEY", help="NAMESPACE/NAME, or NAME if it is cluster-scoped. On a UID ring, its uid."
        ),
    ] = None,
    failing: Annotated[
        bool, typer.Option("--failing", help="List the ring's failing keys, instead of explaining one KEY.")
    ] = False,
    resource: Annotated[
        str | None,
        typer.Option(help="On a UID ring, find KEY's uid in this resource, such as apps/v1/deployments."),
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="Use this address for a member's health port, e.g. a port-forward."
        ),
    ] = None,
    namespace: RingNamespace = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    output: options.OutputFormat = Output.TEXT,
) -> None:
    """Explain why an object is not being reconciled.

    With --failing, list the keys that keep failing.

    It shows the key's slice, owner, phase and token. If the owner's health port can be reached, it adds
    the owner's barrier, queue and last error. It ends with the likely cause.

    Example: vnodeslice why web shop/frontend -n shop

    Example: vnodeslice why web --failing -n shop
    """
    if failing == (key is not None):
        raise typer.BadParameter("give either a KEY or --failing" + ", not both" * failing)
    if failing and resource is not None:
        raise typer.BadParameter("--resource looks up a KEY, so it cannot be used with --failing")

    from vnodeslice_tools.cluster import Cluster
    from vnodeslice_tools.inspecting import diagnosis, lookup
    from vnodeslice_tools.inspecting import failing as failures
    from vnodeslice_tools.inspecting.why import collect_key_facts, report
    from vnodeslice_tools.inspecting.why_failing import collect_failures

    with Cluster(kubeconfig, context) as cluster:
        found = lookup.find_ring(cluster, namespace, ring)
        if key is None:
            listed = failures.report(found, collect_failures(cluster, found, address))
            print_result(output, listed, failures.as_text(listed))
            return
        facts = collect_key_facts(cluster, found, key, resource=resource, address=address)
    cause = diagnosis.likely_cause(facts)
    print_result(output, report(facts, cause), diagnosis.as_text(facts, cause))
