"""Connects the steps to the node, and checks the history of work after each of them."""

import pytest

from tests.cluster import installation, lost_node, machine, shell
from tests.support import wait_for
from vnodeslice_tools.cluster import Cluster
from vnodeslice_tools.shipped import condition


@pytest.fixture(scope="session")
def cluster():
    assert machine.is_in_network(), "run the steps with `make test-cluster`"
    shell.HOME.mkdir(exist_ok=True)
    # A run that was interrupted may have left a kept node silent.
    lost_node.restore()

    def is_ready():
        return any(condition(node, "Ready").get("status") == "True" for node in shell.get("nodes"))

    wait_for(is_ready, f"the node; its logs are in {machine.FOLDER / 'log'}", timeout=300, interval=1)
    with Cluster(machine.KUBECONFIG) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def installations(cluster):
    return installation.Installations(cluster)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    installations = item.funcargs["installations"]
    try:
        yield
        if workload := installations.workload:
            workload.settle()
            assert workload.verdict().findings == []
    except BaseException as error:
        installations.forget()
        report = machine.FOLDER / "log" / f"{item.name}.txt"
        print(f"\n{error}\nThe pods' state and logs are in {report}")
        report.write_text(shell.run("bash", "-c", _REPORT))
        raise


_REPORT = """
exec 2>&1
kubectl get pods --all-namespaces --output=wide
kubectl get events --all-namespaces --sort-by=.lastTimestamp
kubectl get pods --all-namespaces --no-headers | while read -r namespace pod _; do
  echo "== $pod"
  kubectl logs --namespace="$namespace" "$pod" --timestamps --tail=2000 || true
done
"""
