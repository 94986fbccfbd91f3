"""For the tests of your controller: a fake request, and a pytest fixture for a real control plane.

To use the fixture, put `pytest_plugins = ["vnodeslice.testing"]` in your top-level conftest.py.
"""

import asyncio
import importlib.util
import subprocess
import sys
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vnodeslice._arguments import object_key
from vnodeslice._controller.backend import ObjectId, Read, RecordedEvent, Write
from vnodeslice._controller.objects import identify
from vnodeslice._controller.objects import merged as _merged
from vnodeslice._controller.request import Request
from vnodeslice._informer.plain import to_plain
from vnodeslice._informer.resource import Object, Resource, as_resource
from vnodeslice._membership.gate import NotOwned

__all__ = ["FakeRequest", "RunningSandbox", "Write", "vnodeslice_sandbox"]


class FakeRequest(Request):
    """A Request that needs no cluster, for `async def` and plain handlers alike.

    Give it the object, or the `key` and perhaps the `uid` of a deleted one. `children` and `cached` map
    resource names to objects.
    On an event loop its writes must be awaited, and a plain handler must be run through `to_thread`. Writes
    are recorded in `writes`. Merge patches and applies also change `object`, but JSON patches do not.
    """

    def __init__(
        self,
        object: Any = None,
        *,
        key: str | None = None,
        children: Mapping[str, Iterable[Any]] | None = None,
        cached: Mapping[str, Iterable[Any]] | None = None,
        cluster_scoped: Iterable[str] = (),
        token: int = 1,
        uid: str = "",
    ) -> None:
        own: Object | None = to_plain(object)
        if own is not None:
            if not {"apiVersion", "kind"} <= own.keys() or "name" not in own.get("metadata", {}):
                raise ValueError("the object needs apiVersion, kind and metadata.name")
            own["metadata"] = {"uid": uid or "fake-uid", "resourceVersion": "1", **own["metadata"]}
            key = _key(own)
        elif key is None:
            raise TypeError("FakeRequest needs an object, or the key= of a deleted one")
        self._fake = _FakeBackend(own, _copies(children), _copies(cached), frozenset(cluster_scoped), token)
        self._fake.deleted_uid = uid
        super().__init__(object_key(key), self._fake, self._fake)

    @property
    def writes(self) -> list[Write]:
        """The writes that got through the gate and succeeded, in order."""
        return self._fake.writes

    @property
    def charged(self) -> float:
        """The sum of what was passed to `charge`."""
        return self._fake.charged

    def lose_ownership(self, *, after_writes: int = 0) -> None:
        """From now on, or after so many more writes, `check`, `sleep` and every write raise NotOwned."""
        self._fake.lost_at = len(self.writes) + after_writes

    def drain(self) -> None:
        """From now on `draining` is true, and `wait_draining` returns."""
        self._fake.drained = True

    def fail_next_write(self, error: Exception) -> None:
        """Make the next write raise this error, such as `ApiError(409, "Conflict")`."""
        self._fake.errors.append(error)


