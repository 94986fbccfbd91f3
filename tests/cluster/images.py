"""Builds the images from their Dockerfiles with buildah, and saves them as archives. Nothing is pulled."""

import json
import resource
import shutil
import ssl
import subprocess
from pathlib import Path

from tests.cluster import namespaces, programs
from tests.compatibility.releases import RELEASES, REPOSITORY, extract

FOLDER = programs.CACHE / "images"
RELEASE = RELEASES[-1]
# A kubelet pulls an image whose tag is `latest`.
SERVER = "localhost/vnodeslice:current"
# This is the same image, for upgrading to.
NEXT_SERVER = "localhost/vnodeslice:next"
MISSING = "localhost/vnodeslice:typo"
RELEASED_SERVER = f"localhost/vnodeslice:{RELEASE.version}"
ETCD = "localhost/etcd:current"
CONTROLLER = "localhost/controller:current"
RELEASED_CONTROLLER = f"localhost/controller:{RELEASE.version}"
PAUSE = "localhost/pause:1"
BUILT = (SERVER, RELEASED_SERVER, ETCD, CONTROLLER, RELEASED_CONTROLLER, PAUSE)

# This is Debian trixie with its own Python 3.13. It stands in for the image that the Dockerfiles start from.
_BASE = "localhost/python:3.13-slim-trixie"
_LOG = FOLDER / "build.log"
_WORK = FOLDER / "work"


def archive(image):
    return _WORK / f"{image.removeprefix('localhost/').replace(':', '-')}.tar"


def build(etcd_suite):
    """Build every image from the working tree. buildah keeps the layers that have not changed."""
    _fill_work_folder()
    if not (complete := FOLDER / "base.complete").exists():
        print("Making the base image with debootstrap")
        _make_base()
        complete.touch()
    print(f"Building the images, with the etcd of Debian {etcd_suite}; see {_LOG}")
    suite = f"--build-arg=ETCD_SUITE={etcd_suite}"
    _build(_WORK / "current", "--tag", SERVER, suite)
    _build(_WORK / "current", "--tag", ETCD, "--target=etcd", suite)
    _build(_WORK / "release/source", "--tag", RELEASED_SERVER)
    for image, server in ((CONTROLLER, SERVER), (RELEASED_CONTROLLER, RELEASED_SERVER)):
        _build(_WORK / "own", "--tag", image, "--file=controller.Dockerfile", f"--build-arg=BASE={server}")
    _build(_WORK / "own", "--tag", PAUSE, "--file=pause.Dockerfile")
    for image in BUILT:
        _buildah("push", image, f"docker-archive:{archive(image)}:{image}")
    for image in (SERVER, RELEASED_SERVER, ETCD):
        print(f"{image} has {archive(image).stat().st_size / 1e6:.0f} MB, uncompressed")


def _fill_work_folder():
    """Copy what the builds read, because the checkout may be closed to their user."""
    shutil.rmtree(_WORK, ignore_errors=True)
    (_WORK / "tmp").mkdir(parents=True)
    _LOG.write_text("")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=REPOSITORY, text=True).split("\0"):
        if (REPOSITORY / name).is_file():
            (_WORK / "current" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, _WORK / "current" / name)
    (_WORK / "release").mkdir()
    extract(RELEASE, _WORK / "release")
    shutil.copytree(Path(__file__).parent / "images", _WORK / "own")
    # A release's controller records its work in today's format too.
    for name in ("fleet/records.py", "history.py"):
        text = (REPOSITORY / "tools/vnodeslice_tools" / name).read_text()
        (_WORK / "own" / Path(name).name).write_text(text.replace("from vnodeslice_tools.", "from "))
    shutil.copy(programs.DEBIAN / "bin/busybox", _WORK / "own")
    shutil.copy(ssl.get_default_verify_paths().cafile, _WORK / "own/ca-bundle.crt")
    (_WORK / "policy.json").write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
    (_WORK / "registries.conf").touch()
    (_WORK / "containers.conf").write_text(
        f'[engine]\nhelper_binaries_dir = ["{programs.DEBIAN}/usr/lib/podman"]\n'
        f'[network]\nnetwork_config_dir = "{_WORK}/tmp"\n'
    )
    namespaces.hand_over(_WORK)
    shutil.chown(FOLDER, namespaces.FIRST_ID, namespaces.FIRST_ID)


def _make_base():
    root = _WORK / "own/root"
    namespaces.run(
        *("debootstrap", "--variant=minbase", "--force-check-gpg"),
        *("--include=python3,python3-venv,python-is-python3,ca-certificates", "trixie"),
        *(root, programs.debian_mirror()),
        log=_LOG,
        DEBOOTSTRAP_DIR=programs.DEBIAN / "usr/share/debootstrap",
        # This tells debootstrap that it may not create devices.
        container="lxc",
    )
    for folder in (
        "var/cache/apt",
        "var/lib/apt/lists",
        "usr/share/doc",
        "usr/share/locale",
        "usr/share/man",
    ):
        shutil.rmtree(root / folder)
    _build(_WORK / "own", "--tag", _BASE, "--file=base.Dockerfile")
    shutil.rmtree(root)


def _build(context, *options):
    # buildah's default limits are higher than an unprivileged user may set.
    limits = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    ulimits = ["--ulimit={}={}:{}".format(name, *resource.getrlimit(limit)) for name, limit in limits.items()]
    base = f"--build-context={_BASE.removeprefix('localhost/')}=container-image://{_BASE}"
    how = ["--isolation=chroot", "--pull=never", "--network=host", "--layers"]
    _buildah("build", *how, base, *ulimits, *options, context)


def _buildah(verb, *arguments):
    namespaces.run(
        *(
            "buildah",
            f"--root={FOLDER / 'storage'}",
            f"--runroot={_WORK / 'run'}",
            "--storage-driver=overlay",
        ),
        *(verb, f"--signature-policy={_WORK / 'policy.json'}", *arguments),
        log=_LOG,
        HOME=_WORK,
        TMPDIR=_WORK / "tmp",
        XDG_RUNTIME_DIR=_WORK / "tmp",
        CONTAINERS_CONF=_WORK / "containers.conf",
        CONTAINERS_REGISTRIES_CONF=_WORK / "registries.conf",
    )
