"""The Held class, which gives running work its fencing token, the ownership check and gated writes."""

import asyncio
import contextvars
import functools
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar

from vnodeslice._arguments import check_seconds
from vnodeslice._informer.resource import Object, to_plain

P = ParamSpec("P")
T = TypeVar("T")
H = TypeVar("H", bound="Held")

PatchType = Literal["merge", "strategic", "json"]

MAX_OWN_VERSIONS = 1024  # This bounds the memory of a singleton, which may write for ever.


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


class Backend(Protocol):
    """What a `Held` needs from a real member, or from the fake in `vnodeslice.testing`."""

    @property
    def token(self) -> int: ...

    @property
    def draining(self) -> bool: ...

    async def wait_draining(self) -> None: ...

    def check(self) -> None: ...

    def charge(self, cost: float) -> None: ...

    def run_on_loop(self, call: Coroutine[Any, Any, Any]) -> Any:
        """On the event loop, return the coroutine. On a thread, run it on the loop and return its result."""

    def start_thread(self, call: Callable[[], T]) -> asyncio.Future[T]:
        """Run it on a thread. The key stays held until it returns, even if nothing waits for it."""

    def cancel_if_queued(self, thread: asyncio.Future[Any]) -> None:
        """Cancel a call from `start_thread` that is still waiting for a free thread."""

    async def send(self, write: Write) -> Object: ...

    async def sleep(self, seconds: float) -> None: ...

    async def is_namespaced(self, api_version: str, kind: str) -> bool: ...

    def cached_version(self, api_version: str, kind: str, key: str) -> tuple[str, str] | None:
        """Return the uid and resourceVersion of an object, if some informer has it cached."""


