"""Real replicas of `vnodeslice-kopf run`, through joins, SIGTERM, kill -9 and an outage of kube-apiserver."""

import contextlib
import itertools
import json
import os
import signal
import socket
import threading
from collections import defaultdict
from pathlib import Path

import pytest
import requests

from tests.support import API, Api, wait_for
from vnodeslice._membership.deadline_guard import EXIT_OVERDUE
from vnodeslice_tools import history
from vnodeslice_tools.fleet.records import now
from vnodeslice_tools.fleet.replicas import Fleet

OPERATOR = Path(__file__).with_name("recorded_operator.py")
KINDS = ("create", "update", "resume", "delete", "field", "event", "timer", "daemon")
WITHOUT_THE_WAIT = """
from vnodeslice._membership.gate import Gate
from vnodeslice_kopf.__main__ import main
Gate.work_has_ended = lambda self, ownership: True
main()
"""


@pytest.fixture(scope="module")
def sandbox(new_module_sandbox):
    """Without the watch cache, a watch can replay all of the test's changes from etcd."""
    return new_module_sandbox(apiserver_args=["--watch-cache=false"])


class Run:
    def __init__(self, api, namespace, things, fleet):
        self.api, self.namespace, self.things, self.fleet = api, namespace, things, fleet
        self.base = f"{API}/namespaces/{namespace}"
        self.ports = {}

    def launch(self, identity, program=("-m", "vnodeslice_kopf"), **variables):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = self.ports[identity] = listener.getsockname()[1]
        flags = ["--ring", "web", "--ring-namespace", self.namespace, "--namespace", self.namespace]
        flags += ["--quiet", "--liveness", f"http://127.0.0.1:{port}/healthz"]
        variables |= {"POD_NAME": identity, "GROUP": self.things.group}
        return self.fleet.launch(identity, *program, "run", *flags, OPERATOR, **variables)

    def settle(self, *identities):
        def settled():
            slices = [each["status"] for each in self.api.read(f"{self.base}/virtualnodeslices")["items"]]
            members = self.api.read(f"{self.base}/members")["items"]
            names = {member["metadata"]["name"]: member["spec"]["identity"] for member in members}
            owners = {each["phase"] == "Active" and names.get(each["owner"]["name"]) for each in slices}
            assert set(identities) <= set(self.fleet.live), self.logs()
            return owners == set(identities)

        wait_for(settled, f"{identities} to own the ring", timeout=90, interval=0.2)

    def logs(self):
        return "\n".join(
            f"{name}: {each.log.read_text()[-3000:]}" for name, each in self.fleet.replicas.items()
        )

    def calls(self):
        """Return each finished call as its replica, handler, object, detail and time."""
        paths = self.fleet.directory.glob("*.calls")
        return [
            (path.stem, *json.loads(line)) for path in paths for line in path.read_text().split("\n")[:-1]
        ]

    def objects(self):
        return {each["metadata"]["name"]: each for each in self.api.read(self.things.path)["items"]}

    def daemons_run(self, names):
        """Whether each of these objects has both its daemons running, on a live replica."""
        running = defaultdict(int)
        for identity in self.fleet.live:
            for work in self.fleet.replicas[identity].records.history(float("inf")):
                running[work.key] += work.end == float("inf")
        return all(running[name] >= 2 for name in names)


@pytest.fixture
def run(api, namespace, things, sandbox, tmp_path):
    """The replicas have only a member's rights and those that kopf needs."""
    things.define()
    for rule in (
        "create role web --verb=list,watch,patch --resource=things.{0},things.{0}/status",
        "create rolebinding web --role=web --serviceaccount={1}:web",
    ):
        sandbox.kubectl(*rule.format(things.group, namespace).split(), "--namespace", namespace)
    kubeconfig = sandbox.service_account_kubeconfig(namespace, "web")
    sandbox.grant_member(namespace, "web")
    ring = {"apiVersion": "loadbalance.k8s.io/v1", "kind": "Ring", "metadata": {"name": "web"}}
    api.create(f"{API}/namespaces/{namespace}/rings", {**ring, "spec": {"slices": 32, "settleSeconds": 0}})
    with Fleet(tmp_path / "fleet", kubeconfig) as fleet:
        run = Run(api, namespace, things, fleet)
        yield run
        print(run.logs())


@contextlib.contextmanager
def changing(sandbox, things, names):
    stop = threading.Event()

    def change():
        with Api(sandbox) as api:
            for size, name in enumerate(itertools.cycle(names), 1):
                if stop.wait(0.1):
                    return
                api.merge(f"{things.path}/{name}", {"spec": {"size": size}})

    thread = threading.Thread(target=change)
    thread.start()
    try:
        yield
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()


def stripped_finalizers(api, things, since, count):
    """Replay all changes until so many objects are deleted, and return those that lost a finalizer before."""
    stripped, finalized, deleted = [], set(), set()
    while len(deleted) < count:
        # The API server drops a watch whose reader falls behind.
        with (
            contextlib.suppress(requests.exceptions.ChunkedEncodingError),
            api.watch(things.path, resourceVersion=since) as events,
        ):
            for event in events:
                assert event["type"] != "ERROR", event
                metadata = event["object"]["metadata"]
                since = metadata["resourceVersion"]
                if event["type"] == "DELETED":
                    deleted.add(metadata["name"])
                elif metadata.get("finalizers"):
                    finalized.add(metadata["name"])
                elif metadata["name"] in finalized:
                    stripped.append(metadata["name"])
                if len(deleted) == count:
                    break
    return stripped


