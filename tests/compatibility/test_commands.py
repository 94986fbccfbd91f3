"""Every command, argument and flag of a release is still there, with its default and environment variable."""

import copy
import re

import pytest

from tests.compatibility.comparison import breaking_changes
from tests.compatibility.releases import SOURCE_FOLDERS


def describe_commands(tree):
    return tree.probe("describe_commands.py", tree.root / "pyproject.toml")


@pytest.fixture(scope="module")
def old(released):
    return describe_commands(released)


def test_the_commands_are_kept(old, current):
    """The release's default allowed more connections than fit in the shipped memory limit."""
    corrected = " > --max-connections > default changed from '30000' to '12000'"
    changes = breaking_changes(old, describe_commands(current))
    assert [change for change in changes if not change.endswith(corrected)] == []


def test_a_changed_command_line_is_reported(old):
    new = copy.deepcopy(old)
    commands = new["vnodeslice"]
    del commands["sandbox"]["down"]
    del commands["serve"]["--no-flow-control"]
    del commands["serve"]["--log-level"]["choices"]["debug"]
    commands["serve"]["--secure-port"]["default"] = "443"
    commands["serve"]["--optional"] = {"default": "None"}
    commands["serve"]["--region"] = {"required": True}
    assert breaking_changes(old, new) == [
        "vnodeslice > sandbox > down was removed",
        "vnodeslice > serve > --log-level > choices > debug was removed",
        "vnodeslice > serve > --no-flow-control was removed",
        "vnodeslice > serve > --region is new and required",
        "vnodeslice > serve > --secure-port > default changed from '8443' to '443'",
    ]


def test_the_environment_variables_are_kept(released, current):
    """These are read where they are needed, and not by the command line's parser."""

    def variables(tree):
        files = [file for folder in SOURCE_FOLDERS.values() for file in (tree.root / folder).rglob("*.py")]
        pattern = re.compile(r'(?:environ\.get\(|environ\[|getenv\(|envvar=)"(\w+)"')
        return {name for file in files for name in pattern.findall(file.read_text(encoding="utf-8"))}

    old = variables(released)
    assert {"KUBECONFIG", "POD_NAME", "VNODESLICE_BINARIES"} <= old
    assert old - variables(current) == set()
