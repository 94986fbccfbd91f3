"""API discovery, and checks of what the account may do."""

import asyncio
import difflib
import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, TypeVar
from urllib.parse import quote

import msgspec

from vnodeslice._kube.connection import Transport
from vnodeslice._kube.errors import ApiError, ConfigurationError

T = TypeVar("T")

_TIMEOUT_SECONDS = 10.0
_READINESS_POLL_SECONDS = 0.25
_NEEDS_NO_QUOTING = re.compile("[a-z0-9][-.a-z0-9]*")


class ApiResource(NamedTuple):
    api_version: str
    plural: str
    kind: str
    namespaced: bool
    verbs: tuple[str, ...] = ()
    subresources: tuple[str, ...] = ()

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def path(self, namespace: str = "", name: str = "", subresource: str = "") -> str:
        scope = ["namespaces", namespace] if namespace and self.namespaced else []
        parts = [part for part in (*scope, self.plural, name, subresource) if part]
        if all(map(_NEEDS_NO_QUOTING.fullmatch, parts)):
            return "/".join([_root(self.api_version), *parts])
        if any(part in (".", "..") or "/" in part for part in parts):
            raise ValueError(f"a name may not hold a slash or be a dot: {parts!r}")
        return "/".join([_root(self.api_version), *(quote(part, safe="") for part in parts)])


class Permission(NamedTuple):
    verb: str
    group: str
    resource: str
    namespace: str


class _ListedResource(msgspec.Struct):
    name: str
    kind: str
    namespaced: bool
    verbs: list[str] | None = None


class _ResourceList(msgspec.Struct):
    resources: list[_ListedResource] | None = None


class Discovery:
    """Caches the resources that it has found, and asks the server again for one that it has not."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._known: dict[str, dict[str, dict[str, ApiResource]]] = {}  # By API version, field and value.

    async def by_name(self, name: str) -> ApiResource:
        """`name` is `apiVersion/plural`. Raises ConfigurationError if the server has no such resource."""
        api_version, _, plural = name.rpartition("/")
        return await self._find(api_version, "plural", plural)

    async def by_kind(self, api_version: str, kind: str) -> ApiResource:
        return await self._find(api_version, "kind", kind)

    def forget(self, api_version: str) -> None:
        """Ask the server again next time, because a resource may have been deleted or changed."""
        self._known.pop(api_version, None)

    async def _find(self, api_version: str, field: str, value: str) -> ApiResource:
        if value not in (known := self._known.get(api_version, {}).get(field, {})):
            resources = await self._fetch(api_version, value)
            self._known[api_version] = {
                "plural": {each.plural: each for each in resources},
                "kind": {each.kind: each for each in resources},
            }
            known = self._known[api_version][field]
        if value in known:
            return known[value]
        hint = "See `kubectl api-resources`."
        if close := difflib.get_close_matches(value, known, n=1, cutoff=0.7):
            hint = f"Did you mean {api_version}/{close[0]}?"
        elif "/" not in api_version:
            hint = f"If it has a group, give that too, as in apps/v1. {hint}"
        raise ConfigurationError(f"the cluster has no resource {f'{api_version}/{value}'!r}. {hint}")

    async def _fetch(self, api_version: str, wanted: str) -> list[ApiResource]:
        try:
            body = await self.transport.request("GET", _root(api_version), timeout=_TIMEOUT_SECONDS)
        except ApiError as error:
            if error.code != 404:
                raise
            raise ConfigurationError(
                f"the cluster has no resource {f'{api_version}/{wanted}'!r}, as it does not serve "
                f"{api_version!r}. Is its CustomResourceDefinition installed? See `kubectl api-resources`."
            ) from None
        resources = msgspec.json.decode(body, type=_ResourceList).resources or ()
        names = [listed.name.partition("/") for listed in resources]
        return [
            ApiResource(
                api_version,
                listed.name,
                listed.kind,
                listed.namespaced,
                tuple(listed.verbs or ()),
                tuple(sub for parent, _, sub in names if parent == listed.name and sub),
            )
            for listed in resources
            if "/" not in listed.name
        ]


async def missing_permissions(transport: Transport, permissions: Iterable[Permission]) -> str:
    """Describe the permissions that the account lacks, or return "" if none is known to be missing."""

    async def denied(permission: Permission) -> bool:
        review = {
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectAccessReview",
            "spec": {"resourceAttributes": permission._asdict()},
        }
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        try:
            body = await transport.request(
                "POST", path, body=msgspec.json.encode(review), timeout=_TIMEOUT_SECONDS
            )
        except ApiError as error:
            if error.code in (403, 404):
                return False
            raise
        return not msgspec.json.decode(body)["status"]["allowed"]

    missing: dict[str, list[str]] = {}
    for permission in permissions:
        if await denied(permission):
            missing.setdefault(f"{permission.resource}.{permission.group}".rstrip("."), []).append(
                permission.verb
            )
    return "; ".join(f"{', '.join(verbs)} on {resource}" for resource, verbs in missing.items())


async def retry_once_ready(transport: Transport, attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeat a refused attempt once, because a starting kube-apiserver denies what it has yet to load."""
    try:
        return await attempt()
    except (ApiError, ConfigurationError) as error:
        if isinstance(error, ApiError) and error.code != 403:
            raise
    await _wait_until_ready(transport)
    return await attempt()


async def _wait_until_ready(transport: Transport) -> None:
    """Wait up to 10 s for kube-apiserver. Until it has loaded RBAC, even /readyz answers 403."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            while True:
                try:
                    await transport.request("GET", "/readyz", timeout=_TIMEOUT_SECONDS)
                    return
                except ApiError as error:
                    if error.code not in (403, 500):
                        return
                await asyncio.sleep(_READINESS_POLL_SECONDS)


def _root(api_version: str) -> str:
    return ("/apis/" if "/" in api_version else "/api/") + quote(api_version)
