"""The operator's commands, each with the node's kubeconfig. They work only inside the node's network."""

import json
import os
import sys
from pathlib import Path

from tests.cluster import machine, programs
from tests.integration.operations import runbook
from tests.support.helm import helm as _helm
from vnodeslice_tools import shipped

HOME = machine.FOLDER / "home"
ACCESS = f"--kubeconfig={machine.KUBECONFIG}"


def environment():
    folders = [Path(sys.executable).parent, programs.conda("kubernetes-client") / "bin", os.environ["PATH"]]
    return {"PATH": ":".join(map(str, folders)), "HOME": str(HOME), "KUBECONFIG": str(machine.KUBECONFIG)}


def run(*command, stdin="", **variables):
    variables = environment() | {name: str(value) for name, value in variables.items()}
    return programs.output(command, env=variables, cwd=HOME, input=stdin)


def kubectl(*arguments, namespace=shipped.NAMESPACE, stdin=""):
    return run("kubectl", ACCESS, f"--namespace={namespace}", *arguments, stdin=stdin)


def get(*arguments, namespace=shipped.NAMESPACE):
    """Return the named object, or the items of a list."""
    found = json.loads(kubectl("get", *arguments, "--output=json", namespace=namespace))
    return found.get("items", found)


def create(objects, namespace=shipped.NAMESPACE):
    listing = {"apiVersion": "v1", "kind": "List", "items": objects}
    kubectl("create", "--filename=-", namespace=namespace, stdin=json.dumps(listing))


def vnodeslice(*arguments, **variables):
    """Return the command's JSON output."""
    command = [sys.executable, "-m", "vnodeslice_tools", *arguments, ACCESS, "--output=json"]
    return json.loads(run(*command, **variables))


def helm(*arguments, **values):
    where = f"--namespace={shipped.NAMESPACE}"
    return _helm(
        HOME,
        arguments[0],
        where,
        "--timeout=10m",
        *arguments[1:],
        values=values,
        kubeconfig=machine.KUBECONFIG,
    )


def with_runbook_functions(script, **variables):
    return run("bash", "-c", runbook.steps("Set up the shell") + script, **variables)


def follow_runbook(heading, **variables):
    return with_runbook_functions(runbook.steps(heading), **variables)
