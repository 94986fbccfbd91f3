"""Tests the flags and help text that all commands share."""

import pytest
import typer.main
from typer.testing import CliRunner

from vnodeslice_tools.__main__ import _normalize_kubectl_flags
from vnodeslice_tools.commands import app


def test_every_command_takes_kubectls_flags_and_has_help():
    def leaves(command):
        children = getattr(command, "commands", {}).values()
        return [leaf for child in children for leaf in leaves(child)] or [command]

    for command in leaves(typer.main.get_command(app)):
        options = {option for parameter in command.params for option in parameter.opts}
        assert {"--kubeconfig", "--context", "--namespace", "-n"} <= options, command.name
        assert "-o" in options or command.name in ("serve", "down"), command.name
        assert command.help
        assert all(parameter.help for parameter in command.params), command.name


@pytest.mark.parametrize("group", [[], *([group.name] for group in app.registered_groups)], ids=str)
def test_no_command_summary_is_truncated(group):
    summaries = CliRunner().invoke(app, [*group, "--help"], terminal_width=78).output.split("Commands:")[1]
    assert "..." not in summaries


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ("-n a --context=b top web -n c", "top -n a --context=b web -n c"),
        ("-nshop certs --kubeconfig k inspect -o=json", "certs inspect -nshop --kubeconfig k -ojson"),
        ("-n top why web k", "why -n top web k"),
        ("-n a certs --help", "certs --help"),
        ("--context b -- uninstall", "--context b -- uninstall"),
    ],
)
def test_cluster_flags_may_come_first(given, read):
    assert _normalize_kubectl_flags(given.split(), {"certs"}) == read.split()
