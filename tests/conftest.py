"""Fixtures for tests on a real control plane."""

import contextlib
import os
import shutil
import subprocess

import pytest

from tests.support import Api
from tests.support.pipes import Pipe
from vnodeslice_tools.sandbox import Sandbox


@contextlib.contextmanager
def _running(tmp_path_factory, **options):
    sandbox = Sandbox.up(tmp_path_factory.mktemp("sandbox"), end_with_caller=True, **options)
    try:
        yield sandbox
    finally:
        sandbox.down()
        # Delete the data, because each etcd preallocates 128 MB. Keep the logs.
        shutil.rmtree(sandbox.directory / "data")


@pytest.fixture(scope="session")
def sandbox(tmp_path_factory):
    """All tests of a pytest worker share this sandbox, so a test must not stop its processes.

    Their objects add up, so it has no budgets.
    """
    with _running(tmp_path_factory, replicas=2, server_args=["--no-budgets"]) as sandbox:
        yield sandbox


def _factory(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(_running(tmp_path_factory, **options))


@pytest.fixture
def new_sandbox(tmp_path_factory):
    """`new_sandbox(**options of Sandbox.up)` starts a sandbox that is stopped after the test."""
    yield from _factory(tmp_path_factory)


@pytest.fixture(scope="module")
def new_module_sandbox(tmp_path_factory):
    """Like `new_sandbox`, for a whole module. If the module overrides `sandbox`, `api` uses that one."""
    yield from _factory(tmp_path_factory)


@pytest.fixture
def piped():
    """`piped(command, stdout, stderr, **variables)` starts a process that writes to these Pipes."""
    with contextlib.ExitStack() as stack:

        def start(command, stdout: Pipe, stderr: Pipe, **variables):
            env = {**os.environ, "PYTHONUNBUFFERED": "", **variables}
            process = subprocess.Popen(command, stdout=stdout.fd, stderr=stderr.fd, env=env)
            for pipe in {stdout, stderr}:
                pipe.handed_over()
                stack.callback(pipe.close)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def api(sandbox):
    with Api(sandbox) as api:
        yield api


@pytest.fixture
def namespace(api):
    """The name of a new namespace."""
    return api.create("/api/v1/namespaces", {"metadata": {"generateName": "test-"}})["metadata"]["name"]
