import inspect
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import kopf.cli
import pytest
from click.testing import CliRunner
from packaging.requirements import Requirement

import vnodeslice_kopf
from vnodeslice import ConfigurationError, Member
from vnodeslice_kopf import _support
from vnodeslice_kopf.__main__ import MEMBER_FLAGS, command

ROOT = Path(__file__).parents[3]


def flags(run):
    return [flag for parameter in run.params for flag in parameter.opts]


def test_the_command_has_kopfs_flags_and_a_documented_one_for_each_option_of_a_member():
    ours = flags(command().commands["run"])
    assert sorted(ours) == sorted({*flags(kopf.cli.run), *MEMBER_FLAGS, "--every-replica"})
    options = {name for name, _, _ in MEMBER_FLAGS.values()}
    assert options == inspect.signature(Member).parameters.keys() - {"watch_namespace"}
    documented = set(re.findall(r"--[a-z-]+", (ROOT / "docs/guides/kopf.md").read_text()))
    assert {*MEMBER_FLAGS, "--every-replica"} <= documented


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--ring"),
        (["--ring", "Web!"], "ring"),
        (["--ring", "web", "--weight", "-1"], "weight"),
        (["--ring", "web", "--every-replica", "pods"], "version/plural"),
        (["--ring", "web", "--every-replica", "v1/pods", "--every-replica", ""], "--every-replica"),
        (["--ring", "web", "-A", "-n", "default"], "not both"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    result = CliRunner().invoke(command(), ["run", *arguments])
    assert result.exit_code == 2
    assert message in result.output.splitlines()[-1]


@pytest.mark.parametrize("version", ["1.36.2", "1.37.0", "1.45.9", "1.46.0", "2.0.0"])
def test_the_extra_admits_exactly_the_supported_versions(version, monkeypatch):
    (extra,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][
        "kopf"
    ]
    monkeypatch.setattr(metadata, "version", lambda name: version)
    if version in Requirement(extra).specifier:
        assert _support.load_kopf().run_command is kopf.cli.run
    else:
        with pytest.raises(ConfigurationError, match=rf"kopf {version} is installed.*kopf 1\.37 to 1\.45"):
            _support.load_kopf()


@pytest.mark.parametrize(
    "change", ["del daemons._timer", "daemons._daemon = lambda settings, renamed, cause: None"]
)
def test_a_kopf_with_other_private_names_is_refused_at_start_up(change):
    code = (
        f"from kopf._core.engines import daemons; {change}\nfrom vnodeslice_kopf.__main__ import main; main()"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert re.fullmatch(r"Cannot run: kopf \S+ differs .* supports kopf 1\.37 to 1\.45\n", result.stderr)


def test_only_a_handler_has_a_hold():
    with pytest.raises(LookupError, match="only a handler"):
        vnodeslice_kopf.held()
