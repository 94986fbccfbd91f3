"""Every public Python name, parameter, attribute and base class of a release is still there."""

import importlib.util
import sys

import pytest

from tests.compatibility.comparison import breaking_changes
from tests.compatibility.programs.describe_python import describe_modules

PUBLIC_MODULES = ["vnodeslice", "vnodeslice.testing", "vnodeslice_tools.sandbox"]


def test_the_public_python_api_is_kept(released, current):
    old = released.probe("describe_python.py", *PUBLIC_MODULES)
    assert breaking_changes(old, current.probe("describe_python.py", *PUBLIC_MODULES)) == []

    # An empty description would pass too, so check that the probe sees each kind of fact.
    client = old["vnodeslice"]
    assert client["Controller"]["parameters"]["workers"] == {"keyword": True, "default": "8"}
    assert "health_port" in client["Controller"]["parameters"]
    assert {"namespace", "object", "token", "patch"} <= client["Request"]["members"].keys()
    assert client["Held"]["members"]["patch"]["parameters"]["precondition"]["default"] == "True"
    assert "Exception" in client["NotOwned"]["bases"]
    assert "replicas" in old["vnodeslice_tools.sandbox"]["Sandbox"]["members"]["up"]["parameters"]


LIBRARY = """
__all__ = ["Client", "Refused"]

class Refused(ValueError): ...

class Client:
    def __init__(self, host, port=80, *, retries=3):
        self.host = host

    async def get(self, path): ...
"""


@pytest.fixture
def changes_after(tmp_path, monkeypatch):
    """Edit the source of a small library, and return what the probe and the comparison make of the edit."""

    def describe(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        spec = importlib.util.spec_from_file_location(name, tmp_path / f"{name}.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, name, module)
        spec.loader.exec_module(module)
        return describe_modules([module])[name]

    return lambda before, after: breaking_changes(
        describe("original", LIBRARY), describe("edited", LIBRARY.replace(before, after))
    )


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (', "Refused"', "", "Refused was removed"),
        ("ValueError", "Exception", "ValueError was removed"),
        ("self.host", "self._host", "members > host was removed"),
        ("def get", "def fetch", "get was removed"),
        ("async def", "def", "async changed from True to False"),
        ("retries=3", "retries=4", "retries > default changed from '3' to '4'"),
        ("retries=3", "retries", "retries became required"),
        ("retries=3", "attempts=3", "retries was removed"),
        ("retries=3", "retries=3, token", "token is new and required"),
        ("port=80, *", "*, port=80", "port > position was removed"),
        ("port=80", "tls=False, port=80", "port > position changed from 1 to 2"),
        ("host, port", "host, /, port", "host > keyword was removed"),
    ],
)
def test_a_breaking_edit_is_reported(changes_after, before, after, expected):
    assert any(change.endswith(expected) for change in changes_after(before, after))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("retries=3", "retries=3, timeout=None"),
        ("*, retries", "retries"),
        ("path)", "path='/')"),
        ("(ValueError)", "(UnicodeError)"),
        ("self.host = host", "self.host, self.port = host, port"),
    ],
)
def test_an_addition_is_allowed(changes_after, before, after):
    assert changes_after(before, after) == []
