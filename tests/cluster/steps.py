"""What an operator does, on a real kubelet. `make test-cluster` runs this, and `make test` does not.

Each step names the installation that it needs, so any of them can run alone. Controllers work throughout, and
conftest.py checks their whole history after each step.
"""

import re
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from tests.cluster import images, lost_node, pods, shell, volumes
from tests.cluster.installation import await_doctor, by_command, by_helm, by_the_release, small_by_helm
from tests.cluster.workload import DEPLOYMENT, NAMESPACE, RING
from tests.support import wait_for
from tests.support.helm import HelmError
from vnodeslice_tools import shipped
from vnodeslice_tools.fleet.records import now
from vnodeslice_tools.history import check
from vnodeslice_tools.installation.certificates import SecretStore


def eventually(condition, what):
    return wait_for(condition, what, timeout=300, interval=1)


def test_install_by_command_and_run_the_shipped_workload(installations):
    workload = installations.need(by_command)
    assert (len(pods.of("server")), len(pods.of("etcd"))) == (2, 3)
    assert len(set(workload.key_owners().values())) == 3
    await_doctor()
    running = pods.containers("server") | pods.containers("etcd")
    by_command()
    assert pods.containers("server") | pods.containers("etcd") == running


def test_rolling_update_of_the_workload(installations):
    workload = installations.need(by_command)
    old, began = set(workload.pods()), now()
    shell.kubectl("rollout", "restart", DEPLOYMENT, namespace=NAMESPACE)
    workload.await_rollout()
    assert not old & set(workload.pods())
    handoffs = [handoff for handoff in workload.verdict().handoffs if handoff.after.start > began]
    assert {handoff.after.key for handoff in handoffs} == set(workload.keys)
    print(f"The longest pause of a key was {max(handoff.pause for handoff in handoffs):.2f} s.")


def test_why_through_a_port_forward(installations):
    workload = installations.need(by_command)
    key, owner = next(iter(workload.key_owners().items()))
    command = ["kubectl", shell.ACCESS, f"--namespace={NAMESPACE}", "port-forward", owner, ":8080"]
    with subprocess.Popen(command, env=shell.environment(), stdout=subprocess.PIPE, text=True) as forward:
        try:
            address = re.search(r"Forwarding from (\S+)", forward.stdout.readline())[1]
            answer = shell.vnodeslice("why", RING, key, f"--namespace={NAMESPACE}", f"--address={address}")
        finally:
            forward.kill()
    assert (answer["address"], answer["healthError"]) == (address, None)
    assert answer["owner"].startswith(owner)
    assert answer["health"]["member"]["name"] == answer["owner"]


def test_rolling_etcd_to_its_own_image_and_new_addresses(installations):
    workload = installations.need(by_command)
    addresses, servers = pods.addresses("etcd"), pods.containers("server")
    with workload.undisturbed():
        shell.vnodeslice("install", f"--image={images.SERVER}", f"--etcd-image={images.ETCD}")
        await_doctor()
    assert pods.images("etcd") == {images.ETCD}
    assert not addresses & pods.addresses("etcd")
    assert pods.containers("server") == servers


