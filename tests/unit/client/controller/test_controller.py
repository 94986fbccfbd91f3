"""The validation of arguments, and the cost of importing the library."""

import asyncio
import subprocess
import sys

import pytest

import vnodeslice
from vnodeslice import Controller, Member, Requeue, Resource

DELETING = {"generation": 2, "deletionTimestamp": "now"}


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
        ({"watch_namespace": []}, "names no namespace"),
        ({"watch_namespace": ["a", ""]}, "watch_namespace must be"),
        ({"watch_namespace": "a,b"}, "watch_namespace must be"),
        ({"watch_namespace": 7}, "watch_namespace must be a string"),
        ({"write_timeout": 0}, "write_timeout must be"),
        ({"backoff": 5}, "backoff must be a pair"),
        ({"backoff": (5, 1)}, "first delay and then the longest"),
        ({"field_manager": ""}, "field_manager must be"),
        ({"finalizer": "a b"}, "finalizer must be a name"),
        ({"finalizer": ""}, "finalizer must be"),
        ({"finalizer": "a.b/c", "resource": Resource("v1/pods", label_selector="a in b")}, "label selector"),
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


def test_every_exception_is_a_vnodeslice_error():
    public = [getattr(vnodeslice, name) for name in vnodeslice.__all__]
    errors = [each for each in public if isinstance(each, type) and issubclass(each, Exception)]
    assert len(errors) == 8
    assert all(issubclass(each, vnodeslice.VnodesliceError) for each in errors)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (None, {"generation": 1}, True),
        ({"generation": 1}, None, True),
        ({"generation": 1}, {"generation": 2}, True),
        ({"generation": 1}, {"generation": 1, "labels": {"a": "b"}, "finalizers": ["x"]}, False),
        ({"generation": 1}, {"generation": 1, "deletionTimestamp": "now"}, True),
        ({"generation": 1, "finalizers": ["x"]}, {"generation": 1}, True),
        (DELETING, DELETING, False),
        ({**DELETING, "finalizers": ["x"]}, DELETING, True),
        ({}, {}, True),
    ],
)
def test_generation_changed(before, after, expected):
    old, new = (None if each is None else {"metadata": each} for each in (before, after))
    assert vnodeslice.generation_changed(old, new) is expected


def test_a_requeue_takes_seconds():
    with pytest.raises(TypeError, match="after must be"):
        Requeue(after="60s")


def test_importing_the_library_does_not_import_slow_packages():
    slow = {"kubernetes", "prometheus_client", "aiohttp.web"}
    code = f"import sys, vnodeslice; print(*{slow} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"\n"
