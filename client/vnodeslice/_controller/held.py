"""The Held class, which gives running work its fencing token, the ownership check, reads and gated writes."""

import builtins
import contextvars
import functools
import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Literal, ParamSpec, TypeVar, get_args, overload

from vnodeslice._api.labels import check_selector, selector_text
from vnodeslice._arguments import check_flag, check_label, check_seconds, check_text
from vnodeslice._controller.backend import Backend, ObjectId, PatchType, Read, Write
from vnodeslice._controller.calls import (
    Blocking,
    Call,
    UnawaitedCalls,
    async_or_blocking,
    gated_write,
)
from vnodeslice._controller.objects import as_object, identify
from vnodeslice._informer.models import Model, to_model
from vnodeslice._informer.plain import to_plain
from vnodeslice._informer.resource import Object, Resource, as_resource
from vnodeslice._kube.errors import ApiError
from vnodeslice._logging import HANDLER_LOGGER, WorkLogger

P = ParamSpec("P")
T = TypeVar("T")

Labels = str | Mapping[str, Any]
Propagation = Literal["Background", "Foreground", "Orphan"]

MAX_OWN_VERSIONS = 1024  # This bounds the memory of a singleton, which may write for ever.
MAX_FIELD_MANAGER_LENGTH = 128
# The body for one of these subresources is of another kind than the object, but has the object's name.
_SUBRESOURCE_PARENTS = {"eviction": "Pod", "binding": "Pod", "token": "ServiceAccount"}


