"""Tests a full etcd, a restore, a lost etcd member and a newer storage format, under running controllers.

The tests share one installation, and the last two leave it broken.
"""

import json
from dataclasses import replace
from datetime import timedelta

import pytest

from tests.integration.operations import runbook
from tests.integration.operations.doctor_client import wait_for_result
from tests.support import API, Api, wait_for
from tests.support.commands import run
from vnodeslice_tools.demo.fleet import DemoFleet
from vnodeslice_tools.demo.replica import RING
from vnodeslice_tools.doctor import rings
from vnodeslice_tools.doctor.collector import collect_facts
from vnodeslice_tools.fleet.records import now

LEASE_SECONDS = 6
OURS = f"{API}/namespaces/operated"


@pytest.fixture(scope="module")
def sandbox(new_module_sandbox):
    return new_module_sandbox(replicas=2, etcd_members=3, etcd_args=[f"--quota-backend-bytes={8 << 20}"])


@pytest.fixture(scope="module")
def fleet(sandbox):
    spec = {"slices": 12, "leaseDurationSeconds": LEASE_SECONDS, "settleSeconds": 0}
    with DemoFleet(sandbox, "operated", objects=24, ring_spec=spec) as fleet:
        fleet.start("a")
        fleet.start("b")
        fleet.settle()
        yield fleet


def registrations(api):
    members = api.read(f"{OURS}/members", fieldSelector=f"spec.ring={RING}")["items"]
    return {member["metadata"]["uid"] for member in members}


def epochs(fleet):
    return [vslice["status"]["epoch"] for vslice in fleet.slices()]


def fill(sandbox):
    """Fill etcd with old revisions, as happens in production."""
    for _ in range(100):
        refusal = sandbox.etcdctl("etcd-0", "put", "filler", input="x" * 700_000, check=False).stderr
        if "database space exceeded" in refusal:
            return
    raise AssertionError("etcd never filled")


def start_a_move(api):
    """Start a move that never finishes, in a separate ring whose members never report."""
    spec = {"slices": 2, "leaseDurationSeconds": 3600, "warmTimeoutSeconds": 600, "settleSeconds": 0}
    api.create(f"{OURS}/rings", {"metadata": {"name": "moving"}, "spec": spec})

    def join(name):
        api.create(
            f"{OURS}/members", {"metadata": {"name": name}, "spec": {"ring": "moving", "identity": name}}
        )

    join("first")
    wait_for(lambda: api.read(f"{OURS}/rings/moving")["status"]["activeSlices"] == 2, "the grants")
    join("second")
    wait_for(lambda: api.read(f"{OURS}/rings/moving")["status"]["movingSlices"], "a move")


def test_owners_keep_working_while_etcd_is_full_and_the_runbook_recovers_it(sandbox, fleet, api, tmp_path):
    start_a_move(api)
    members, tokens = registrations(api), epochs(fleet)
    fill(sandbox)
    full_at = now()
    fleet.start("late")

    for refusal in (
        api.post(f"{OURS}/rings", json={"metadata": {"name": "new"}}),
        api.post(
            f"{OURS}/members", json={"metadata": {"name": "m"}, "spec": {"ring": RING, "identity": "m"}}
        ),
        api.delete(f"{OURS}/rings/{RING}"),
    ):
        assert refusal.status_code == 500
        assert "out of space (NOSPACE)" in refusal.json()["message"]
    assert "deletionTimestamp" not in api.read(f"{OURS}/rings/{RING}")["metadata"]

    # One of the two replicas is the planner, and no new planner can be elected while etcd is full.
    for server in ("server-0", "server-1"):
        sandbox.restart(server)
        with Api(sandbox, server) as direct:
            assert direct.get("/readyz").text == "ok"
    report = wait_for_result(sandbox.kubeconfig, "etcd-alarms", "failed", "NOSPACE")
    assert report["request"][0]["status"] == "ok"
    assert report["etcd-space"][0]["status"] in ("warning", "failed")
    facts = collect_facts(sandbox.kubeconfig, None, None, 30)
    assert not any("stuck moves" in result.message for result in rings.stuck(facts))
    later = replace(facts, now=facts.now + timedelta(seconds=610))
    assert [f.status for f in rings.stuck(later) if "operated/moving has stuck moves" in f.message] == [
        "failed"
    ]

    def keys_reconciled_a_lease_later():
        return {
            work.key for work in fleet.history() if work.finished and work.start > full_at + LEASE_SECONDS
        }

    wait_for(lambda: keys_reconciled_a_lease_later() == set(fleet.keys), "work on every key", interval=0.5)
    wait_for(
        lambda: "NOSPACE" in (fleet.directory / "late.log").read_text(),
        "the new replica to log why it cannot join",
    )
    assert (registrations(api), epochs(fleet)) == (members, tokens)
    assert sandbox.log("server-1").read_text().rpartition("serving on")[2].count("NOSPACE") <= 2, (
        "the error floods the log"
    )

    with api.watch(f"{OURS}/rings", fieldSelector=f"metadata.name={RING}", timeoutSeconds=100) as events:
        assert next(events)["type"] == "ADDED"
        runbook.run_steps("etcd is out of space", sandbox, tmp_path)
        assert any(event["object"]["status"]["members"] == 3 for event in events)
    fleet.settle()
    assert not fleet.verdict().findings
    api.create(f"{OURS}/rings", {"metadata": {"name": "new"}})
    wait_for_result(sandbox.kubeconfig, "etcd-alarms", "ok")


