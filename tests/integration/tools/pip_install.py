"""`make test-package`: install vnodeslice outside the checkout, as users do, and run it there.

It needs the package index and takes minutes, so its name keeps it out of `make test`.
"""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]

pytestmark = pytest.mark.timeout(1200)


def install(folder, requirement):
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    subprocess.run([folder / "venv/bin/pip", "install", "--quiet", requirement], check=True)
    return lambda program, *args: subprocess.run(
        [folder / "venv/bin" / program, *args], cwd=folder, capture_output=True, text=True, check=False
    )


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Build the wheel from the source distribution, which tests that too."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def test_a_plain_install_is_only_the_client(wheel, tmp_path):
    run = install(tmp_path, str(wheel))
    installed = {
        package["name"].lower() for package in json.loads(run("pip", "list", "--format=json").stdout)
    }
    assert not installed & {
        "starlette",
        "hypercorn",
        "grpcio",
        "aetcd",
        "cryptography",
        "typer",
        "py-rattler",
        "jinja2",
        "uvloop",
    }
    assert run("python", "-c", "from vnodeslice import Controller, Member").returncode == 0
    refusal = run("vnodeslice", "demo")
    assert (refusal.returncode, refusal.stderr.count("\n")) == (1, 2)
    assert "'vnodeslice[tools]'" in refusal.stderr


def check_the_demo(run):
    result = run("vnodeslice", "demo")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "1,000 of 1,000" in result.stdout


def test_the_demo_runs_from_a_wheel(wheel, tmp_path):
    check_the_demo(install(tmp_path, f"{wheel}[tools]"))


def test_the_demo_runs_from_git_after_the_suggested_pip_install(tmp_path):
    run = install(tmp_path, f"git+{ROOT.as_uri()}")
    advice = run("vnodeslice", "demo").stderr.splitlines()[-1]
    subprocess.run(shlex.split(advice), cwd=tmp_path, check=True)
    check_the_demo(run)