def async_or_blocking(
    method: Callable[Concatenate[H, P], Coroutine[Any, Any, Any]],
) -> Callable[Concatenate[H, P], Any]:
    """Make a method awaitable in an `async def`, and blocking in a plain `def` that runs on a thread."""

    def call(self: H, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return self._backend.run_on_loop(method(self, *args, **kwargs))

    functools.update_wrapper(call, method)
    return call


async def wait_uninterrupted(futures: Collection[asyncio.Future[Any]]) -> None:
    """Wait until all futures are done. A cancellation in the meantime is raised only after that."""
    cancelled = None
    while pending := [future for future in futures if not future.done()]:
        try:
            await asyncio.wait(pending)
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is not None:
        raise cancelled


class Held:
    """The right to work on a key, for as long as the block or handler that was given it runs.

    Its writes raise NotOwned once ownership is in doubt, and ApiError or Unreachable if they fail. Each
    returns the server's answer. Await them in an `async def`; in a plain `def` they block.
    """

    def __init__(self, key: str, backend: Backend) -> None:
        self.key = key
        self._backend = backend
        # This maps a uid and resourceVersion to the resourceVersion that our own write turned it into.
        self._own_versions: dict[tuple[str, str], str] = {}

    @property
    def token(self) -> int:
        """The fencing token. For this key it is greater than that of any earlier owner."""
        return self._backend.token

    @property
    def draining(self) -> bool:
        """Whether the key's slice wants to move, or the work must stop. Long work may then end early."""
        return self._backend.draining

    @async_or_blocking
    async def wait_draining(self) -> None:
        """Return once `draining` is true."""
        await self._backend.wait_draining()

    def check(self) -> None:
        """Raise NotOwned if ownership is in doubt. Call it just before each effect outside Kubernetes."""
        self._backend.check()

    def charge(self, seconds: float) -> None:
        """For `balanceBy: Load`, count this as the work's cost instead of its duration. Calls add up."""
        check_seconds("seconds", seconds, zero=True)
        self._backend.charge(seconds)

    @async_or_blocking
    async def sleep(self, seconds: float) -> None:
        """Sleep, but raise NotOwned as soon as the work must stop. This is the only way to wake a thread."""
        check_seconds("seconds", seconds, zero=True)
        await self._backend.sleep(seconds)

    async def to_thread(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Like `asyncio.to_thread`, but the key stays held until the thread is done, even if cancelled."""

        def call() -> T:
            try:
                return function(*args, **kwargs)
            except StopIteration as error:  # A future cannot hold a StopIteration, and would never complete.
                raise RuntimeError("the function raised StopIteration") from error

        future = self._backend.start_thread(functools.partial(contextvars.copy_context().run, call))
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            self._backend.cancel_if_queued(future)
            with suppress(asyncio.CancelledError):
                await wait_uninterrupted([future])
            if not future.cancelled():
                # Mark any exception as retrieved, since the cancellation is raised instead.
                future.exception()
            raise

    @async_or_blocking
    async def patch(
        self,
        patch: Any,
        *,
        of: Any = None,
        subresource: str = "",
        strategic: bool = False,
        precondition: bool = True,
    ) -> Object:
        """Patch the object `of`, by default a request's own. A dict is a merge patch, a list a JSON patch.

        It is a conflict if the object has changed since it was read, unless `precondition` is false.
        """
        return await self._patch(patch, of, subresource, strategic, precondition)

    @async_or_blocking
    async def apply(
        self,
        manifest: Any,
        *,
        owned: bool = True,
        subresource: str = "",
        force: bool = True,
        precondition: bool = True,
    ) -> Object:
        """Server-side apply, with the ring's name as field manager.

        It is a conflict if the object differs from its cached copy, unless `precondition` is false.
        """
        body = await self._complete(manifest, owned)
        api_version, kind, namespace, name = _identify(body)
        metadata = body["metadata"]
        if precondition:
            cached = self._known_version(api_version, kind, namespace, name)
            if cached is not None and "resourceVersion" not in metadata:
                metadata["uid"], metadata["resourceVersion"] = cached
            metadata.update(self._preconditions(body))
        write = Write("apply", api_version, kind, namespace, name, body, subresource, force=force)
        return await self._send(write, metadata.get("resourceVersion"))

    @async_or_blocking
    async def create(self, manifest: Any, *, owned: bool = True) -> Object:
        """Create an object. A request's object becomes its controller owner, unless `owned` is false."""
        body = await self._complete(manifest, owned)
        return await self._send(Write("create", *_identify(body, named=False), body), None)

    @async_or_blocking
    async def delete(self, of: Any = None, *, precondition: bool = True) -> Object:
        """Delete an object, by default a request's own, and in the background its dependents."""
        target = self._target(of)
        options: Object = {"apiVersion": "v1", "kind": "DeleteOptions", "propagationPolicy": "Background"}
        if precondition and (preconditions := self._preconditions(target)):
            options["preconditions"] = preconditions
        return await self._send(Write("delete", *_identify(target), options), None)

    async def _patch(
        self, patch: Any, of: Any, subresource: str, strategic: bool, precondition: bool
    ) -> Object:
        target, body = self._target(of), to_plain(patch)
        preconditions = self._preconditions(target) if precondition else {}
        patch_type: PatchType
        if isinstance(body, list) and not strategic:
            patch_type = "json"
            # This avoids the `test` operation, whose failure is a 422 that looks like a mistake in the patch.
            body += [{"op": "add", "path": f"/metadata/{k}", "value": v} for k, v in preconditions.items()]
        elif isinstance(body, dict):
            patch_type = "strategic" if strategic else "merge"
            if preconditions:
                body["metadata"] = {**(body.get("metadata") or {}), **preconditions}
        else:
            raise TypeError(f"a patch must be a dict or, for a JSON patch, a list; not {patch!r}")
        write = Write("patch", *_identify(target), body, subresource, patch_type)
        return await self._send(write, preconditions.get("resourceVersion"))

    async def _send(self, write: Write, based_on: str | None) -> Object:
        answer = await self._backend.send(write)
        metadata = answer.get("metadata") or {}
        if based_on and metadata.get("resourceVersion", based_on) != based_on:
            self._own_versions[metadata.get("uid", ""), based_on] = metadata["resourceVersion"]
            if len(self._own_versions) > MAX_OWN_VERSIONS:
                del self._own_versions[next(iter(self._own_versions))]
        return answer

    def _known_version(
        self, api_version: str, kind: str, namespace: str, name: str
    ) -> tuple[str, str] | None:
        return self._backend.cached_version(api_version, kind, f"{namespace}/{name}")

    def _preconditions(self, target: Object) -> dict[str, str]:
        """Return preconditions that keep a late write from undoing a successor's; see safety rule 3.

        The version is moved past this work's own writes, so that those cause no conflict.
        """
        metadata = target.get("metadata") or {}
        uid, read = metadata.get("uid", ""), metadata.get("resourceVersion", "")
        version = read
        for _ in self._own_versions:
            if (uid, version) not in self._own_versions:
                break
            version = self._own_versions[uid, version]
        if self._own_versions.pop((uid, read), None):
            self._own_versions[uid, read] = version  # This entry is still in use, so it is evicted last.
        return {name: value for name, value in (("uid", uid), ("resourceVersion", version)) if value}

    def _target(self, of: Any) -> Object:
        if of is None:
            raise ValueError("say which object to write: of=")
        return _as_object(of)

    async def _complete(self, manifest: Any, owned: bool) -> Object:
        body = _as_object(manifest)
        _identify(body, named=False)
        return body


def _as_object(value: Any) -> Object:
    plain = to_plain(value)
    if not isinstance(plain, dict):
        raise TypeError(f"an object must be a dict or a kubernetes model, not {value!r}")
    return plain


def _identify(value: Object, *, named: bool = True) -> tuple[str, str, str, str]:
    metadata = value.get("metadata")
    if not value.get("apiVersion") or not value.get("kind") or not isinstance(metadata, dict):
        raise ValueError("an object to write needs apiVersion, kind and metadata")
    if named and not metadata.get("name"):
        raise ValueError(f"the {value['kind']} to write needs metadata.name")
    return value["apiVersion"], value["kind"], metadata.get("namespace") or "", metadata.get("name") or ""
