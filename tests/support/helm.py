"""Runs Helm, which is downloaded as the sandbox's binaries are."""

import json
import os
import subprocess

from vnodeslice_tools.sandbox import _binaries


class HelmError(Exception):
    pass


def helm(directory, *args, values=None, kubeconfig=os.devnull):
    """Return Helm's output. It keeps its files in `directory`, and has no cluster without `kubeconfig`."""
    program = _binaries.find_programs(["helm"], None, None, print)["helm"]
    result = subprocess.run(
        [program, *map(str, args), *(["--values=-"] if values else [])],
        env={"HOME": str(directory), "KUBECONFIG": str(kubeconfig)},
        input=json.dumps(values),
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode:
        raise HelmError(result.stderr + result.stdout)
    return result.stdout
