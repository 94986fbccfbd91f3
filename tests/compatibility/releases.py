"""The list of releases, and how to run a program on the source of one, or on the current source."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
PROGRAMS = Path(__file__).parent / "programs"
SOURCE_FOLDERS = {
    "vnodeslice": "client",
    "vnodeslice_server": "apiserver",
    "vnodeslice_certs": "certs",
    "vnodeslice_tools": "tools",
}


@dataclass(frozen=True)
class Release:
    version: str
    commit: str


# Every test in this folder runs once for each entry.
RELEASES = [
    Release("0.1.0", "3728027544b9b83b4b81d3d2feeaba73aa109cfe"),
]


class MissingRelease(Exception):
    """This clone's history lacks the commit of a release."""


class SourceTree:
    """A checkout of vnodeslice. A process that has its `pythonpath` imports its code from this checkout."""

    def __init__(self, root, scratch):
        self.root = root
        folders = [*(root / folder for folder in SOURCE_FOLDERS.values()), scratch]
        self.pythonpath = os.pathsep.join(map(str, folders))
        self._scratch = scratch
        scratch.mkdir()
        shutil.copy(PROGRAMS / "record_origins.py", scratch / "sitecustomize.py")

    def assert_imported_by(self, pid):
        """Fail unless that process found all four packages in this tree, and not in the installed one."""
        record = self._scratch / f"{pid}.json"
        assert record.exists(), f"process {pid} did not start with the PYTHONPATH of {self.root}"
        assert json.loads(record.read_bytes()) == {
            package: str(self.root / folder / package / "__init__.py")
            for package, folder in SOURCE_FOLDERS.items()
        }

    def python(self, *arguments):
        """Run Python on this tree until it exits, and return its standard output."""
        with subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": self.pythonpath},
            cwd=self._scratch,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                output, errors = process.communicate(timeout=180)
            finally:
                process.kill()
        assert process.returncode == 0, f"{arguments} failed on {self.root}:\n{errors}"
        self.assert_imported_by(process.pid)
        return output

    def probe(self, program, *arguments):
        """Run one of `programs/` on this tree, and decode the JSON that it prints."""
        return json.loads(self.python(PROGRAMS / program, *arguments))


def extract(release, directory, repository=REPOSITORY):
    """Take a release's files from git history."""
    result = subprocess.run(
        ["git", "-C", str(repository), "archive", release.commit], capture_output=True, check=False
    )
    if result.returncode:
        raise MissingRelease(
            f"The compatibility tests need commit {release.commit} (release {release.version}), and "
            f"`git archive` cannot read it in {repository}: {result.stderr.decode().strip()}. "
            "Run them in a full clone; `git fetch --unshallow` completes a shallow one."
        )
    with tarfile.open(fileobj=io.BytesIO(result.stdout)) as archive:
        # Python has had extraction filters only since 3.11.4.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(directory / "source")
    return SourceTree(directory / "source", directory / "scratch")
