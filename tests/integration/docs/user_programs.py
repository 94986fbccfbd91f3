"""test_code_samples.py copies this file next to the programs from the docs, and runs it as a user would."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

RING = "---\n{apiVersion: loadbalance.k8s.io/v1, kind: Ring, metadata: {name: %s}, spec: {%s}}\n"


@pytest.fixture
def running(vnodeslice_sandbox):
    """Runs programs, and checks that each exits with 0 on SIGTERM and logs no error."""

    @contextlib.contextmanager
    def running(*names):
        environment = {**os.environ, "KUBECONFIG": str(vnodeslice_sandbox.kubeconfig)}
        options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes = {
            name: subprocess.Popen([sys.executable, "-u", f"{name}.py"], **options) for name in names
        }
        try:
            yield processes
        finally:
            for process in processes.values():
                process.terminate()
            outputs = [process.communicate(timeout=60)[0] for process in processes.values()]
            print(*outputs)
        assert [process.returncode for process in processes.values()] == [0] * len(names)
        assert not any("ERROR" in output or "Traceback" in output for output in outputs)

    return running


def wait(kubectl, what, path):
    kubectl("wait", what, f"--for=jsonpath={path}", "--timeout=90s")


def small_rings(kubectl, *names):
    kubectl("apply", "-f", "-", input="".join(RING % (name, "slices: 4, settleSeconds: 0") for name in names))


@pytest.mark.parametrize("name", ["readme", "minimal"])
def test_it_labels_config_maps(vnodeslice_sandbox, running, name):
    small_rings(vnodeslice_sandbox.kubectl, "web")
    vnodeslice_sandbox.kubectl("create", "configmap", name)
    with running(name):
        wait(vnodeslice_sandbox.kubectl, f"configmap/{name}", "{.metadata.labels.seen}=yes")


def test_the_other_programs(vnodeslice_sandbox, running):
    kubectl, names = vnodeslice_sandbox.kubectl, ("records", "stamp", "poller", "ported")
    small_rings(kubectl, *names)
    kubectl("create", "service", "externalname", "shop", "--external-name", "localhost")
    kubectl("create", "serviceaccount", "app")
    with running(*names) as processes:
        wait(kubectl, "service/shop", "{.status.conditions[0].type}=Recorded")
        assert Path("default.shop.record").read_text() == "ExternalName"
        kubectl("create", "configmap", "settings", "--from-literal", "tier=gold")
        wait(kubectl, "service/shop", "{.metadata.labels.tier}=gold")
        wait(kubectl, "serviceaccount/app", "{.automountServiceAccountToken}=false")
        kubectl("delete", "service/shop", "--timeout=90s")
        assert not Path("default.shop.record").exists()
        assert any("Polling feeds/news" in line for line in processes["poller"].stdout)
        assert any("Reporting with the token" in line for line in processes["stamp"].stdout)
