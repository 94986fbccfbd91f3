"""Downloads the node's programs into a cache that an unprivileged user can read. No service is installed."""

import os
import shutil
import subprocess
from pathlib import Path

from vnodeslice_tools.sandbox import _binaries

# The usual cache is in root's home, which the node's user cannot enter.
CACHES = Path("/var/cache")
CACHE = CACHES / "vnodeslice"
KUBERNETES = _binaries._TESTED_KUBERNETES
_CONDA = {
    **{f"kubernetes-{part}": KUBERNETES for part in ("server", "node", "client")},
    **_binaries._TESTED_APART,
    "runc": "1.4.1",
    "buildah": "1.43.0",
    "cni-plugins": "1.3.0",
    "coredns": "1.8.4",
}
_DEBIAN = ("busybox-static", "containerd", "debootstrap", "iproute2", "netavark", "nftables")
DEBIAN = CACHE / "debian"
_APT = [f"-oDir::State::lists={CACHE / 'apt/lists'}", f"-oDir::Cache={CACHE / 'apt'}", "-qq"]


def conda(package):
    return CACHE / f"{package}-{_CONDA[package]}"


def environment():
    """Return all the variables of a process that uses these programs."""
    folders = [conda(package) / "bin" for package in _CONDA]
    folders += [
        root / name for root in (DEBIAN, Path("/")) for name in ("usr/sbin", "usr/bin", "sbin", "bin")
    ]
    libraries = [DEBIAN / name / f"{os.uname().machine}-linux-gnu" for name in ("usr/lib", "lib")]
    return {"PATH": ":".join(map(str, folders)), "LD_LIBRARY_PATH": ":".join(map(str, libraries))}


def output(command, **options):
    """Run a command that must succeed, and return its standard output."""
    words = list(map(str, command))
    result = subprocess.run(words, capture_output=True, text=True, timeout=1200, check=False, **options)
    assert result.returncode == 0, f"{str(words)[:200]} failed:\n{result.stdout}{result.stderr}"
    return result.stdout


def install():
    os.environ["XDG_CACHE_HOME"] = str(CACHES)
    for package, version in _CONDA.items():
        _binaries._cached(package, version, print)
    if not DEBIAN.exists():
        _unpack_debian_packages()


def debian_mirror():
    """Return the address from which this machine gets Debian's packages."""
    found = _apt("indextargets", "--format=$(REPO_URI)", "Label: Debian").split()
    assert found, "apt has no source of Debian's packages, and the node needs a Debian machine"
    return found[0]


def _unpack_debian_packages():
    print(f"Downloading {', '.join(_DEBIAN)} from Debian")
    for folder in ("lists", "archives"):
        (CACHE / "apt" / folder / "partial").mkdir(parents=True, exist_ok=True)
    _apt("update")
    _apt("install", "--download-only", "--reinstall", "--no-install-recommends", "--yes", *_DEBIAN)
    partial = DEBIAN.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    for package in (CACHE / "apt/archives").glob("*.deb"):
        subprocess.run(["dpkg", "--extract", package, partial], check=True)
    partial.rename(DEBIAN)


def _apt(*arguments):
    return subprocess.run(
        ["apt-get", *_APT, *arguments], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
