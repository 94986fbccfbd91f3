"""Serves the discovery and OpenAPI documents, which are built once and have an ETag."""

import hashlib
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from vnodeslice_server.endpoints.negotiation import JSON, preferences
from vnodeslice_server.machinery import discovery, openapi
from vnodeslice_server.machinery.resources import ResourceInfo

_AGGREGATED = {"g": "apidiscovery.k8s.io", "v": "v2", "as": "APIGroupDiscoveryList"}
# The aggregator falls back to the legacy form unless the response repeats these parameters.
_AGGREGATED_TYPE = ";".join([JSON, *(f"{name}={value}" for name, value in _AGGREGATED.items())])


class _StaticDocument:
    def __init__(self, document: dict[str, Any], media_type: str = JSON) -> None:
        self._body = msgspec.json.encode(document)
        self._media_type = media_type
        self.digest = hashlib.sha512(self._body).hexdigest().upper()

    async def serve(self, request: Request, cache_control: str = "public") -> Response:
        headers = {"ETag": f'"{self.digest}"', "Vary": "Accept", "Cache-Control": cache_control}
        if request.headers.get("if-none-match") == headers["ETag"]:
            return Response(status_code=304, headers=headers)
        return Response(self._body, headers=headers, media_type=self._media_type)


def discovery_routes(resources: Sequence[ResourceInfo]) -> list[Route]:
    group_path, version_path = f"/apis/{resources[0].group}", f"/apis/{resources[0].api_version}"
    legacy = _StaticDocument(discovery.group_list(resources))
    aggregated = _StaticDocument(discovery.aggregated(resources), _AGGREGATED_TYPE)
    v3 = _StaticDocument(openapi.openapi_v3(resources))
    v3_path = f"/openapi/v3{version_path}"
    v3_url = f"{v3_path}?hash={v3.digest}"

    async def groups(request: Request) -> Response:
        for media_type, parameters in preferences(request.headers.get("accept", "")):
            if media_type == JSON and _AGGREGATED.items() <= parameters.items():
                return await aggregated.serve(request)
            if media_type == JSON and "as" not in parameters:
                break
        return await legacy.serve(request)

    async def openapi_v3(request: Request) -> Response:
        if not (digest := request.query_params.get("hash")):
            return await v3.serve(request)
        if digest != v3.digest:
            return RedirectResponse(v3_url, 301)
        return await v3.serve(request, "public, immutable")

    documents = {
        group_path: discovery.group(resources),
        version_path: discovery.resource_list(resources),
        "/openapi/v2": openapi.openapi_v2(resources),
        "/openapi/v3": {"paths": {version_path[1:]: {"serverRelativeURL": v3_url}}},
        "/version": {"gitVersion": f"v{metadata.version('vnodeslice')}"},
    }
    endpoints = {"/apis": groups, v3_path: openapi_v3}
    endpoints |= {path: _StaticDocument(document).serve for path, document in documents.items()}
    return [Route(path + slash, endpoint) for path, endpoint in endpoints.items() for slash in ("", "/")]
