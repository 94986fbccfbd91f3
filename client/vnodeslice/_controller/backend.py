"""What a `Held` and a `Request` need from a real member, or from the fake in `vnodeslice.testing`."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from vnodeslice._informer.resource import Object, Resource

T = TypeVar("T")

PatchType = Literal["merge", "strategic", "json"]

ABSENT = "1"
"""No object has this resourceVersion. An apply that names it can create an object, but not change one."""


class ObjectId(NamedTuple):
    api_version: str
    kind: str
    namespace: str
    name: str

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    def __str__(self) -> str:
        return f"the {self.kind} {self.key.removeprefix('/')!r}"


@dataclass(frozen=True)
class Write:
    """One gated write as it is sent, including its preconditions and owner reference."""

    verb: Literal["create", "patch", "apply", "delete"]
    api_version: str
    kind: str
    namespace: str
    name: str
    body: Any
    subresource: str = ""
    patch_type: PatchType | None = None
    force: bool = False
    field_manager: str = ""
    timeout: float | None = None
    # An apply also sends this resourceVersion, at which the object's owner was checked.
    _checked_version: str = field(default="", compare=False, repr=False)

    @property
    def _id(self) -> ObjectId:
        return ObjectId(self.api_version, self.kind, self.namespace, self.name)


class Read(NamedTuple):
    """A get of the object `name`, or else a list. A cluster-scoped resource ignores `namespace`."""

    resource: Resource
    namespace: str
    name: str
    watch: bool


@dataclass(frozen=True)
class RecordedEvent:
    """One call of `request.event`."""

    reason: str
    message: str
    warning: bool = False


class Backend(Protocol):
    @property
    def token(self) -> int: ...

    @property
    def controller(self) -> str:
        """The name of the controller that the work belongs to, or ""."""

    @property
    def draining(self) -> bool: ...

    async def wait_draining(self) -> None: ...

    def check(self) -> None: ...

    def charge(self, cost: float) -> None: ...

    def run_on_loop(self, call: Coroutine[Any, Any, Any]) -> Any:
        """On the event loop, return the coroutine. On a thread, run it on the loop and return its result."""

    def start_thread(self, call: Callable[[], T]) -> asyncio.Future[T]:
        """Run it on a thread. The key stays held until it returns, and a cancellation waits for that too."""

    async def send(self, write: Write) -> Object: ...

    def outside_write(self, timeout: float | None) -> AbstractContextManager[float]: ...

    async def read(self, read: Read) -> list[Object]: ...

    async def read_before_write(self, target: ObjectId, subresource: str) -> Object | None:
        """Read the whole object consistently, with no more rights than a patch of it needs."""

    def record_event(self, about: ObjectId, uid: str, event: RecordedEvent) -> None: ...

    async def sleep(self, seconds: float) -> None: ...

    async def is_namespaced(self, api_version: str, kind: str) -> bool: ...

    def cached_version(self, api_version: str, kind: str, key: str) -> tuple[str, str] | None:
        """Return the uid and resourceVersion of an object, if some informer has it cached."""


class CacheReader(Protocol):
    """The caches as one key may see them. Every call returns a new copy."""

    @property
    def metadata_only(self) -> bool:
        """Whether `own` leaves out all but the metadata."""

    def uid(self) -> str: ...

    def own_id(self) -> ObjectId: ...

    def own(self) -> Object | None: ...

    def newer_own(self, version: str) -> Object | None:
        """Return the key's object if the cache now has a later version of it."""

    def is_behind(self) -> bool:
        """Whether `own` lacks a write that this member has made to the object."""

    def note_own_write(self, version: str) -> None: ...

    def is_selected(self, own: Object) -> bool:
        """This is false for an object that only `finalizer=` keeps in view."""

    def is_child(self, target: ObjectId) -> bool:
        """Whether the cache has that object, with the key's object as its controller."""

    def cached(self, resource: str | Resource, namespace: str, name: str) -> Object | None: ...

    def cached_list(self, resource: str | Resource) -> list[Object]: ...

    def cached_version(self, api_version: str, kind: str, key: str) -> tuple[str, str] | None: ...

    def children(self, resource: str) -> list[Object]: ...
