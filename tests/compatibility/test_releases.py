"""The other tests in this folder really run the code of each release."""

import re
import subprocess
import sys
import tomllib

import pytest

from tests.compatibility.releases import RELEASES, REPOSITORY, MissingRelease, SourceTree, extract


def project(root):
    return tomllib.loads((root / "pyproject.toml").read_text())["project"]


def test_each_release_has_its_own_version(released):
    assert project(released.root)["version"] in [release.version for release in RELEASES]
    assert len({release.version for release in RELEASES}) == len(RELEASES)


def test_the_dependencies_of_a_release_are_still_pinned(released):
    """A library that the current source has dropped stays in the `dev` group while a release imports it."""

    def names(requirements):
        return {re.match(r"[\w.-]*", requirement)[0].lower() for requirement in requirements}

    old = project(released.root)
    needed = names(old["dependencies"]).union(*map(names, old["optional-dependencies"].values()))
    pinned = names((REPOSITORY / "requirements.txt").read_text().splitlines())
    assert needed - pinned == {"vnodeslice"}


def test_a_clone_without_the_commit_fails_with_the_remedy(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path / "clone"], check=True)
    with pytest.raises(MissingRelease, match="git fetch --unshallow"):
        extract(RELEASES[0], tmp_path, repository=tmp_path / "clone")


def test_a_process_that_falls_back_to_the_installed_code_is_caught(tmp_path):
    empty = SourceTree(tmp_path / "nothing", tmp_path / "scratch")
    with pytest.raises(AssertionError):
        empty.python("-c", "import vnodeslice")


def test_a_process_started_without_the_environment_is_caught(released):
    with subprocess.Popen([sys.executable, "-c", "pass"]) as process:
        process.wait()
    with pytest.raises(AssertionError, match="did not start with the PYTHONPATH"):
        released.assert_imported_by(process.pid)