@pytest.mark.timeout(480)
def test_no_object_is_handled_twice_at_once_or_forgotten(run, sandbox, things):
    names, fleet = [f"thing-{number:03}" for number in range(200)], run.fleet
    things.create(*names, size=0)
    created = run.api.read(things.path)["metadata"]["resourceVersion"]
    run.launch("a")
    run.settle("a")
    with changing(sandbox, things, names):
        run.launch("b")
        run.launch("c")
        run.settle("a", "b", "c")
        run.launch("d")
        assert fleet.replicas["a"].terminate() == 0
        run.settle("b", "c", "d")
        fleet.replicas["b"].kill()
        run.launch("e")
        run.settle("c", "d", "e")
        wait_for(lambda: run.daemons_run(names), "the daemons after the kill", timeout=60, interval=0.5)

        outage_began, apiserver = now(), sandbox.process("kube-apiserver").pid
        os.kill(apiserver, signal.SIGSTOP)
        try:
            stopped = "every daemon to stop"
            wait_for(lambda: not any(w.end > now() for w in running_work(fleet)), stopped, interval=0.5)
        finally:
            os.kill(apiserver, signal.SIGCONT)
        outage_ended = now()
        wait_for(lambda: run.daemons_run(names), "the daemons after the outage", timeout=90, interval=0.5)
        # On a starved machine, hundreds of holds may not end by the deadline. That replica rightly exits.
        for identity in {"c", "d", "e"} - set(fleet.live):
            assert fleet.replicas[identity].process.returncode == EXIT_OVERDUE, run.logs()
        run.settle(*fleet.live)

    generations = {name: each["metadata"]["generation"] for name, each in run.objects().items()}
    settled = history.Settled(generations, dict.fromkeys(names, "some replica"), {})
    wait_for(
        lambda: not history.check(fleet.history(), settled=settled).of(history.Kind.UNRECONCILED),
        "the last changes to be handled",
        timeout=60,
        interval=0.5,
    )
    for identity in fleet.live:
        probe = requests.get(f"http://127.0.0.1:{run.ports[identity]}/healthz", timeout=30)
        assert probe.json() == {"indexed": [200, 200]}
    deleted_at = now()
    run.api.delete(things.path)
    assert not stripped_finalizers(run.api, things, created, len(names))

    verdict = history.check(fleet.history(), settled=settled)
    assert not verdict.findings, "\n".join(map(str, verdict.findings[:10]))
    assert len(verdict.handoffs) > len(names)
    calls = run.calls()
    assert {handler for _, handler, *_ in calls} == {
        *(f"{kind}_{style}" for kind in KINDS for style in ("plain", "async")),
        *("startup", "cleanup"),
    }
    assert sorted(replica for replica, handler, *_ in calls if handler == "startup") == list("abcde")
    assert max((call for call in calls if call[0] == "a"), key=lambda call: call[-1])[1] == "cleanup"

    finished = defaultdict(list)
    for replica, handler, name, detail, time in sorted(calls, key=lambda call: call[-1]):
        kind = handler.split("_")[0]
        assert time > deleted_at or (kind != "delete" and detail != "DELETED")
        if kind in ("create", "delete", "update", "field"):
            finished[handler, name, detail if kind in ("update", "field") else None].append((replica, time))
    for handler in ("create_plain", "create_async", "delete_plain", "delete_async"):
        assert all(finished[handler, name, None] for name in names)
    # A handler runs again only if the kill or the outage kept its patch from landing.
    for call, runs in finished.items():
        for replica, time in runs[:-1]:
            killed = replica == "b" and time > fleet.replicas["b"].exited_at - 5
            assert killed or outage_began - 5 < time < outage_ended, (call, runs)


def running_work(fleet):
    return (work for name in fleet.live for work in fleet.replicas[name].records.history(float("inf")))


def test_without_the_wait_for_running_work_the_checker_finds_overlaps(run, things):
    names = [f"thing-{number}" for number in range(20)]
    things.create(*names, size=0)
    for identities in ("a", "ab"):
        run.launch(identities[-1], ("-c", WITHOUT_THE_WAIT), DAEMON_STOP_SECONDS="4")
        run.settle(*identities)
        wait_for(lambda: run.daemons_run(names), "the daemons")
    run.fleet.replicas["a"].process.terminate()
    wait_for(lambda: history.check(run.fleet.history()).of(history.Kind.OVERLAP), "an overlap")


def test_the_guides_embedded_operator_works_and_stops_on_sigterm(api, sandbox, python, tmp_path):
    guide = (Path(__file__).parents[3] / "docs/guides/kopf.md").read_text()
    (tmp_path / "embedded.py").write_text(guide.partition("```python\n")[2].partition("```")[0])
    replica = python(sandbox.kubeconfig, tmp_path / "embedded.py")
    path = "/api/v1/namespaces/default/configmaps"
    api.create(path, {"metadata": {"name": "hello"}})
    wait_for(lambda: "annotations" in api.read(f"{path}/hello")["metadata"], "kopf's annotation", timeout=60)
    assert list(api.read(f"{path}/hello")["metadata"]["annotations"]) == [
        "kopf.zalando.org/last-handled-configuration"
    ]
    replica.terminate()
    assert replica.wait(60) == 0
