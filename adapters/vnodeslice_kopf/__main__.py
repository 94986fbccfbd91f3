"""The `vnodeslice-kopf` command, which is `kopf run` with a Member's options."""

import sys
from typing import Any

from vnodeslice import ConfigurationError, Member, Resource
from vnodeslice_kopf._operator import ShardedOperator
from vnodeslice_kopf._support import load_kopf

# Each flag has the argument of Member that it sets, its type and its help. Defaults are left to Member.
MEMBER_FLAGS: dict[str, tuple[str, type, str]] = {
    "--ring": ("ring", str, "The name of the Ring."),
    "--ring-namespace": ("namespace", str, "The Ring's namespace. By default, the pod's or the context's."),
    "--create-ring": ("create_ring", bool, "Create a default Ring if it is missing."),
    "--identity": ("identity", str, "This replica's name. By default, $POD_NAME or the host name."),
    "--weight": ("weight", int, "This replica's relative share."),
    "--shard-selector": ("shard_selector", bool, "Ask the API server to send only this replica's objects."),
    "--shutdown-timeout": ("shutdown_timeout", float, "Seconds for handing the objects over."),
    "--write-timeout": ("write_timeout", float, "Seconds that one of kopf's patches may take."),
    "--health-port": ("health_port", int, "The port for the member's probes and metrics."),
    "--health-host": ("health_host", str, "The address on which that port listens."),
    "--kubeconfig": ("kubeconfig", str, "The member's kubeconfig. kopf logs in by itself."),
    "--context": ("context", str, "The member's context in the kubeconfig."),
}


def command() -> Any:
    adapter = load_kopf()
    import click  # It comes with kopf.

    def run(every_replica: tuple[str, ...], **given: Any) -> None:
        flags = {name: given.pop(flag[2:].replace("-", "_")) for flag, (name, _, _) in MEMBER_FLAGS.items()}
        options = {name: value for name, value in flags.items() if value is not None}
        try:
            for name in every_replica:
                Resource(name)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--every-replica") from None
        try:
            sharded = ShardedOperator(Member(**options), every_replica)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        with adapter.sharding(sharded):
            adapter.run_command.callback(**given)

    ours = [
        click.Option([flag], type=kind, is_flag=kind is bool or None, required=flag == "--ring", help=text)
        for flag, (_, kind, text) in MEMBER_FLAGS.items()
    ]
    text = "Run the on.event handlers of this resource, such as v1/pods, for all objects on each replica."
    ours.append(click.Option(["--every-replica"], multiple=True, metavar="RESOURCE", help=text))
    text = "Run a kopf operator as one of many replicas that all work at once."
    commands = [click.Command("run", params=[*ours, *adapter.run_command.params], callback=run, help=text)]
    return click.Group(commands=commands, help=text, context_settings={"auto_envvar_prefix": "KOPF"})


def main() -> None:
    try:
        command()(prog_name="vnodeslice-kopf")
    except ConfigurationError as error:
        sys.exit(f"Cannot run: {error}")


if __name__ == "__main__":
    main()
