"""Makes the consistent reads that work asks for."""

from collections.abc import Callable

import msgspec

from vnodeslice._api.labels import LabelSelector
from vnodeslice._controller.backend import ObjectId, Read
from vnodeslice._controller.dependency_watches import DependencyWatches
from vnodeslice._controller.objects import key_of, version_of
from vnodeslice._controller.writer import MERGE_PATCH
from vnodeslice._informer.cache import Version
from vnodeslice._informer.codec import decode_object, decode_page, parse_version
from vnodeslice._informer.collection_reader import METADATA, METADATA_LIST
from vnodeslice._informer.dependency_watch import Dependency, DependencyWatch, Query
from vnodeslice._informer.resource import Object, Resource
from vnodeslice._kube.connection import JSON, Connection
from vnodeslice._kube.discovery import ApiResource, Discovery
from vnodeslice._kube.errors import ApiError

Depend = Callable[[DependencyWatch, Query], Dependency]

_GET_SECONDS = 10.0
_PAGE_SECONDS = 65.0  # kube-apiserver itself gives up after 60 s.
_PAGE_ITEMS = 500


def namespace_needed(resource: str) -> ValueError:
    return ValueError(f"{resource} is namespaced, and this work has no namespace of its own; pass namespace=")


class ApiReader:
    _connection: Connection
    _discovery: Discovery

    def __init__(self, watches: DependencyWatches) -> None:
        self._watches = watches

    def connect(self, connection: Connection, discovery: Discovery) -> None:
        self._connection, self._discovery = connection, discovery

    async def read(self, read: Read, depend: Depend | None) -> list[Object]:
        api = await self._discovery.by_name(read.resource.name)
        namespace = read.namespace if api.namespaced else ""
        if read.name and api.namespaced and not namespace:
            raise namespace_needed(read.resource.name)
        if depend is None:
            return (await self._fetch(api, read.resource, namespace, read.name))[0]
        query = Query(namespace, read.name, LabelSelector.parse(read.resource.label_selector))
        watch = await self._watches.open(self._discovery, api, namespace)
        dependency = depend(watch, query)
        values: list[Object] = []
        version = None
        try:
            values, version = await self._fetch(api, read.resource, namespace, read.name)
        finally:
            watch.finish_read(dependency, version, map(key_of, values))
        return values

    async def read_before_write(self, target: ObjectId, subresource: str) -> Object | None:
        """An account may be allowed to patch an object but not to get it. An empty dry run returns it too."""
        api = await self._discovery.by_kind(target.api_version, target.kind)
        if api.namespaced and not target.namespace:
            raise ValueError(f"the {target.kind} to write needs metadata.namespace")
        try:
            return await self._get(api, api.path(target.namespace, target.name))
        except ApiError as error:
            if error.code != 403:
                raise
        return await self._get(api, api.path(target.namespace, target.name, subresource), dry_run=True)

    async def _fetch(
        self, api: ApiResource, resource: Resource, namespace: str, name: str
    ) -> tuple[list[Object], Version | None]:
        if not name:
            return await self._list(api, resource, namespace)
        value = await self._get(api, api.path(namespace, name), METADATA if resource.metadata_only else JSON)
        if value is None:
            return [], None
        return [value], parse_version(version_of(value)) if "resourceVersion" in value["metadata"] else None

    async def _get(
        self, api: ApiResource, path: str, accept: str = JSON, *, dry_run: bool = False
    ) -> Object | None:
        try:
            body = await self._connection.request(
                "PATCH" if dry_run else "GET",
                path,
                params={"dryRun": "All"} if dry_run else None,
                body=b"{}" if dry_run else None,
                content_type=MERGE_PATCH,
                accept=accept,
                timeout=_GET_SECONDS,
            )
        except ApiError as error:
            if error.code == 404 and error.details.get("name"):
                return None
            self._note_failure(api, error)
            raise
        return _decode(api, body)

    async def _list(
        self, api: ApiResource, resource: Resource, namespace: str
    ) -> tuple[list[Object], Version]:
        selectors = {"labelSelector": resource.label_selector, "fieldSelector": resource.field_selector}
        params = {"limit": str(_PAGE_ITEMS)} | {name: value for name, value in selectors.items() if value}
        accept = METADATA_LIST if resource.metadata_only else JSON
        values: list[Object] = []
        while True:
            try:
                body = await self._connection.request(
                    "GET", api.path(namespace), params=params, accept=accept, timeout=_PAGE_SECONDS
                )
            except ApiError as error:
                self._note_failure(api, error)
                raise
            page = decode_page(body)
            values += (_decode(api, item) for item in page.items or ())
            if not page.metadata.next:
                return values, page.version
            params["continue"] = page.metadata.next

    def _note_failure(self, api: ApiResource, error: ApiError) -> None:
        if error.code == 404:  # The resource itself is no longer served.
            self._discovery.forget(api.api_version)
            error._lasting = True


def _decode(api: ApiResource, json: bytes | msgspec.Raw) -> Object:
    """The items of a list lack these two fields, and a PartialObjectMetadata has other values in them."""
    return {**decode_object(json), "apiVersion": api.api_version, "kind": api.kind}
