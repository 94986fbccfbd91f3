"""Reads the state of the installation's pods, from the API and from the pods themselves."""

import base64
import json
import socket
import ssl

import urllib3

from tests.cluster import machine, shell
from tests.support.scrape import Scrape
from vnodeslice_tools import shipped
from vnodeslice_tools.cluster import Cluster, wait_until
from vnodeslice_tools.installation import live

_SERVER_NAME = f"{shipped.NAME}.{shipped.NAMESPACE}.svc"


def of(component):
    """Return the pods of `server` or `etcd` by name, without those that are being deleted."""
    pods = shell.get("pods", f"--selector=app.kubernetes.io/component={component}")
    return {pod["metadata"]["name"]: pod for pod in pods if "deletionTimestamp" not in pod["metadata"]}


def containers(component):
    """Return the ids of the running containers, which change with any restart."""
    return {pod["status"]["containerStatuses"][0]["containerID"] for pod in of(component).values()}


def addresses(component):
    return {pod["status"]["podIP"] for pod in of(component).values()}


def images(component):
    return {pod["spec"]["containers"][0]["image"] for pod in of(component).values()}


def await_rollouts():
    """Unlike `kubectl rollout status`, this also waits for the minReadySeconds of etcd's last pod."""
    with Cluster(machine.KUBECONFIG) as cluster:
        wait_until(lambda: live.unfinished_rollout(cluster, shipped.NAMESPACE), "the pods", 600)


def stored(secret, key="tls.crt"):
    return base64.b64decode(shell.get("secret", f"vnodeslice-{secret}")["data"][key]).decode()


def use_the_stored_certificates():
    """Return whether every pod has the certificates that are in the Secrets now."""
    mounted = "/var/run/vnodeslice/etcd-client/tls.crt"
    return (
        {_presented(address, shipped.PORT) for address in addresses("server")} == {stored("serving")}
        and {_presented(address, 2379) for address in addresses("etcd")} == {stored("etcd")}
        and {shell.kubectl("exec", pod, "--", "cat", mounted) for pod in of("server")}
        == {stored("etcd-client")}
    )


def _presented(address, port):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with context.wrap_socket(
        socket.create_connection((address, port), 30), server_hostname="localhost"
    ) as tls:
        return ssl.DER_cert_to_PEM_cert(tls.getpeercert(binary_form=True))


def is_planner(pod):
    administrator = machine.KUBECONFIG.parent / "pki/apiserver-kubelet-client"
    with urllib3.HTTPSConnectionPool(
        pod["status"]["podIP"],
        shipped.PORT,
        server_hostname=_SERVER_NAME,
        ca_cert_data=stored("serving", "ca.crt"),
        cert_file=administrator.with_suffix(".crt"),
        key_file=administrator.with_suffix(".key"),
        timeout=30,
    ) as pool:
        reply = pool.request("GET", "/metrics")
    assert reply.status == 200, reply.data
    return bool(Scrape(reply.data.decode()).sum("vnodeslice_planner"))


def etcd_status(name):
    (reply,) = json.loads(shell.with_runbook_functions(f"ctl {name} endpoint status --write-out=json"))
    return reply["Status"]


def is_etcd_leader(pod):
    status = etcd_status(pod["metadata"]["name"])
    return status["leader"] == status["header"]["member_id"]
