"""A mistake in the setup is reported at start-up, with its remedy and without a traceback."""

import signal
import socket
import subprocess

import pytest

from tests.support import wait_for, wait_for_async
from tests.support.proxy import answer
from vnodeslice import ConfigurationError, Resource

PROGRAM = """
import sys, vnodeslice
vnodeslice.Controller(ring="web", namespace=sys.argv[1], resource="v1/configmaps", reconcile=print).run()
"""


async def test_a_missing_apiservice_is_reported(env, proxy):
    proxy.inject("loadbalance.k8s.io", answer(404))
    with pytest.raises(ConfigurationError, match=r"no APIService.*vnodeslice install"):
        await env.start(print, kubeconfig=proxy.kubeconfig)


async def test_an_unavailable_server_is_waited_for(env, proxy, caplog):
    env.create_ring()
    proxy.inject("loadbalance.k8s.io", answer(503), times=1)
    assert (await env.start(print, kubeconfig=proxy.kubeconfig)).member.name
    assert "APIService is unavailable" in caplog.text


@pytest.mark.parametrize(
    ("refused", "code"), [("loadbalance.k8s.io", 403), ("loadbalance.k8s.io", 404), ("configmaps", 403)]
)
async def test_a_403_or_404_is_retried_while_kube_apiserver_is_not_ready(env, proxy, refused, code):
    env.create_ring()
    proxy.inject("readyz", answer(403), times=1)
    unready = proxy.inject("readyz", answer(500), times=1)
    rule = proxy.inject(refused, answer(code), when=lambda _: not unready["hits"])
    assert (await env.start(print, kubeconfig=proxy.kubeconfig)).member.name
    assert rule["hits"]


def test_a_missing_ring_is_waited_for_and_the_logged_command_creates_it(sandbox, namespace, python):
    process = python(sandbox.kubeconfig, "-c", PROGRAM, namespace)
    wait_for(lambda: f"Waiting for the Ring {namespace}/web" in process.output(), "the message", timeout=60)
    command = process.output().split("create it: ")[1].splitlines()[0]
    environment = {"PATH": str(sandbox.directory / "bin"), "KUBECONFIG": str(sandbox.kubeconfig)}
    subprocess.run(["/bin/sh", "-c", command], env=environment, cwd=sandbox.directory, check=True)
    wait_for(lambda: "Joined the ring" in process.output(), "it to join")
    process.send_signal(signal.SIGINT)
    assert process.wait(40) == 0
    assert "Traceback" not in process.output()


def test_missing_rbac_permissions_are_reported(sandbox, namespace, python):
    process = python(sandbox.service_account_kubeconfig(namespace, "app"), "-c", PROGRAM, namespace)
    assert process.wait(60) == 1
    (line,) = process.output().splitlines()
    assert "too little RBAC" in line
    assert "create on heartbeats" in line
    assert "--clusterrole vnodeslice-member" in line


async def test_the_member_role_is_enough_to_join_but_not_to_watch_or_create_rings(env, sandbox):
    kubeconfig = sandbox.service_account_kubeconfig(env.namespace, "app")
    sandbox.grant_member(env.namespace, "app")
    with pytest.raises(ConfigurationError, match="verb create on rings"):
        await env.join(env.member(kubeconfig=kubeconfig, create_ring=True))
    env.create_ring()
    with pytest.raises(ConfigurationError, match=r"lacks list, watch on configmaps.*Role.*on secrets"):
        await env.start(print, owns=["v1/secrets"], kubeconfig=kubeconfig)
    assert not env.api.read(f"{env.base}/members")["items"]
    member = await env.join(env.member(kubeconfig=kubeconfig))
    await wait_for_async(lambda: member.owns("any/key"), "ownership")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resource": "v1/configmap"}, "Did you mean v1/configmaps"),
        ({"resource": "v1/deployments"}, "If it has a group"),
        ({"owns": ["example.org/v1/things"]}, "CustomResourceDefinition"),
        ({"resource": "v1/bindings"}, "cannot be listed and watched"),
        ({"resource": Resource("v1/configmaps", label_selector="a in b")}, "selector for v1/configmaps"),
        ({"resource": Resource("v1/configmaps", field_selector="data.x=y")}, "selector.*data.x"),
        ({"owns": ["v1/nodes"]}, "cannot own the cluster-scoped"),
        ({"owns": [Resource("v1/secrets", key=str)]}, "sharded by UID"),
        ({"kubeconfig": "/no/such/file"}, "cannot read /no/such/file"),
        ({"context": "other"}, "no context 'other'"),
    ],
)
async def test_the_error_for_an_option_that_the_cluster_rejects_gives_the_cause(env, options, message):
    env.create_ring(slices=1, shardBy="UID")
    with pytest.raises(ConfigurationError, match=message):
        await env.controller(print, **options).serve()


async def test_a_health_port_that_is_in_use_is_reported(env):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        member = env.member(health_port=taken.getsockname()[1], health_host="127.0.0.1")
        with pytest.raises(ConfigurationError, match="cannot listen on health_port"):
            await env.join(member)
