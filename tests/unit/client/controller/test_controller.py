"""The validation of arguments, and the cost of importing the library."""

import asyncio
import subprocess
import sys

import pytest

from vnodeslice import Controller, Member, Requeue, Resource


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ring": "Web"}, "ring must be"),
        ({"ring": "w" * 58}, "1 to 57"),
        ({"ring": None}, "needs ring="),
        ({"namespace": "a/b"}, "namespace must be"),
        ({"identity": "a\nb"}, "identity must be"),
        ({"resource": "configmaps"}, "version/plural"),
        ({"resource": "v1/ConfigMap"}, "version/plural"),
        ({"resource": Resource("v1/pods", key=str)}, "its own key"),
        ({"owns": "v1/secrets"}, "owns must be a list"),
        ({"reconcile": None}, "reconcile must be a function"),
        ({"reconcile": lambda name, spec: None}, r"called as reconcile\(request\)"),
        ({"reconcile": lambda request: (yield)}, "must not yield"),
        ({"predicate": lambda new: True}, r"called as predicate\(old, new\)"),
        ({"predicate": asyncio.sleep}, "must be a plain function"),
        ({"owns": None}, "owns must be a list"),
        ({"resource": "apps/deployments"}, "group/version/plural"),
        ({"resource": "core/v1/pods"}, "as in 'v1/configmaps'"),
        ({"resource": "v1/pods/status"}, "version/plural"),
        ({"create_ring": "false"}, "create_ring must be True or False"),
        ({"kubeconfig": {"users": []}}, "kubeconfig must be the path"),
        ({"workers": 0}, "workers must be"),
        ({"workers": "8"}, "workers must be an integer"),
        ({"resync": float("nan")}, "resync must be"),
        ({"health_port": 70_000}, "health_port must be"),
        ({"weight": -1}, "weight must be"),
        ({"worker": 3}, "argument 'worker'"),
        ({"member": Member("web")}, "ring= belongs to the shared Member"),
    ],
)
def test_the_error_names_the_invalid_argument(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Controller(**{"ring": "web", "resource": "v1/configmaps", "reconcile": print, **options})


def test_an_unusual_version_and_an_empty_watch_namespace_are_accepted():
    controller = Controller(
        ring="web", resource="example.org/alpha/things", reconcile=print, watch_namespace=""
    )
    assert (
        controller.member.informer("example.org/alpha/things", namespace="")._group
        is controller._dispatcher.caches.primary
    )


def test_a_requeue_takes_seconds():
    with pytest.raises(TypeError, match="after must be"):
        Requeue(after="60s")


def test_importing_the_library_does_not_import_slow_packages():
    slow = {"kubernetes", "prometheus_client", "aiohttp.web"}
    code = f"import sys, vnodeslice; print(*{slow} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"\n"
