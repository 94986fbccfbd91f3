"""Checks the contents of a wheel. `make test-package` also installs it."""

import email
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return folder / "site"


def files(folder, pattern):
    return {path.relative_to(folder) for path in folder.rglob(pattern) if path.is_file()}


def python(unpacked, code):
    """Run code on the wheel's packages rather than the checkout's."""
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(unpacked)!r})\n{code}"]
    return subprocess.run(command, capture_output=True, text=True, cwd=unpacked.parent, check=False)


def test_the_wheel_has_all_code_templates_and_manifests_and_no_key(unpacked):
    source = {
        path
        for folder in ("client", "adapters", "apiserver", "certs", "tools")
        for path in files(ROOT / folder, "*.py")
    }
    assert files(unpacked, "*.py") == source
    assert (unpacked / "vnodeslice" / "py.typed").exists()
    templates = "vnodeslice_tools/load/templates"
    assert files(unpacked / templates, "*") == files(ROOT / "tools" / templates, "*") != set()
    assert files(unpacked, "*.key") == set()
    found = Path(
        python(unpacked, "from vnodeslice_tools import shipped; print(shipped.directory())").stdout.strip()
    )
    assert found.is_relative_to(unpacked)
    assert files(found, "*") == files(ROOT / "manifests", "*")


def test_a_plain_install_asks_for_only_the_clients_dependencies(unpacked):
    metadata = email.message_from_bytes(next(unpacked.glob("*.dist-info/METADATA")).read_bytes())
    plain = {each.name for each in map(Requirement, metadata.get_all("Requires-Dist")) if each.marker is None}
    assert plain == {"aiohttp", "kubernetes", "msgspec", "prometheus-client", "pyyaml"}
    assert set(metadata.get_all("Provides-Extra")) == {"kopf", "server", "tools"}


@pytest.mark.parametrize(("command", "extra"), [("demo", "tools"), ("serve", "server")])
def test_without_the_extras_the_command_names_the_one_to_install(unpacked, command, extra):
    result = python(
        unpacked,
        f"sys.modules.update(typer=None, cryptography=None); sys.argv[1:] = [{command!r}]\n"
        "from vnodeslice_tools.__main__ import main; main()",
    )
    assert result.returncode == 1
    assert f"'vnodeslice[{extra}]'" in result.stderr
    assert "Traceback" not in result.stderr
