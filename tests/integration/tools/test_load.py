"""Runs `vnodeslice load` on real control planes. No objective here depends on the machine's speed."""

import json
import os
import signal
import subprocess

import pytest

from tests.support import API, wait_for
from tests.support.commands import COMMAND, run

TIMES = ("call", "list", "watch", "startup", "handoff", "failover", "recovery")
UNTIMED = f"objectives: {json.dumps(dict.fromkeys(TIMES, 'any'))}\n"


@pytest.fixture
def arguments(tmp_path):
    def arguments(scenario, *more):
        (tmp_path / "plan.yaml").write_text(scenario)
        return ["load", str(tmp_path / "plan.yaml"), f"--results={tmp_path / 'out'}", *map(str, more)]

    return arguments


def saved(tmp_path):
    (file,) = tmp_path.glob("out/*/results.json")
    return json.loads(file.read_text())


def test_a_run_on_an_existing_cluster_measures_everything_and_deletes_only_its_objects(
    sandbox, api, namespace, arguments, tmp_path
):
    rings, config_maps = f"{API}/namespaces/{namespace}/rings", f"/api/v1/namespaces/{namespace}/configmaps"
    api.create(rings, {"metadata": {"name": "load-0"}, "spec": {"slices": 1}})
    api.create(config_maps, {"metadata": {"name": "load-0"}})
    scenario = """phases:
    - {slices: 12, members: 3, lease: 4, settle: 0, objects: 10, changes: 4, watchers: 3, lists: 1,
       churn: 0.5, crashes: 0.5, hold: 2}
    """
    result = run(
        *arguments(UNTIMED + scenario, "--kubeconfig", sandbox.kubeconfig, "-n", namespace, "-o", "json")
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads(result.stdout) == saved(tmp_path)
    (phase,) = saved(tmp_path)["phases"]
    assert [name for name, each in phase["indicators"].items() if each["value"] is None] == ["recovery"]
    offered = {"startup": 5, "patch rings": 4, "patch configmaps": 8, "list virtualnodeslices": 2}
    assert {name: phase["distributions"][name]["count"] for name in offered} == offered
    assert "vnodeslice_requests_total" in next(tmp_path.glob("out/*/*.prom")).read_text()
    for path in (rings, config_maps):
        assert [each["metadata"]["name"] for each in api.read(path)["items"]] == ["load-0"]


def test_a_direct_run_restarts_a_replica_and_fails_on_a_missed_objective(arguments, tmp_path):
    scenario = """route: direct\nphases:
    - {name: restart, slices: 8, members: 4, lease: 20, settle: 0, restart: kill, hold: 1}
    - {name: impossible, hold: 0.4, objectives: {call: 0.001ms}}
    """
    result = run(*arguments(UNTIMED + scenario))
    assert result.returncode == 1
    assert "restart: met" in result.stdout and "impossible: MISSED call" in result.stdout, result.stdout
    record = saved(tmp_path)
    assert (record["complete"], record["passed"]) == (True, False)
    assert record["phases"][0]["processes"]["server-1"]["peakBytes"] > 10**7
    assert next(tmp_path.glob("out/*/replicas.log")).read_text().count("serving on") == 3


def test_a_freeze_costs_every_lease_and_newcomers_join_during_the_hold(arguments, tmp_path):
    scenario = """replicas: 1\nphases:
    - {slices: 6, members: 3, lease: 2, settle: 0, hold: 0.4, objectives: {leasesLost: any}}
    - {freeze: replicas, newcomers: 9, joinRate: 0.7, hold: 3, objectives: {leasesLost: any}}
    """
    result = run(*arguments(UNTIMED + scenario))
    assert result.returncode == 0, result.stdout + result.stderr
    before, frozen = (each["indicators"] for each in saved(tmp_path)["phases"])
    assert (before["recovery"]["samples"], frozen["recovery"]["samples"]) == (0, 1)
    assert frozen["leasesLost"]["value"] >= 3
    assert "Of 5 members" in result.stdout


def test_a_raised_phase_stops_at_its_first_miss_which_does_not_fail_the_run(arguments, tmp_path):
    scenario = """replicas: 1\nphases:
    - {slices: 8, members: 2, settle: 0, gets: 0, hold: 0.4, objectives: {watch: 0.001ms, list: 60s},
       raise: {writes: [0, 5, 10]}}
    """
    result = run(*arguments(UNTIMED + scenario))
    assert result.returncode == 0, result.stdout + result.stderr
    phases = saved(tmp_path)["phases"]
    assert [(each["state"]["writes"], each["indicators"]["watch"]["samples"]) for each in phases] == [
        (0, 0),
        (5, 2),
    ]
    assert phases[0]["distributions"]["startup"]["count"] == 2


def test_a_server_stall_delays_every_request_that_was_due_and_loses_the_leases(
    arguments, new_sandbox, tmp_path
):
    sandbox = new_sandbox()
    scenario = "phases: [{slices: 2, members: 2, lease: 2, settle: 0, gets: 20, hold: 3}]"
    command = [*COMMAND, *arguments(UNTIMED + scenario, "--kubeconfig", sandbox.kubeconfig)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as load:
        assert any("holding" in line for line in load.stderr)
        os.kill(sandbox.process("server-0").pid, signal.SIGSTOP)
        try:
            assert any("settling" in line for line in load.stderr)
            wait_for(
                lambda: "found 0" in sandbox.etcdctl("etcd-0", "lease", "list").stdout, "all leases to end"
            )
        finally:
            os.kill(sandbox.process("server-0").pid, signal.SIGCONT)
        assert "MISSED leasesLost" in load.communicate()[0]
    (phase,) = saved(tmp_path)["phases"]
    # A closed-loop generator, which waits for each response, would have seen only one slow request.
    assert phase["distributions"]["get rings"]["median"] > 0.5
    assert (phase["indicators"]["leasesLost"]["value"], phase["settled"], load.returncode) == (2, True, 1)


def test_a_server_that_fails_while_members_join_is_a_miss_and_not_an_error(arguments, new_sandbox, tmp_path):
    sandbox = new_sandbox()
    scenario = "phases: [{slices: 50, settle: 0, joinRate: 2, hold: 0.4, raise: {members: [50]}}]"
    command = [*COMMAND, *arguments(UNTIMED + scenario, "--kubeconfig", sandbox.kubeconfig)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as load:
        assert any("joining" in line for line in load.stderr)
        sandbox.stop("server-0", grace_seconds=0)
        assert "unsettled" in load.stdout.readline()
        load.kill()
    assert [phase["settled"] for phase in saved(tmp_path)["phases"]] == [False]


def test_a_missing_permission_ends_the_run_with_the_servers_reason(sandbox, namespace, arguments):
    kubeconfig = sandbox.service_account_kubeconfig(namespace, "nobody")
    result = run(*arguments("phases: [{}]", "--kubeconfig", kubeconfig))
    assert result.returncode == 1
    assert "cannot list" in result.stderr, result.stderr