class Held:
    """The right to work on a key, for as long as the block or handler that was given it runs.

    Its writes raise NotOwned once ownership is in doubt, and ApiError or Unreachable if they fail. Each
    returns the server's answer. Await them in an `async def`; in a plain `def` they block.
    """

    def __init__(self, key: str, backend: Backend) -> None:
        self.key = key
        self._backend = backend
        self._default_namespace = ""
        self._unawaited = UnawaitedCalls()
        # `delete(None)` means the request's own object, which must not happen to the None of a read.
        self._read_nothing = False
        # This maps a uid and resourceVersion to the resourceVersion that our own write turned it into.
        self._own_versions: dict[tuple[str, str], str] = {}

    @property
    def token(self) -> int:
        """The fencing token. For this key it is greater than that of any earlier owner."""
        return self._backend.token

    @functools.cached_property
    def log(self) -> logging.LoggerAdapter[logging.Logger]:
        """A logger whose records have the fields `controller`, `key` and `token`."""
        return WorkLogger(HANDLER_LOGGER, self._backend.controller, self.key, self.token)

    @property
    def draining(self) -> bool:
        """Whether the key's slice wants to move, or the work must stop. Long work may then end early."""
        return self._backend.draining

    @async_or_blocking
    async def wait_draining(self) -> None:
        """Return once `draining` is true."""
        self._unawaited.check_latest()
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
        self._unawaited.check_latest()
        await self._backend.sleep(seconds)

    async def to_thread(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Like `asyncio.to_thread`, but the key stays held until the thread is done, even if cancelled."""

        def call() -> T:
            try:
                return function(*args, **kwargs)
            except StopIteration as error:  # A future cannot hold a StopIteration, and would never complete.
                raise RuntimeError("the function raised StopIteration") from error

        return await self._backend.start_thread(functools.partial(contextvars.copy_context().run, call))

    # fmt: off
    @overload
    def get(self: Blocking, resource: str | Resource, name: str, *, namespace: str | None = ...,
            watch: bool = ...) -> Object | None: ...
    @overload
    def get(self: Blocking, resource: str | Resource, name: str, *, namespace: str | None = ...,
            watch: bool = ..., model: type[Model]) -> Model | None: ...
    @overload
    def get(self, resource: str | Resource, name: str, *, namespace: str | None = ...,
            watch: bool = ...) -> Call[Object | None]: ...
    @overload
    def get(self, resource: str | Resource, name: str, *, namespace: str | None = ...,
            watch: bool = ..., model: type[Model]) -> Call[Model | None]: ...
    # fmt: on
    def get(
        self: Any,
        resource: str | Resource,
        name: str,
        *,
        namespace: str | None = None,
        watch: bool = False,
        model: type[Model] | None = None,
    ) -> Any:
        """Read an object from the API server, consistently, or return None if there is none.

        With `watch`, the key is reconciled again when that object appears, changes or goes.
        """

        async def get() -> Any:
            wanted = as_resource(resource)
            if wanted.label_selector or wanted.field_selector:
                raise ValueError("get reads one object by its name, so its resource cannot have a selector")
            check_text("name", name, 4096)
            if "/" in name:  # A name from a user's object must not be able to reach into another namespace.
                raise ValueError(f"a name cannot hold a slash, unlike {name!r}; pass namespace= instead")
            if "%" in name or name in (".", ".."):
                raise ValueError(f"no object can have the name {name!r}")
            found = await self._read(wanted, namespace, name, watch, model)
            self._read_nothing |= not found
            return found[0] if found else None

        return self._run(get())

    # fmt: off
    @overload
    def list(self: Blocking, resource: str | Resource, *, namespace: str | None = ...,
             label_selector: Labels = ..., field_selector: str = ...,
             watch: bool = ...) -> builtins.list[Object]: ...
    @overload
    def list(self: Blocking, resource: str | Resource, *, namespace: str | None = ...,
             label_selector: Labels = ..., field_selector: str = ...,
             watch: bool = ..., model: type[Model]) -> builtins.list[Model]: ...
    @overload
    def list(self, resource: str | Resource, *, namespace: str | None = ...,
             label_selector: Labels = ..., field_selector: str = ...,
             watch: bool = ...) -> Call[builtins.list[Object]]: ...
    @overload
    def list(self, resource: str | Resource, *, namespace: str | None = ...,
             label_selector: Labels = ..., field_selector: str = ...,
             watch: bool = ..., model: type[Model]) -> Call[builtins.list[Model]]: ...
    # fmt: on
    def list(
        self: Any,
        resource: str | Resource,
        *,
        namespace: str | None = None,
        label_selector: Labels = "",
        field_selector: str = "",
        watch: bool = False,
        model: type[Model] | None = None,
    ) -> Any:
        """List objects from the API server, consistently. The namespace "" means all namespaces.

        With `watch`, the key is reconciled again when an object that matches appears, changes or goes.
        """

        async def list() -> Any:
            wanted = as_resource(resource)
            labels = selector_text(label_selector) if isinstance(label_selector, Mapping) else label_selector
            given = Resource(wanted.name, label_selector=labels, field_selector=field_selector)
            wanted = replace(
                wanted,
                label_selector=",".join(filter(None, [wanted.label_selector, given.label_selector])),
                field_selector=",".join(filter(None, [wanted.field_selector, given.field_selector])),
            )
            check_selector(wanted.label_selector)
            return await self._read(wanted, namespace, "", watch, model)

        return self._run(list())

    @gated_write
    async def patch(
        self,
        patch: Any,
        *,
        of: Any = None,
        subresource: str = "",
        strategic: bool = False,
        precondition: bool = True,
        timeout: float | None = None,
    ) -> Object:
        """Patch the object `of`, by default a request's own. A dict is a merge patch, a list a JSON patch.

        It is a conflict if the object has changed since it was read, unless `precondition` is false.
        """
        target, body = self._target(of), to_plain(patch)
        preconditions = self._preconditions(target) if precondition else {}
        patch_type: PatchType
        if isinstance(body, builtins.list) and not strategic:
            patch_type = "json"
            # This avoids the `test` operation, whose failure is a 422 that looks like a mistake in the patch.
            body += [{"op": "add", "path": f"/metadata/{k}", "value": v} for k, v in preconditions.items()]
        elif isinstance(body, dict):
            patch_type = "strategic" if strategic else "merge"
            if preconditions:
                body["metadata"] = {**(body.get("metadata") or {}), **preconditions}
        else:
            raise TypeError(f"a patch must be a dict or, for a JSON patch, a list; not {patch!r}")
        write = Write("patch", *identify(target), body, subresource, patch_type, timeout=timeout)
        return await self._send(write, target, preconditions.get("resourceVersion"))

    @gated_write
    async def apply(
        self,
        manifest: Any,
        *,
        owned: bool = True,
        subresource: str = "",
        force: bool = True,
        precondition: bool = True,
        adopt: bool = True,
        field_manager: str | None = None,
        timeout: float | None = None,
    ) -> Object:
        """Server-side apply. It is a conflict if the object differs from its cached copy.

        A request raises AlreadyOwned if another controller owner has the object or, without `adopt`, if
        it exists and has none.
        """
        check_flag("adopt", adopt)
        if field_manager is not None:
            check_text("field_manager", field_manager, MAX_FIELD_MANAGER_LENGTH)
        body = await self._complete(manifest, owned)
        target, metadata = identify(body), body["metadata"]
        metadata.pop("managedFields", None)  # An object that was read has them, and an apply may not.
        if precondition:
            cached = self._known_version(target)
            if cached is not None and "resourceVersion" not in metadata:
                metadata["uid"], metadata["resourceVersion"] = cached
            metadata.update(self._preconditions(body))
        write = Write("apply", *target, body, subresource, None, force, field_manager or "", timeout)
        return await self._apply(write, owned=owned, adopt=adopt)

    @gated_write
    async def create(
        self,
        manifest: Any,
        *,
        owned: bool = True,
        subresource: str = "",
        of: Any = None,
        timeout: float | None = None,
    ) -> Object:
        """Create an object. A request's object becomes its controller owner, unless `owned` is false.

        With `subresource`, post the manifest to that subresource of the object `of`.
        """
        if not subresource:
            if of is not None:
                raise ValueError(
                    "of= names the object whose subresource is created, so it needs subresource="
                )
            body = await self._complete(manifest, owned)
            return await self._send(Write("create", *identify(body, named=False), body, timeout=timeout), {})
        body = {"metadata": {}, **as_object(manifest)}
        if of is None and subresource in _SUBRESOURCE_PARENTS and body["metadata"].get("name"):
            named = {"name": body["metadata"]["name"], "namespace": body["metadata"].get("namespace")}
            parent = {"apiVersion": "v1", "kind": _SUBRESOURCE_PARENTS[subresource], "metadata": named}
            of = await self._complete(parent, owned=False)
        target = self._target(of)
        parent_id = identify(target)
        body["metadata"] = {**body["metadata"], "name": parent_id.name, "namespace": parent_id.namespace}
        return await self._send(Write("create", *parent_id, body, subresource, timeout=timeout), target)

    @gated_write
    async def delete(
        self,
        of: Any = None,
        *,
        precondition: bool = True,
        propagation: Propagation = "Background",
        timeout: float | None = None,
    ) -> Object:
        """Delete an object, by default a request's own. `propagation` says what happens to its dependents."""
        if propagation not in get_args(Propagation):
            raise ValueError(f"propagation must be one of {get_args(Propagation)}, unlike {propagation!r}")
        target = self._target(of)
        options: Object = {"apiVersion": "v1", "kind": "DeleteOptions", "propagationPolicy": propagation}
        if precondition and (preconditions := self._preconditions(target)):
            options["preconditions"] = preconditions
        return await self._send(Write("delete", *identify(target), options, timeout=timeout), target)

    def outside_write(self, *, timeout: float | None = None) -> AbstractContextManager[float]:
        """Gate a write that another client makes inside the block. This yields the seconds that it may take.

        If the block raises, the write may yet take effect, so the slice stays for one more timeout.
        """
        if timeout is not None:
            check_seconds("timeout", timeout)
        return self._backend.outside_write(timeout)

    def _run(self, call: Call[Any]) -> Any:
        result = self._backend.run_on_loop(call)
        if result is call:
            self._unawaited.add(call)
        return result

    async def _read(
        self, resource: Resource, namespace: str | None, name: str, watch: bool, model: type[Model] | None
    ) -> builtins.list[Any]:
        check_flag("watch", watch)
        if namespace not in (None, ""):
            check_label("namespace", namespace)
        scope = self._default_namespace if namespace is None else namespace
        values = await self._backend.read(Read(resource, scope, name, watch))
        return [value if model is None else to_model(value, model) for value in values]

    async def _apply(self, write: Write, *, owned: bool, adopt: bool) -> Object:
        if not adopt:
            raise ValueError("adopt=False is for a child that a request applies with owned=True")
        return await self._send(write, write.body, write.body["metadata"].get("resourceVersion"))

    async def _send(self, write: Write, target: Object, based_on: str | None = None) -> Object:
        """`target` is the object as the caller knew it, and `based_on` the version that the write demands."""
        if write.timeout is not None:
            check_seconds("timeout", write.timeout)
        try:
            answer = await self._backend.send(write)
        except ApiError as error:
            # An object that nobody has seen cannot have been deleted in a race.
            error._lasting |= error.code == 404 and not target.get("metadata", {}).get("uid")
            raise
        metadata = answer.get("metadata") or {}
        if based_on and metadata.get("resourceVersion", based_on) != based_on:
            self._own_versions[metadata.get("uid", ""), based_on] = metadata["resourceVersion"]
            if len(self._own_versions) > MAX_OWN_VERSIONS:
                del self._own_versions[next(iter(self._own_versions))]
        return answer

    def _known_version(self, target: ObjectId) -> tuple[str, str] | None:
        return self._backend.cached_version(target.api_version, target.kind, target.key)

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
        return as_object(of)

    async def _complete(self, manifest: Any, owned: bool) -> Object:
        body = as_object(manifest)
        identify(body, named=False)
        return body


class BlockingHeld(Held):
    """The Held of a plain `def`, whose calls block instead of being awaited."""

    _blocks = True
