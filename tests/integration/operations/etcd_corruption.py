"""Run by `make test-corruption`. It needs etcd 3.5, so this file's name keeps it out of `make test`."""

from tests.integration.operations import runbook
from tests.integration.operations.doctor_client import wait_for_result
from tests.support import wait_for


def test_a_damaged_member_raises_the_alarm_and_the_doctor_reports_it(new_sandbox):
    flag = "--experimental-corrupt-check-time"
    sandbox = new_sandbox(replicas=1, etcd_members=3, etcd_args=[f"{flag}=2s"])
    assert f"{flag}=15m" in runbook.command_line(sandbox, "etcd-2")
    sandbox.etcdctl("etcd-2", "put", "marker", "as-it-was-written")
    wait_for_result(sandbox.kubeconfig, "etcd-alarms", "ok")

    sandbox.stop("etcd-2")
    database = sandbox.directory / "data" / "etcd-2" / "member" / "snap" / "db"
    assert b"as-it-was-written" in database.read_bytes()
    database.write_bytes(database.read_bytes().replace(b"as-it-was-written", b"as-the-disk-gives"))
    sandbox.restart("etcd-2", wait=False)

    wait_for(
        lambda: "CORRUPT" in sandbox.etcdctl("etcd-0", "alarm", "list", check=False).stdout, "the alarm", 60
    )
    wait_for_result(sandbox.kubeconfig, "etcd-alarms", "failed", "CORRUPT")