class _FakeBackend:
    controller = "fake"
    metadata_only = False

    def __init__(
        self,
        own: Object | None,
        children: dict[str, list[Object]],
        cached: dict[str, list[Object]],
        cluster_scoped: frozenset[str],
        token: int,
    ) -> None:
        self.token = token
        self.writes: list[Write] = []
        self.errors: list[Exception] = []
        self.lost_at: int | None = None
        self.charged = 0.0
        self.events: list[RecordedEvent] = []
        self.drained = False
        self.deleted_uid = ""
        self._own = own
        self._children = children
        self._cached = cached
        self._cluster_scoped = cluster_scoped
        self._written: dict[tuple[str, str], Object] = {}

    @property
    def draining(self) -> bool:
        return self.drained or self._is_lost()

    async def wait_draining(self) -> None:
        while not self.draining:
            await asyncio.sleep(0.001)

    def check(self) -> None:
        if self._is_lost():
            raise NotOwned("the test has taken its ownership away")

    def charge(self, cost: float) -> None:
        self.charged += cost

    def start_thread(self, call: Callable[[], Any]) -> asyncio.Future[Any]:
        self.check()
        return asyncio.get_running_loop().run_in_executor(None, call)

    def cancel_if_queued(self, thread: asyncio.Future[Any]) -> None:
        """The fake has no deadline, so it lets a queued call run."""

    def run_on_loop(self, call: Coroutine[Any, Any, Any]) -> Any:
        """Behave like the real backend, so that a forgotten `await` fails the test too."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            return call
        # A new event loop leaves the thread's own loop setting untouched.
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            return runner.run(call)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(0)
        self.check()

    async def is_namespaced(self, api_version: str, kind: str) -> bool:
        return kind not in self._cluster_scoped

    def cached_version(self, api_version: str, kind: str, key: str) -> tuple[str, str] | None:
        metadata = self._find(kind, key).get("metadata", {})
        return (metadata["uid"], metadata["resourceVersion"]) if metadata.keys() >= _VERSIONED else None

    async def send(self, write: Write) -> Object:
        self.check()
        if self.errors:
            raise self.errors.pop(0)
        self.writes.append(write)
        if write.verb == "delete":
            return {"apiVersion": "v1", "kind": "Status", "status": "Success"}
        key = f"{write.namespace}/{write.name}"
        name = {"name": write.name, **({"namespace": write.namespace} if write.namespace else {})}
        value = {
            "apiVersion": write.api_version,
            "kind": write.kind,
            "metadata": {"uid": f"fake-{key}", **name},
        }
        value = _merged(value, self._written.get((write.kind, key)) or self._find(write.kind, key))
        if write.patch_type != "json":
            value = _merged(value, write.body)
        value = _merged(value, {"metadata": {"resourceVersion": f"{len(self.writes) + 1000}"}})
        self._written[write.kind, key] = value
        answer: Object = to_plain(value)
        return answer

    @contextmanager
    def outside_write(self, timeout: float | None) -> Iterator[float]:
        self.check()
        yield timeout or 4.0

    async def read(self, read: Read) -> list[Object]:
        raise NotImplementedError("FakeRequest cannot get or list")

    async def read_before_write(self, target: ObjectId, subresource: str) -> Object | None:
        value = self._written.get((target.kind, target.key)) or self._find(target.kind, target.key)
        return _merged({"metadata": {"resourceVersion": "2"}}, to_plain(value)) if value else None

    def record_event(self, about: ObjectId, uid: str, event: RecordedEvent) -> None:
        self.events.append(event)

    def own_id(self) -> ObjectId:
        return ObjectId("", "", "", "") if self._own is None else identify(self._own)

    def newer_own(self, version: str) -> Object | None:
        return None

    def is_behind(self) -> bool:
        return False

    def note_own_write(self, version: str) -> None:
        """The fake's cache is never behind."""

    def is_selected(self, own: Object) -> bool:
        return True

    def is_child(self, target: ObjectId) -> bool:
        return False

    def cached_list(self, resource: str | Resource) -> list[Object]:
        return [to_plain(value) for value in sorted(self._cached[as_resource(resource).name], key=_key)]

    def uid(self) -> str:
        return self.deleted_uid if self._own is None else str(self._own["metadata"]["uid"])

    def own(self) -> Object | None:
        own: Object | None = to_plain(self._own)
        return own

    def cached(self, resource: str | Resource, namespace: str, name: str) -> Object | None:
        resource = as_resource(resource).name
        values = [*self._children.get(resource, ()), *self._cached.get(resource, ())]
        found = (value for value in values if _key(value) in (f"{namespace}/{name}", f"/{name}"))
        value: Object | None = to_plain(next(found, None))
        return value

    def children(self, resource: str) -> list[Object]:
        return [to_plain(value) for value in sorted(self._children.get(resource, ()), key=_key)]

    def _is_lost(self) -> bool:
        return self.lost_at is not None and len(self.writes) >= self.lost_at

    def _find(self, kind: str, key: str) -> Object:
        groups = [[self._own] if self._own else [], *self._children.values(), *self._cached.values()]
        return next((v for group in groups for v in group if (v.get("kind"), _key(v)) == (kind, key)), {})


_VERSIONED = {"uid", "resourceVersion"}


def _key(value: Object) -> str:
    return f"{value['metadata'].get('namespace', '')}/{value['metadata']['name']}"


def _copies(objects: Mapping[str, Iterable[Any]] | None) -> dict[str, list[Object]]:
    return {resource: to_plain(list(values)) for resource, values in (objects or {}).items()}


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
