"""Finds the control plane binaries in the user's folder, or in a cache that is filled from conda-forge."""

import asyncio
import fcntl
import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

from vnodeslice_tools.sandbox._processes import SandboxError, environment

_TESTED_KUBERNETES = "1.34.3"
# These packages have version numbers of their own.
_TESTED_APART = {"etcd": "3.4.16", "kubernetes-helm": "4.2.0"}
_DOWNLOAD_TIMEOUT_SECONDS = 1800
_PACKAGES = {
    "etcd": "etcd",
    "etcdctl": "etcd",
    "helm": "kubernetes-helm",
    "kube-apiserver": "kubernetes-server",
    "kube-controller-manager": "kubernetes-server",
    "kubectl": "kubernetes-client",
}
# kubernetes-server depends on these packages, but none of its binaries needs them.
_UNNEEDED = {"kubernetes-node", "kubernetes-client"}


def find_programs(
    names: Sequence[str], folder: Path | None, kubernetes_version: str | None, progress: Callable[[str], None]
) -> dict[str, Path]:
    """Return the path of each binary, downloading only those that are in neither the folder nor the cache."""
    if folder is None and (named := os.environ.get("VNODESLICE_BINARIES")):
        folder = Path(named)
    version = (kubernetes_version or os.environ.get("VNODESLICE_KUBERNETES_VERSION", "")).removeprefix("v")
    if version and not re.fullmatch(r"[0-9]+\.[0-9]+(\.[0-9]+)?", version):
        raise SandboxError(f"{version!r} is not a Kubernetes version such as 1.30 or 1.30.3")
    found = _programs_in(folder.expanduser().absolute()) if folder else {}
    for name in names:
        if name not in found:
            package = _PACKAGES[name]
            found[name] = (
                _cached(package, "" if package in _TESTED_APART else version, progress) / "bin" / name
            )
    return {name: found[name] for name in names}


def etcd_version(etcd: Path) -> tuple[int, ...]:
    output = subprocess.run(
        [etcd, "--version"], capture_output=True, text=True, check=False, env=environment(), timeout=60
    )
    match = re.search(r"etcd Version: (\d+)\.(\d+)\.(\d+)", output.stdout)
    if match is None:
        raise SandboxError(f"{etcd} did not report its version: {output.stderr.strip()}")
    return tuple(map(int, match.groups()))


def _programs_in(folder: Path) -> dict[str, Path]:
    if not folder.is_dir():
        raise SandboxError(f"the folder of binaries, {folder}, does not exist")
    found = {name: folder / name for name in _PACKAGES if (folder / name).is_file()}
    if not found:
        raise SandboxError(f"the folder of binaries, {folder}, holds none of {', '.join(_PACKAGES)}")
    for path in found.values():
        if not os.access(path, os.X_OK):
            raise SandboxError(f"{path} is not executable")
    return found


def _cached(package: str, requested_version: str, progress: Callable[[str], None]) -> Path:
    version = requested_version or _TESTED_APART.get(package, _TESTED_KUBERNETES)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "vnodeslice"
    prefix = cache / f"{package}-{version}"
    complete = prefix / ".complete"
    if complete.exists():
        return prefix
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress("Waiting for another process's download")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            shutil.rmtree(prefix, ignore_errors=True)
            specs = [f"{package} {version}.*"] + ([] if requested_version else [package])
            _download(specs, prefix, progress)
            complete.touch()
    return prefix


def _download(specs: list[str], prefix: Path, progress: Callable[[str], None]) -> None:
    """Install the first of the specs that is available for this platform."""
    import rattler
    from rattler.exceptions import SolverError

    async def install() -> None:
        gateway = rattler.Gateway(cache_dir=prefix.parent / "index")
        platform = rattler.VirtualPackage.detect()
        for spec in specs:
            try:
                records = await rattler.solve(["conda-forge"], [spec], gateway, virtual_packages=platform)
            except SolverError:
                continue
            package = spec.split()[0]
            records = [r for r in records if r.name.normalized not in _UNNEEDED - {package}]
            version = next(r.version for r in records if r.name.normalized == package)
            size = sum(r.size or 0 for r in records) / 2**20
            progress(
                f"Downloading {package} {version} from conda-forge ({size:.0f} MiB, kept in {prefix.parent})"
            )
            await rattler.install(
                records, prefix, prefix.parent / "packages", show_progress=sys.stderr.isatty()
            )
            return
        raise LookupError("conda-forge has no such package for this platform")

    def run() -> None:
        try:
            outcome.set_result(asyncio.run(asyncio.wait_for(install(), _DOWNLOAD_TIMEOUT_SECONDS)))
        except Exception as error:
            outcome.set_exception(error)

    # Use a thread because the caller may be in an event loop, and a daemon so that Ctrl-C does not wait.
    outcome: Future[None] = Future()
    threading.Thread(target=run, daemon=True).start()
    try:
        outcome.result()
    except Exception as error:  # rattler's exceptions have no common base class
        raise SandboxError(
            f"cannot download {specs[0].removesuffix('.*')}: {str(error) or 'timed out'}\n"
            "Without conda-forge, name a folder of binaries with --binaries or VNODESLICE_BINARIES."
        ) from error
