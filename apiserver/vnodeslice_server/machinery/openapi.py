"""OpenAPI v3 and v2 for the resources of one group and version, generated from their types."""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from vnodeslice._api.meta import ObjectMeta
from vnodeslice_server.machinery.operations import (
    OBJECT_TYPES,
    PATH_PARAMETERS,
    QUERY_PARAMETERS,
    Operation,
    operations,
)
from vnodeslice_server.machinery.resources import ResourceInfo
from vnodeslice_server.machinery.schema import Schema, schema_of

Json = dict[str, Any]

_META_PREFIX = "io.k8s.apimachinery.pkg.apis.meta.v1"
_GVK = "x-kubernetes-group-version-kind"


def _object_schema(description: str, **properties: str) -> Json:
    schemas: Json = {name: {"type": kind} for name, kind in properties.items()}
    for schema in schemas.values():
        if schema["type"] == "array":
            schema["items"] = {"type": "string"}
    return {"description": description, "type": "object", **({"properties": schemas} if schemas else {})}


# These types of meta.k8s.io appear in requests and responses, but are not part of any stored object.
_META_TYPES = {
    "DeleteOptions": _object_schema(
        "How to delete.",
        apiVersion="string",
        kind="string",
        dryRun="array",
        gracePeriodSeconds="integer",
        orphanDependents="boolean",
        preconditions="object",
        propagationPolicy="string",
    ),
    "ListMeta": _object_schema(
        "The version of a list, and how to get its next page.",
        resourceVersion="string",
        remainingItemCount="integer",
        shardInfo="object",
        **{"continue": "string"},
    ),
    "Patch": _object_schema("A patch, in the format that its content type names."),
    "Status": _object_schema(
        "The outcome of a request that returns no object.",
        apiVersion="string",
        kind="string",
        metadata="object",
        status="string",
        message="string",
        reason="string",
        details="object",
        code="integer",
    ),
}


def openapi_v3(resources: Sequence[ResourceInfo]) -> Json:
    built = _Builder(resources, v3=True)
    components = {"schemas": built.schemas}
    return {"openapi": "3.0.0", "info": built.info, "paths": built.paths, "components": components}


def openapi_v2(resources: Sequence[ResourceInfo]) -> Json:
    built = _Builder(resources, v3=False)
    return {"swagger": "2.0", "info": built.info, "paths": built.paths, "definitions": built.schemas}