@pytest.mark.parametrize("leaders", [False, True], ids=["followers", "leaders"])
def test_lost_node(installations, leaders):
    """The node has a server replica, an etcd member and a controller. The first two may be the leaders."""
    workload = installations.need(by_command)
    owners, members = workload.key_owners(), workload.members()
    controller = owners[workload.keys[0]]
    keys = {key for key, owner in owners.items() if owner == controller}
    lost = [
        next(pod for pod in pods.of("server").values() if pods.is_planner(pod) == leaders),
        next(pod for pod in pods.of("etcd").values() if pods.is_etcd_leader(pod) == leaders),
        workload.pods()[controller],
    ]

    def taken_over():
        return [work for work in workload.history() if work.start > lost_at and work.member != controller]

    with lost_node.silenced(lost):
        lost_at = now()
        eventually(lambda: keys <= {work.key for work in taken_over()}, "the failover")
        # Kubernetes takes up to 50 s to notice a lost node, and the others must get through all of that.
        eventually(lambda: now() > lost_at + 50, "the end of the node's grace period")
        (endpoints,) = shell.get("endpointslices", f"--selector=kubernetes.io/service-name={shipped.NAME}")
        assert [endpoint["conditions"]["ready"] for endpoint in endpoints["endpoints"]] == [True, True]
        works, paused = taken_over(), workload.paused_since(lost_at)
    failover = max(min(work.start for work in works if work.key == key) for key in keys) - lost_at
    lease = workload.ring()["spec"]["leaseDurationSeconds"]
    print(f"The lost controller's keys were at work after {failover:.1f} s, on a lease of {lease} s.")
    assert paused == {controller}
    workload.settle()
    assert {name for name, uid in workload.members().items() if members[name] != uid} == {controller}
    await_doctor()


def test_rotating_certificates(installations):
    workload = installations.need(by_command)
    running = pods.containers("server") | pods.containers("etcd")
    with workload.undisturbed():
        for authority in ("serving", "etcd"):
            old = pods.stored(authority)
            shell.vnodeslice("certs", "rotate", authority)
            assert pods.stored(authority) != old
        eventually(pods.use_the_stored_certificates, "the pods to load the new certificates")
        await_doctor()
    assert pods.containers("server") | pods.containers("etcd") == running


@pytest.mark.parametrize("authority", ["serving", "etcd"])
def test_rotating_a_ca(installations, authority):
    workload = installations.need(by_command)
    old = pods.stored(authority, "ca.crt")
    with workload.undisturbed():
        for step in ("trust", "switch", "retire"):
            assert (
                shell.vnodeslice("certs", "rotate", authority, "--ca", "--settle-seconds=0")["done"] == step
            )
            pods.await_rollouts()
            eventually(pods.use_the_stored_certificates, "the pods to load the new certificates")
        await_doctor()
    assert old not in pods.stored(authority, "ca.crt")


def test_replacing_an_etcd_member(installations):
    workload = installations.need(by_command)
    lost = f"{shipped.ETCD}-0"

    def identity():
        claims = [shell.get("pvc", f"{name}-{lost}")["spec"]["volumeName"] for name in ("data", "wal")]
        return {pods.etcd_status(lost)["header"]["member_id"], *claims}

    old = identity()
    volumes.provide()
    with workload.undisturbed():
        shell.follow_runbook("Replace a lost etcd member", LOST=lost)
        pods.await_rollouts()
        await_doctor()
    assert not old & identity()


def back_up_and_restore(workload):
    def label(value):
        shell.kubectl("label", "--overwrite", f"ring/{RING}", f"state={value}", namespace=NAMESPACE)

    label("backed-up")
    with workload.undisturbed():
        shell.follow_runbook("Back up")
    label("lost")
    etcd_images, members, highest, began = (
        pods.images("etcd"),
        workload.members(),
        max(workload.epochs()),
        now(),
    )
    shell.follow_runbook("Restore", LONGEST_LEASE=workload.ring()["spec"]["leaseDurationSeconds"])
    workload.settle()
    assert workload.ring()["metadata"]["labels"]["state"] == "backed-up"
    assert min(workload.epochs()) > highest
    assert workload.paused_since(began) == members.keys()
    assert not set(members.values()) & set(workload.members().values())
    assert pods.images("etcd") == etcd_images


def test_backup_and_restore(installations):
    back_up_and_restore(installations.need(by_command))
    await_doctor()


def await_removal(workload, began):
    """The pods and the APIService are gone, and so every controller has stopped working."""
    assert not shell.get("apiservices", f"--field-selector=metadata.name={shipped.API_SERVICE}")
    eventually(lambda: not shell.get("pods"), "the pods to end")
    eventually(lambda: workload.paused_since(began) == workload.pods().keys(), "the controllers to pause")


