"""Runs the example operators on three replicas, under their own accounts, beside kube-controller-manager."""

import base64
from pathlib import Path

import pytest

from tests.support import API, Api, wait_for
from tests.support.replicas import Replicas

EXAMPLES = Path(__file__).parents[3] / "examples"
GROUP = "/apis/example.com/v1"
NAMES = "abcdef"
TEAMS = ("team-a", "team-b")


@pytest.fixture(scope="module")
def sandbox(new_module_sandbox):
    enforcing = ["--enable-admission-plugins=OwnerReferencesPermissionEnforcement"]
    sandbox = new_module_sandbox(controller_manager=True, apiserver_args=enforcing)
    files = [EXAMPLES / name / file for name in ("shared_secret", "website") for file in ("crd", "rbac")]
    sandbox.kubectl("apply", *(f"--filename={file}.yaml" for file in files))
    sandbox.kubectl("wait", "--for=condition=Established", "crd", "--all")
    sandbox.restart("kube-controller-manager")  # Its garbage collector looks for new kinds only every 30 s.
    return sandbox


@pytest.fixture
def operator(sandbox, api, python, tmp_path):
    def start(ring, program, *arguments):
        api.merge(
            f"{API}/namespaces/{ring}/rings/{ring}", {"spec": {"leaseDurationSeconds": 5, "settleSeconds": 0}}
        )
        kubeconfig = sandbox.service_account_kubeconfig(ring, "operator")
        replicas = Replicas(api, python, tmp_path, ring, ring, kubeconfig, EXAMPLES / program, *arguments)
        replicas.start(2)
        return replicas

    return start