class _Builder:
    """Builds the parts of a document of either version. A schema is added when it is first referenced."""

    def __init__(self, resources: Sequence[ResourceInfo], *, v3: bool) -> None:
        self.info = {"title": resources[0].group, "version": resources[0].version}
        self.paths: Json = {}
        self.schemas: Json = {}
        self._v3 = v3
        self._prefix = ".".join([*reversed(resources[0].group.split(".")), resources[0].version])
        # kube-apiserver merges every server's v2 into one document, so avoid its own meta.v1 names.
        self._meta_prefix = _META_PREFIX if v3 else f"{self._prefix}.meta"
        for resource in resources:
            self._add_resource(resource)
            for operation in operations(resource):
                self._add_operation(resource, operation)

    def _add_operation(self, resource: ResourceInfo, operation: Operation) -> None:
        in_path = [
            {**self._parameter(name, "path", "string", description), "required": True}
            for name, description in PATH_PARAMETERS.items()
            if f"{{{name}}}" in operation.path
        ]
        response = self._payload(operation.response, OBJECT_TYPES)
        rendered: Json = {
            "operationId": operation.identifier,
            "description": operation.description,
            "tags": [f"{resource.group.removesuffix('.k8s.io')}_{resource.version}"],
            "x-kubernetes-action": operation.action,
            _GVK: _gvk(resource),
            "parameters": [
                self._parameter(name, "query", *QUERY_PARAMETERS[name]) for name in operation.query
            ],
            "responses": {
                str(code): {"description": HTTPStatus(code).phrase, **response} for code in operation.codes
            },
        }
        if not self._v3:
            rendered.update(
                consumes=list(operation.body_types), produces=list(OBJECT_TYPES), schemes=["https"]
            )
        if operation.body:
            body = self._payload(operation.body, operation.body_types)
            body["required"] = operation.method != "delete"
            if self._v3:
                rendered["requestBody"] = body
            else:
                rendered["parameters"].append({"name": "body", "in": "body", **body})
        path_item = self.paths.setdefault(operation.path, _omit_empty({"parameters": in_path}))
        path_item[operation.method] = rendered

    def _parameter(self, name: str, place: str, kind: str, description: str) -> Json:
        typed: Json = {"schema": {"type": kind}} if self._v3 else {"type": kind}
        return {"name": name, "in": place, "description": description, **typed}

    def _payload(self, name: str, media_types: Sequence[str]) -> Json:
        """Describe the body of a request or a response. OpenAPI v3 repeats the schema for each media type."""
        schema = {"schema": self._reference(name)}
        return {"content": dict.fromkeys(media_types, schema)} if self._v3 else schema

    def _reference(self, name: str) -> Json:
        if name in _META_TYPES:
            self.schemas[f"{self._meta_prefix}.{name}"] = _META_TYPES[name]
            return self._pointer(f"{self._meta_prefix}.{name}")
        return self._pointer(f"{self._prefix}.{name}")

    def _pointer(self, full_name: str) -> Json:
        return {"$ref": f"#/{'components/schemas' if self._v3 else 'definitions'}/{full_name}"}

    def _add_resource(self, resource: ResourceInfo) -> None:
        kind = self._struct(schema_of(resource.type))
        kind[_GVK] = [_gvk(resource)]
        if resource.selectable_fields:
            kind["x-kubernetes-selectable-fields"] = [
                {"fieldPath": path} for path in resource.selectable_fields
            ]
        self.schemas[f"{self._prefix}.{resource.kind}"] = kind
        if "list" in resource.verbs:
            self.schemas[f"{self._prefix}.{resource.kind}List"] = {
                "description": f"A list of objects of kind {resource.kind}.",
                "type": "object",
                "required": ["items"],
                "properties": {
                    "apiVersion": kind["properties"]["apiVersion"],
                    "kind": kind["properties"]["kind"],
                    "metadata": self._reference("ListMeta"),
                    "items": {"type": "array", "items": self._reference(resource.kind)},
                },
                _GVK: [{**_gvk(resource), "kind": f"{resource.kind}List"}],
            }

    def _struct(self, schema: Schema) -> Json:
        return _omit_empty(
            {
                "description": schema.description,
                "type": "object",
                "required": list(schema.required),
                "properties": {name: self._render(child) for name, child in schema.properties.items()},
                "x-kubernetes-map-type": "atomic" if schema.atomic else None,
            }
        )

    def _render(self, schema: Schema) -> Json:
        if schema.struct is not None:
            prefix = self._meta_prefix if schema.struct.__module__ == ObjectMeta.__module__ else self._prefix
            name = f"{prefix}.{schema.struct.__name__}"
            self.schemas[name] = {**self._struct(schema), "description": schema_of(schema.struct).description}
            # OpenAPI v3 ignores the siblings of a $ref, so the $ref is wrapped in allOf.
            pointer = {"allOf": [self._pointer(name)]} if self._v3 else self._pointer(name)
            return {"description": schema.description, **pointer}
        if schema.type == "any":
            return {"x-kubernetes-preserve-unknown-fields": True}
        length = "Items" if schema.items else "Length"
        rendered = {
            "description": _full_description(schema),
            "type": schema.type,
            "format": schema.format,
            "default": schema.default,
            "enum": list(schema.enum),
            "minimum": schema.minimum,
            "maximum": schema.maximum,
            f"min{length}": schema.min_length,
            f"max{length}": schema.max_length,
            "pattern": schema.pattern,
            "x-kubernetes-map-type": "atomic" if schema.atomic else None,
        }
        if schema.values and schema.values.type != "any":
            rendered["additionalProperties"] = self._render(schema.values)
        if schema.items:
            rendered |= {
                "items": self._render(schema.items),
                "x-kubernetes-list-type": schema.list_type,
                "x-kubernetes-list-map-keys": list(schema.list_keys),
                "x-kubernetes-patch-strategy": "merge" if schema.list_type != "atomic" else None,
                "x-kubernetes-patch-merge-key": schema.list_keys[0] if schema.list_keys else None,
            }
        return _omit_empty(rendered)


def _full_description(schema: Schema) -> str:
    """`kubectl explain` prints neither bounds nor defaults, so the description has to."""
    sentences = [schema.description]
    if schema.minimum is not None and schema.maximum is not None:
        sentences.append(f"From {schema.minimum} to {schema.maximum}.")
    if schema.default is not None:
        default = str(schema.default).lower() if schema.type == "boolean" else schema.default
        sentences.append(f"Defaults to {default}.")
    return " ".join(sentences).strip()


def _omit_empty(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value not in (None, "", [])}


def _gvk(resource: ResourceInfo) -> Json:
    return {"group": resource.group, "version": resource.version, "kind": resource.kind}
