"""Loses some pods as if their node had gone silent. They run on, and their endpoints stay ready."""

import contextlib

from tests.cluster import machine


@contextlib.contextmanager
def silenced(pods):
    addresses = ", ".join(pod["status"]["podIP"] for pod in pods)
    rules = f"""
        table bridge lost {{
            chain from {{ type filter hook prerouting priority -300; ip saddr {{ {addresses} }} drop; }}
            chain towards {{ type filter hook postrouting priority 0; ip daddr {{ {addresses} }} drop; }}
        }}
    """
    try:
        _signal_kubelet("STOP")
        machine.run("nft", "--file=-", stdin=rules)
        yield
    finally:
        restore()


def restore():
    machine.run("nft", "add table bridge lost; delete table bridge lost")
    _signal_kubelet("CONT")


def _signal_kubelet(name):
    machine.run("sh", "-c", f'kill -{name} "$(cat /var/lib/node/kubelet.pid)"')