def test_a_restore_reuses_no_token_and_running_controllers_recover(sandbox, fleet, api, tmp_path):
    first = f"{OURS}/virtualnodeslices/{RING}-00000"
    api.merge(first, {"spec": {"pinnedTo": "absent"}})
    runbook.run_steps("Back up", sandbox, tmp_path)
    backed_up = json.loads(
        sandbox.etcdctl("etcd-0", "snapshot", "status", str(tmp_path / "backup.db"), "-wjson").stdout
    )

    # After this, members that are in the backup own slices that the backup assigns to another member.
    fleet.terminate("a")
    fleet.start("c")
    fleet.settle()
    api.create(f"{OURS}/rings", {"metadata": {"name": "lost"}})
    members, highest = registrations(api), max(work.token for work in fleet.history())
    assert highest > backed_up["revision"] + 1, "a plain restore would issue this token again"

    runbook.run_steps("Restore", sandbox, tmp_path, LONGEST_LEASE=LEASE_SECONDS)
    wait_for(
        lambda: min(epochs(fleet)) > highest, "every slice to be granted again", timeout=60, interval=0.3
    )
    fleet.settle()
    assert not fleet.verdict().findings
    assert not members & registrations(api)
    assert api.read(first)["spec"]["pinnedTo"] == "absent"
    assert api.get(f"{OURS}/rings/lost").status_code == 404
    with api.watch(f"{OURS}/rings", resourceVersion=highest) as events:
        assert next(events)["object"]["code"] == 410


def test_a_lost_etcd_member_is_replaced_and_no_slice_moves(sandbox, fleet, api, tmp_path):
    def ids():
        listed = json.loads(sandbox.etcdctl("etcd-1", "member", "list", "-wjson").stdout)["members"]
        return {member["name"]: member["ID"] for member in listed}

    def is_leader(name):
        (answer,) = json.loads(sandbox.etcdctl(name, "endpoint", "status", "-wjson").stdout)
        return answer["Status"]["leader"] == answer["Status"]["header"]["member_id"]

    before, members, tokens = ids(), registrations(api), epochs(fleet)
    # Lose a follower, because an etcd election could take longer than this ring's short lease.
    lost = next(name for name in before if not is_leader(name))
    sandbox.stop(lost, grace_seconds=0)
    for wrong, refusal in (("etcd-9", "LOST must be one of"), (min(before.keys() - {lost}), "unhealthy")):
        with pytest.raises(AssertionError, match=refusal):
            runbook.run_steps("Replace a lost etcd member", sandbox, tmp_path, LOST=wrong)
    runbook.run_steps("Replace a lost etcd member", sandbox, tmp_path, LOST=lost)

    after = ids()
    assert after.keys() == before.keys()
    assert [name for name in before if before[name] != after[name]] == [lost]
    assert sandbox.etcdctl(lost, "get", "/vnodeslice/format", "--consistency=s").stdout
    fleet.work()
    assert (registrations(api), epochs(fleet)) == (members, tokens)
    assert not fleet.verdict().findings


def test_the_doctor_names_an_unreachable_etcd_member(sandbox):
    sandbox.stop("etcd-2", grace_seconds=0)
    wait_for_result(sandbox.kubeconfig, "etcd-members", "warning", f":{sandbox.process('etcd-2').port}")


def test_serve_refuses_data_of_a_newer_format_at_its_start_and_later(sandbox):
    refusal = (
        "error: etcd holds data of storage format '2', but this release knows only format 1; run the newer"
    )
    servers = runbook.named(sandbox, "server-")
    sandbox.etcdctl("etcd-0", "put", "/vnodeslice/format", "2")
    wait_for(lambda: not any(map(sandbox.running, servers)), "the running replicas to exit")
    for server in servers:
        log = sandbox.log(server).read_text()
        assert refusal in log
        assert "Traceback" not in log

    result = run("serve", *runbook.command_line(sandbox, "server-0")[3:], timeout=60)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(refusal)
    assert sandbox.etcdctl("etcd-0", "get", "/vnodeslice/format", "--print-value-only").stdout == "2\n"
