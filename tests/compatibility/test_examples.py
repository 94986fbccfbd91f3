"""The example programs of a release run unchanged on the current code."""

import contextlib
import re
import sqlite3

import pytest

from tests.support import API, wait_for
from vnodeslice_tools.fleet.replicas import Fleet


@pytest.fixture(scope="module")
def sandbox(new_module_sandbox):
    """Two examples label every ConfigMap in the cluster, so they cannot use the shared sandbox."""
    return new_module_sandbox()


@pytest.fixture
def run_example(sandbox, current, tmp_path):
    """Run a program for the length of a block. It must then exit cleanly on SIGTERM."""

    @contextlib.contextmanager
    def run(*arguments, kubeconfig=sandbox.kubeconfig):
        with Fleet(tmp_path / "fleet", kubeconfig) as fleet:
            replica = fleet.launch("example", *arguments, PYTHONPATH=current.pythonpath)
            try:
                yield
                assert replica.terminate() == 0
            finally:
                print(replica.log.read_text())
            current.assert_imported_by(replica.process.pid)
            assert "Traceback" not in replica.log.read_text()

    return run


def readme_programs(released):
    readme = (released.root / "README.md").read_text(encoding="utf-8")
    return re.findall(r"^```python\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)


def test_every_example_has_a_test_here(released):
    names = {file.name for file in (released.root / "examples").rglob("*.py")}
    assert names == {"minimal.py", "fenced_sqlite.py", "website_operator.py"}
    assert len(readme_programs(released)) == 1


@pytest.mark.parametrize("source", ["README.md", "minimal.py"])
def test_the_controller_that_labels_config_maps(released, run_example, api, namespace, source):
    path = f"/api/v1/namespaces/{namespace}/configmaps"
    api.create(path, {"metadata": {"name": "a"}})
    program = (
        ["-c", *readme_programs(released)] if source == "README.md" else [released.root / "examples" / source]
    )
    with run_example(*program):
        wait_for(lambda: api.read(f"{path}/a")["metadata"].get("labels") == {"seen": "yes"}, "the label", 60)
    assert api.read(f"{API}/namespaces/default/members")["items"] == []


def test_the_fenced_sqlite_loop(released, run_example, api, namespace, tmp_path):
    api.create(f"/api/v1/namespaces/{namespace}/configmaps", {"metadata": {"name": "a"}, "data": {"k": "v"}})
    database = tmp_path / "copies.db"

    def row():
        with (
            contextlib.closing(sqlite3.connect(database)) as db,
            contextlib.suppress(sqlite3.OperationalError),
        ):
            return db.execute("SELECT key, data, token FROM copies").fetchone()

    with run_example(released.root / "examples" / "fenced_sqlite.py", namespace, database):
        key, data, token = wait_for(row, "the copy", timeout=60)
        slices = api.read(f"{API}/namespaces/{namespace}/virtualnodeslices")["items"]
    assert (key, data) == (f"{namespace}/a", '{"k": "v"}')
    assert token in {vslice["status"]["epoch"] for vslice in slices}


def test_the_website_operator(released, run_example, sandbox, api, namespace, tmp_path):
    folder, records = released.root / "examples" / "website", tmp_path / "records"
    sandbox.kubectl(
        "apply", "-n", namespace, f"--filename={folder}/crd.yaml", f"--filename={folder}/rbac.yaml"
    )
    sandbox.kubectl("wait", "--for=condition=Established", "crd/websites.example.com")
    websites = f"/apis/example.com/v1/namespaces/{namespace}/websites"
    deployment = f"/apis/apps/v1/namespaces/{namespace}/deployments/a"
    config_maps = f"/api/v1/namespaces/{namespace}/configmaps"
    website = {"metadata": {"name": "a"}, "spec": {"host": "a.example.com"}}
    api.create(websites, {"apiVersion": "example.com/v1", "kind": "Website", **website})

    def ready():
        return [each["status"] for each in api.read(f"{websites}/a").get("status", {}).get("conditions", [])]

    def census():
        return api.get(f"{config_maps}/website-census").json().get("data")

    def image():
        return api.read(deployment)["spec"]["template"]["spec"]["containers"][0]["image"]

    arguments = [folder / "website_operator.py", "--namespace", namespace, "--records", records]
    with run_example(
        *arguments, kubeconfig=sandbox.service_account_kubeconfig(namespace, "website-operator")
    ):
        wait_for(lambda: ready() == ["False"], "the Ready condition", timeout=60)
        assert api.get(f"/api/v1/namespaces/{namespace}/services/a").ok
        api.merge(f"{deployment}/status", {"status": {"replicas": 1, "readyReplicas": 1}})
        wait_for(lambda: ready() == ["True"], "a child's change to reach its parent")
        api.create(config_maps, {"metadata": {"name": "website-settings"}, "data": {"image": "other"}})
        wait_for(lambda: image() == "other", "the shared setting to be applied")
        wait_for(lambda: census() == {"records": "1"}, "the singleton to count the record")
        assert api.delete(f"{websites}/a").ok
        wait_for(lambda: not api.read(websites)["items"], "the finalizer to be removed")
    assert list(records.iterdir()) == []
