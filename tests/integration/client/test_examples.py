"""Runs the examples as processes. minimal.py is run by tests/integration/docs instead."""

import contextlib
import runpy
import sqlite3
from pathlib import Path

from tests.support import API, wait_for

EXAMPLES = Path(__file__).parents[3] / "examples"


WEBSITE = EXAMPLES / "website"


def stop(process):
    process.terminate()
    assert process.wait(40) == 0
    assert "Traceback" not in process.output()


def balanced(api, namespace, ring, members):
    status = api.read(f"{API}/namespaces/{namespace}/rings/{ring}")["status"]
    conditions = {condition["type"]: condition["status"] for condition in status.get("conditions", [])}
    return status["members"] == members and conditions.get("Balanced") == "True"


def test_the_website_operator(sandbox, api, namespace, python, tmp_path):
    sandbox.kubectl(
        "apply", "--namespace", namespace, "-f", str(WEBSITE / "crd.yaml"), "-f", str(WEBSITE / "rbac.yaml")
    )
    sandbox.kubectl("wait", "--for=condition=Established", "crd/websites.example.com")
    kubeconfig, records = (
        sandbox.service_account_kubeconfig(namespace, "website-operator"),
        tmp_path / "records",
    )
    arguments = (WEBSITE / "website_operator.py", "--namespace", namespace, "--records", records)
    first, second = python(kubeconfig, *arguments), python(kubeconfig, *arguments)
    websites = f"/apis/example.com/v1/namespaces/{namespace}/websites"
    deployments = f"/apis/apps/v1/namespaces/{namespace}/deployments"
    core = f"/api/v1/namespaces/{namespace}"
    for name in "abcdef":
        spec = {"host": f"{name}.example.com"}
        api.create(
            websites,
            {"apiVersion": "example.com/v1", "kind": "Website", "metadata": {"name": name}, "spec": spec},
        )

    def ready():
        return [
            item.get("status", {}).get("conditions", [{}])[0].get("status")
            for item in api.read(websites)["items"]
        ]

    def images():
        return [
            item["spec"]["template"]["spec"]["containers"][0]["image"]
            for item in api.read(deployments)["items"]
        ]

    def census():
        return api.get(f"{core}/configmaps/website-census").json().get("data", {}).get("records")

    wait_for(lambda: balanced(api, namespace, "websites", 2), "two members", timeout=90)
    wait_for(lambda: ready() == ["False"] * 6 and census() == "6", "conditions and the census")
    api.merge(f"{deployments}/a/status", {"status": {"replicas": 1, "readyReplicas": 1}})
    wait_for(lambda: ready()[0] == "True", "a child's change to reach its parent")
    api.create(f"{core}/configmaps", {"metadata": {"name": "website-settings"}, "data": {"image": "other"}})
    wait_for(lambda: images() == ["other"] * 6, "the shared setting to reach all")
    assert api.delete(f"{core}/services/b").ok
    wait_for(lambda: api.get(f"{core}/services/b").ok, "the Service to be made again")

    stop(first)
    assert api.delete(websites).ok
    wait_for(lambda: not api.read(websites)["items"] and census() == "0", "the finalizers")
    assert not list(records.iterdir())
    stop(second)


def test_the_fenced_sqlite_loop(sandbox, api, namespace, python, tmp_path):
    api.create(f"/api/v1/namespaces/{namespace}/configmaps", {"metadata": {"name": "a"}, "data": {"k": "v"}})
    database, program = tmp_path / "copies.db", EXAMPLES / "fenced_sqlite.py"

    def row():
        with (
            contextlib.closing(sqlite3.connect(database)) as connection,
            contextlib.suppress(sqlite3.OperationalError),
        ):
            return connection.execute("SELECT key, data, token FROM copies").fetchone()

    first = python(sandbox.kubeconfig, program, namespace, database)
    key, data, token = wait_for(row, "the first copy", timeout=60)
    assert (key, data) == (f"{namespace}/a", '{"k": "v"}')
    second = python(sandbox.kubeconfig, program, namespace, database)
    stop(first)
    wait_for(lambda: (row() or [0, 0, 0])[2] > token, "the successor's copy", timeout=60)
    stop(second)
    assert not runpy.run_path(str(program))["store"](str(database), key, "late", token)
    assert row()[1] == data
