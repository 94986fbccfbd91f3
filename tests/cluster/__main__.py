"""`make test-cluster`: builds the images, starts a node, and runs the steps on it."""

import argparse
import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.cluster import images, machine, programs


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.cluster",
        description="Runs what an operator does on a real kubelet. Other options go to pytest, such as -k.",
        allow_abbrev=False,
    )
    parser.add_argument("--keep", action="store_true", help="leave the node running, for the next run")
    parser.add_argument("--no-build", action="store_true", help="use the images of the last run")
    parser.add_argument("--down", action="store_true", help="only end a node that was kept")
    parser.add_argument(
        "--etcd-suite",
        default="trixie",
        help="the Dockerfile's ETCD_SUITE. Default: trixie, because the Dockerfile's own default, forky, has "
        "an index that expires within days, and apt then refuses a package cache's copy",
    )
    options, for_pytest = parser.parse_known_args()
    if os.geteuid() != 0:
        sys.exit("Run this as root, which may map the node's user ids. The node itself runs unprivileged.")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    sys.stdout.reconfigure(line_buffering=True)
    os.umask(0o022)
    programs.CACHE.mkdir(exist_ok=True)
    with (programs.CACHE / "cluster.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit("Another run is using the node.")
        try:
            return 0 if options.down else _run(options, for_pytest)
        except KeyboardInterrupt:
            return 130
        finally:
            if options.keep and machine.is_running():
                kubectl = machine.in_network("kubectl", f"--kubeconfig={machine.KUBECONFIG}")
                print(f"The node runs until --down. To reach it: {' '.join(kubectl)}")
            else:
                machine.stop()


def _run(options, for_pytest):
    programs.install()
    if not options.no_build:
        images.build(options.etcd_suite)
    if is_new := not machine.is_running():
        print(f"Starting the node; its logs are in {machine.FOLDER / 'log'}")
        machine.start(keep=options.keep)
    if is_new or not options.no_build:
        machine.load_images()
    steps = [
        Path(__file__).with_name("steps.py"),
        "--verbose",
        "--capture=no",
        "--timeout=1800",
        "--tb=short",
        "--durations=0",
        *for_pytest,
    ]
    with subprocess.Popen(machine.in_network(sys.executable, "-m", "pytest", *steps), process_group=0) as run:
        try:
            return run.wait()
        except BaseException:
            os.killpg(run.pid, signal.SIGKILL)
            raise


if __name__ == "__main__":
    sys.exit(main())