def custom(kind, name, **spec):
    return {"apiVersion": "example.com/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def readiness(value):
    """Return the Ready condition's status and reason, if it is about the current generation."""
    for each in value.get("status", {}).get("conditions", []):
        if each["observedGeneration"] == value["metadata"]["generation"]:
            return each["status"], each["reason"]
    return None


def encoded(**data):
    return {name: text and base64.b64encode(text.encode()).decode() for name, text in data.items()}


def test_the_shared_secret_operator(sandbox, api, operator):
    replicas = operator("shared-secrets", "shared_secret/shared_secret_operator.py")
    shared, source = f"{GROUP}/sharedsecrets", "/api/v1/namespaces/home/secrets/source"

    def secrets(namespace):
        return f"/api/v1/namespaces/{namespace}/secrets"

    def add_namespace(name, share="yes"):
        api.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": {"share": share}}})

    def expect(what, namespaces, data, *, but=(), type="Opaque"):
        wanted = {(space, name): (type, data) for space in namespaces for name in NAMES}
        wanted = {key: value for key, value in wanted.items() if key not in but}

        def copies():
            items = api.read("/api/v1/secrets", labelSelector="example.com/shared-secret")["items"]
            return {
                (each["metadata"]["namespace"], each["metadata"]["name"]): (each["type"], each.get("data"))
                for each in items
            }

        wait_for(lambda: copies() == wanted, what, interval=0.1)

    def expect_ready(name, status, reason):
        wait_for(
            lambda: readiness(api.read(f"{shared}/{name}")) == (status, reason), f"{name} to be {reason}"
        )

    for name, share in (("home", "no"), ("one", "yes"), ("two", "yes")):
        add_namespace(name, share)
    data = encoded(user="me", password="first")
    api.create(secrets("home"), {"metadata": {"name": "source"}, "data": data})
    foreign = api.create(secrets("two"), {"metadata": {"name": "a"}, "data": encoded(mine="yes")})
    spec = {"source": {"namespace": "home", "name": "source"}, "namespaceSelector": "share=yes"}
    for name in NAMES:
        api.create(shared, custom("SharedSecret", name, **spec))
    replicas.wait_until_balanced()
    expect("the first copies", ["one", "two"], data, but=[("two", "a")])
    expect_ready("a", "False", "NotCopied")
    expect_ready("b", "True", "Copied")

    replicas.start()
    add_namespace("three")
    replicas.wait_until_balanced()
    data = api.merge(source, {"data": encoded(user=None, password="second")})["data"]
    expect("a new namespace, and a removed key", ["one", "two", "three"], data, but=[("two", "a")])
    assert api.read(f"{secrets('two')}/a") == foreign
    assert api.delete(f"{secrets('two')}/a").ok
    api.merge(f"{secrets('one')}/b", {"data": encoded(password="edited", extra="key")})
    assert api.delete(f"{secrets('one')}/c").ok
    expect("a freed name, and damaged copies", ["one", "two", "three"], data)
    expect_ready("a", "True", "Copied")

    replicas.kill(replicas.busiest())
    data = api.merge(source, {"data": encoded(password="third")})["data"]
    api.merge("/api/v1/namespaces/two", {"metadata": {"labels": {"share": "no"}}})
    api.merge("/api/v1/namespaces/three", {"metadata": {"finalizers": ["example.com/keep-terminating"]}})
    assert api.delete("/api/v1/namespaces/three").ok
    expect("the changes made during a failover", ["one"], data)
    replicas.wait_until_reconciled(api.read(shared)["items"])
    for name in NAMES:
        expect_ready(name, "True", "Copied")

    assert api.delete(source).ok
    expect("the copies to go with their source", [], None)
    expect_ready("a", "False", "NoSource")
    replicas.stop(replicas.busiest())
    api.create(secrets("home"), {"metadata": {"name": "source"}, "data": data})
    expect("the source's return", ["one"], data)
    api.create(secrets("home"), {"metadata": {"name": "typed"}, "type": "example.com/other"})
    for name in NAMES:
        api.merge(f"{shared}/{name}", {"spec": {"source": {"name": "typed"}}})
    expect("a source of another type", ["one"], None, type="example.com/other")
    api.merge(f"{shared}/a", {"spec": {"namespaceSelector": "share in yes"}})
    expect_ready("a", "False", "InvalidSpec")

    assert api.delete(shared, params={"propagationPolicy": "Foreground"}).ok
    wait_for(lambda: not api.read(shared)["items"], "the SharedSecrets to go")
    expect("the copies to be collected", [], None)
    sandbox.kubectl("apply", f"--filename={EXAMPLES}/shared_secret/sample.yaml")
    expect_ready("greeting", "True", "Copied")
    assert api.read(f"{secrets('default')}/greeting")["data"] == encoded(text="hello")
    replicas.stop(*replicas.running)
    replicas.check_history()
    assert replicas.complaints() == []


def test_the_website_operator(sandbox, api, operator, tmp_path):
    records = tmp_path / "records"
    replicas = operator("websites", "website/website_operator.py", "--records", records, *TEAMS)
    sites = [(team, name) for team in TEAMS for name in NAMES[:3]]
    ready = {"conditions": [{"type": "Ready", "status": "True"}], "containerStatuses": None}

    def path(plural, team):
        return f"{GROUP}/namespaces/{team}/{plural}"

    def websites():
        return [each for team in TEAMS for each in api.read(path("websites", team))["items"]]

    def pods(selector="example.com/website"):
        return api.read("/api/v1/pods", labelSelector=selector)["items"]

    def set_status(pod, status):
        """The sandbox has no kubelet. A rollout may have deleted the pod."""
        url = "/api/v1/namespaces/{namespace}/pods/{name}/status".format(**pod["metadata"])
        reply = api.patch(
            url, json={"status": status}, headers={"Content-Type": "application/merge-patch+json"}
        )
        assert reply.status_code in (200, 404), reply.text

    def expect_all(status, reason):
        wanted = [(status, reason)] * len(sites)
        wait_for(lambda: list(map(readiness, websites())) == wanted, f"all to be {reason}", interval=0.1)

    def run_pods(image):
        def serving():
            found = pods()
            for pod in found:
                if not pod["status"].get("conditions"):
                    set_status(pod, ready)
            return [pod["spec"]["containers"][0]["image"] for pod in found] == [image] * len(sites)

        wait_for(serving, f"only pods of {image}", timeout=60, interval=0.2)
        expect_all("True", "Available")

    def expect_records():
        wanted = {f"{name}.{team}": f"{name}.example.com" for team, name in sites}
        wait_for(lambda: {file.name: file.read_text() for file in records.iterdir()} == wanted, "the records")

    def events(reason):
        found = api.read("/api/v1/events", fieldSelector=f"involvedObject.kind=Website,reason={reason}")[
            "items"
        ]
        return {(each["metadata"]["namespace"], each["involvedObject"]["name"]) for each in found}

    with Api(sandbox, kubeconfig=sandbox.service_account_kubeconfig("websites", "operator")) as account:
        assert account.get(f"{GROUP}/websites").status_code == 403
    for team, name in [*sites, ("default", "outside")]:
        api.create(
            path("websites", team), custom("Website", name, host=f"{name}.example.com", webServer="web")
        )
    replicas.wait_until_balanced()
    expect_all("False", "NoWebServer")
    wait_for(lambda: events("NoWebServer") == set(sites), "an Event about each Website")
    expect_records()

    replicas.start()
    for team in TEAMS:
        api.create(path("webservers", team), custom("WebServer", "web", image="first"))
    expect_all("False", "Progressing")
    run_pods("first")
    replicas.wait_until_balanced()

    # This changes nothing in the Deployment, so only the pod itself can wake the key.
    pod = pods("example.com/website=a")[0]
    crashing = {"name": "web", "image": "first", "imageID": "", "ready": False, "restartCount": 3}
    set_status(
        pod, {"containerStatuses": [crashing | {"state": {"waiting": {"reason": "CrashLoopBackOff"}}}]}
    )
    wait_for(lambda: events("PodFailing") == {("team-a", "a")}, "an Event about the pod")
    service = "/api/v1/namespaces/team-b/services/b"
    assert api.delete(service).ok
    wait_for(lambda: api.get(service).ok, "the Service to be made again")

    replicas.kill(replicas.busiest())
    for file in records.iterdir():
        file.unlink()
    for team in TEAMS:
        api.merge(f"{path('webservers', team)}/web", {"spec": {"image": "second"}})
    run_pods("second")
    expect_records()
    replicas.wait_until_reconciled(websites())
    assert [each["status"]["readyPods"] for each in websites()] == [1] * len(sites)

    replicas.stop(replicas.busiest())
    for team, propagation in zip(TEAMS, ("Foreground", "Background"), strict=True):
        assert api.delete(path("websites", team), params={"propagationPolicy": propagation}).ok
    wait_for(lambda: not websites() and not pods(), "the Websites and their pods to go", timeout=60)
    wait_for(lambda: events("Unregistered") == set(sites), "an Event about each removal")
    assert not list(records.iterdir())
    assert "status" not in api.read(f"{path('websites', 'default')}/outside")
    sandbox.kubectl("apply", f"--filename={EXAMPLES}/website/sample.yaml")
    wait_for(lambda: pods("example.com/website=shop"), "the sample's pod")
    replicas.stop(*replicas.running)
    replicas.check_history()
    assert replicas.complaints() == []