def test_uninstall(installations):
    workload = installations.need(by_command)
    uid, began = workload.ring()["metadata"]["uid"], now()
    shell.vnodeslice("uninstall")
    await_removal(workload, began)
    by_command()
    workload.settle()
    assert workload.ring()["metadata"]["uid"] == uid
    assert workload.verdict().findings == []

    installations.forget()
    began = now()
    shell.vnodeslice("uninstall", "--delete-data")
    await_removal(workload, began)
    eventually(lambda: not shell.get("persistentvolumeclaims,secrets"), "the data to be deleted")
    shell.kubectl("delete", "namespace", shipped.NAMESPACE, "--timeout=5m")


def test_upgrade_from_the_release(installations):
    workload = installations.need(by_the_release)
    assert pods.images("server") == pods.images("etcd") == {images.RELEASED_SERVER}
    with workload.undisturbed():
        by_command()
        await_doctor()
    assert pods.images("server") == pods.images("etcd") == {images.SERVER}
    old = set(workload.pods())
    workload.apply(images.CONTROLLER)
    assert not old & set(workload.pods())


def test_correcting_a_bad_image_by_command(installations):
    installations.clear()
    with pytest.raises(AssertionError, match="cannot pull the image") as error:
        shell.vnodeslice("install", f"--image={images.MISSING}", "--timeout=15")
    print(error.value)
    by_command()
    assert pods.images("etcd") == {images.SERVER}

    with pytest.raises(AssertionError, match="cannot pull the image"):
        shell.vnodeslice("install", f"--image={images.MISSING}", "--timeout=5")
    await_doctor(warnings={"pods", "renewal"})
    by_command()
    await_doctor()


def test_correcting_a_bad_image_by_helm(installations):
    installations.clear()
    with pytest.raises(HelmError, match="post-install"):
        by_helm("--timeout=15s", image=images.MISSING)
    assert "vnodeslice-register" not in shell.kubectl("get", "jobs")
    by_helm()
    assert pods.images("etcd") == {images.SERVER}
    await_doctor()


def test_helm_install_and_upgrade(installations):
    workload = installations.need(by_helm)
    await_doctor()
    etcd = pods.containers("etcd")
    with workload.undisturbed():
        by_helm(image=images.NEXT_SERVER)
    assert pods.images("server") == {images.NEXT_SERVER}
    assert pods.containers("etcd") == etcd


def test_helm_renewal_job(installations, cluster):
    workload = installations.need(by_helm)
    with workload.undisturbed():
        for authority in ("serving", "etcd"):
            store = SecretStore(cluster, shipped.NAMESPACE, authority)
            store.save(store.load().renewed(datetime.now(UTC) - timedelta(days=250)))
        eventually(pods.use_the_stored_certificates, "the pods to load the old certificates")
        shell.kubectl("create", "job", "renew-now", "--from=cronjob/vnodeslice-renewal")
        shell.kubectl("wait", "job/renew-now", "--for=condition=Complete", "--timeout=5m")
        assert shell.kubectl("logs", "job/renew-now") == "Issued: serving, etcd, etcd-client.\n"
        shell.kubectl("delete", "job/renew-now")
        eventually(pods.use_the_stored_certificates, "the pods to load the new certificates")
        await_doctor()


def test_helm_uninstall(installations):
    workload = installations.need(by_helm)
    installations.forget()
    began = now()
    shell.helm("uninstall", "vnodeslice")
    await_removal(workload, began)
    assert check(workload.history()).findings == []
    assert len(shell.get("persistentvolumeclaims")) == 6


def test_helm_small_profile(installations):
    installations.need(small_by_helm)
    assert (len(pods.of("server")), len(pods.of("etcd"))) == (1, 1)
    await_doctor(warnings={"pods"})


def test_helm_small_profile_restore_and_upgrade(installations):
    back_up_and_restore(installations.need(small_by_helm))
    small_by_helm(image=images.NEXT_SERVER)
    assert (len(pods.of("server")), pods.images("server")) == (1, {images.NEXT_SERVER})
    await_doctor(warnings={"pods"})
