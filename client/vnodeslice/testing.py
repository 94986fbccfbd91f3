"""For the tests of your controller: a fake request, and a pytest fixture for a real control plane.

To use the fixture, put `pytest_plugins = ["vnodeslice.testing"]` in your top-level conftest.py.
"""

import importlib.util
import reprlib
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vnodeslice._arguments import check_flag, check_function, check_integer, is_async
from vnodeslice._controller.backend import RecordedEvent, Write
from vnodeslice._controller.daemon_request import BlockingDaemonRequest, DaemonRequest
from vnodeslice._controller.dispatcher import Reconcile
from vnodeslice._controller.objects import as_object, identify
from vnodeslice._controller.request import BlockingRequest, Request
from vnodeslice._controller.results import Requeue
from vnodeslice._fake.arguments import ByResource, set_up
from vnodeslice._fake.backend import FakeBackend
from vnodeslice._fake.cache import FakeCache, Setup
from vnodeslice._fake.cluster import Address
from vnodeslice._informer.resource import Object, Resource, as_resource

__all__ = ["FakeRequest", "RecordedEvent", "RunningSandbox", "Write", "vnodeslice_sandbox"]


class FakeRequest(Request):
    """A Request on a cluster in memory, for `async def` and plain handlers alike. Call them through `run`.

    Give it the object, or the `key` and perhaps the `uid` of a deleted one. `children`, `cached` and
    `objects` map resources to lists of objects: the key's children, the contents of unsharded informers, and
    what only `get` and `list` can see. `resource` and `finalizer` are those of the Controller.
    """

    def __init__(
        self,
        object: Any = None,
        *,
        key: str | None = None,
        children: ByResource | None = None,
        cached: ByResource | None = None,
        objects: ByResource | None = None,
        cluster_scoped: Iterable[str] = (),
        token: int = 1,
        uid: str = "",
        resource: str | Resource | None = None,
        finalizer: str | None = None,
        status_subresource: bool = True,
    ) -> None:
        check_flag("status_subresource", status_subresource)
        self._begin(
            *set_up(
                object,
                key=key,
                uid=uid,
                resource=resource,
                finalizer=finalizer,
                status_subresource=status_subresource,
                children=children,
                cached=cached,
                objects=objects,
                cluster_scoped=cluster_scoped,
                token=token,
            )
        )

    def run(self, reconcile: Reconcile) -> Any:
        """Call the handler as a Controller does, and return its result. On an event loop, await this."""
        check_function("reconcile", reconcile, "request")

        async def run() -> Requeue | None:
            result = await self._fake.call(reconcile, self)
            if not isinstance(result, Requeue | None):
                raise TypeError(f"reconcile must return None or a Requeue, not {reprlib.repr(result)}")
            return result

        return self._fake.run_on_loop(run())

    def run_daemon(
        self, function: Callable[[Request], Any] | Callable[[BlockingRequest], Any], *, sleeps: int = 0
    ) -> Any:
        """Like `run`, for a daemon. So many calls of `sleep` return, and the next stops the daemon."""
        check_function("function", function, "request")
        check_integer("sleeps", sleeps, 0, 1_000_000)
        cache = FakeCache(self._setup, self._setup.cluster.objects, self.uid)
        request = (DaemonRequest if is_async(function) else BlockingDaemonRequest)(
            self.key, self._fake, cache
        )

        async def run() -> Any:
            try:
                return await self._fake.call_daemon(function, request, cache, sleeps)
            finally:
                self.object = cache.own()

        return self._fake.run_on_loop(run())

    def again(self) -> Self:
        """Return the key's next request, on the same cluster, with caches that have caught up."""
        request = type(self).__new__(type(self))
        request._begin(self._setup, FakeCache(self._setup, dict(self._setup.cluster.objects), self.uid))
        return request

    @property
    def writes(self) -> list[Write]:
        """The writes that got through the gate and succeeded, in order."""
        return self._fake.writes

    @property
    def events(self) -> list[RecordedEvent]:
        """The calls of `event`, in order."""
        return self._fake.events

    @property
    def charged(self) -> float:
        """The sum of what was passed to `charge`."""
        return self._fake.charged

    def stored(self, resource: str | Resource, name: str, *, namespace: str | None = None) -> Object | None:
        """Return an object as the cluster has it now, or None."""
        cluster, scope = self._setup.cluster, self.namespace if namespace is None else namespace
        value = cluster.objects.get(cluster.address(as_resource(resource).name, scope, name))
        return None if value is None else as_object(value)

    def store(self, object: Any) -> None:
        """Create or replace an object with its status, as somebody else. This request's caches miss it."""
        self._setup.cluster.replace(*self._locate(object))

    def remove(self, object: Any) -> None:
        """Delete an object as somebody else. It stays for as long as it has finalizers."""
        self._setup.cluster.remove(self._locate(object)[0])

    def is_woken_by(self, object: Any) -> bool:
        """Whether the key would run again if this object appeared, changed to this state, or went."""
        address, value = self._locate(object)
        return self._cache.wakes(address, value) or self._fake.watches(address, value)

    def lose_ownership(self, *, after_writes: int = 0) -> None:
        """From now on, or after so many more writes, `check`, `sleep`, reads and writes raise NotOwned."""
        self._fake.lost_at = len(self.writes) + after_writes

    def drain(self) -> None:
        """From now on `draining` is true, and `wait_draining` returns."""
        self._fake.drained = True

    def fail_next_write(self, error: Exception) -> None:
        """Make the next write raise this error, such as `ApiError(409, "Conflict")`."""
        self._fake.errors.append(error)

    def _begin(self, setup: Setup, cache: FakeCache) -> None:
        self._setup, self._cache, self._fake = setup, cache, FakeBackend(setup, cache)
        super().__init__(setup.address.key, self._fake, cache)

    def _locate(self, object: Any) -> tuple[Address, Object]:
        value = as_object(object)
        target = identify(value)
        target = target._replace(namespace=target.namespace or self.namespace)
        return self._setup.cluster.address_of(target), value


@dataclass(frozen=True)
class RunningSandbox:
    """A kube-apiserver, etcd and vnodeslice on loopback. It runs no pods."""

    directory: Path

    @property
    def kubeconfig(self) -> Path:
        """The path of the administrator's kubeconfig."""
        return self.directory / "kubeconfig"

    def kubectl(self, *args: str, input: str | None = None) -> str:
        """Run kubectl and return its output. Raises RuntimeError with its error message if it fails."""
        return _run(
            [str(self.directory / "bin" / "kubectl"), f"--kubeconfig={self.kubeconfig}", *args], input
        )


def _run(command: list[str], input: str | None = None) -> str:
    result = subprocess.run(command, input=input, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"`{' '.join(command)}` failed: {result.stderr.strip()}")
    return result.stdout


def vnodeslice_sandbox(tmp_path_factory: Any) -> Iterator[RunningSandbox]:
    """A sandbox for the whole test session. It needs `pip install 'vnodeslice[tools]'`."""
    directory = tmp_path_factory.mktemp("vnodeslice-sandbox")
    command = [sys.executable, "-m", "vnodeslice_tools", "sandbox"]
    _run([*command, "up", "--dir", str(directory)])
    try:
        yield RunningSandbox(directory)
    finally:
        _run([*command, "down", "--dir", str(directory)])


if importlib.util.find_spec("pytest"):  # FakeRequest also works with unittest, so pytest is optional.
    import pytest

    globals()["vnodeslice_sandbox"] = pytest.fixture(scope="session")(vnodeslice_sandbox)
