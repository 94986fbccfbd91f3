"""The parts of meta.k8s.io/v1 that our kinds embed.

The annotations are the single source of the server's defaults, validation and OpenAPI.
"""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, field

T = TypeVar("T")


class Model(msgspec.Struct, rename="camel", omit_defaults=True, frozen=True, kw_only=True, gc=False):
    """An immutable part of an API object. A field that has its plain default is left out of the JSON."""


def defaulted(value: T) -> T:
    """A default that is written out, as an API server shows the defaults that it filled in."""
    # msgspec omits a field that holds its default, but never one that a factory made.
    return field(default_factory=lambda: value)


def list_map(*keys: str) -> Meta:
    """Mark a list whose items merge by these keys. An unmarked list is replaced whole."""
    return Meta(extra_json_schema={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": list(keys)})


LIST_SET = Meta(extra_json_schema={"x-kubernetes-list-type": "set"})
ATOMIC = Meta(extra_json_schema={"x-kubernetes-map-type": "atomic"})

Time = Annotated[str, Meta(extra_json_schema={"format": "date-time"})]


class OwnerReference(Model, frozen=True, kw_only=True):
    """An object in the same namespace, or a cluster-scoped one, that this object depends on."""

    api_version: Annotated[str, Meta(description="The owner's API version.")]
    kind: Annotated[str, Meta(description="The owner's kind.")]
    name: Annotated[str, Meta(description="The owner's name.")]
    uid: Annotated[str, Meta(description="The owner's uid.")]
    controller: Annotated[bool | None, Meta(description="Whether the owner manages this object.")] = None
    block_owner_deletion: Annotated[
        bool | None, Meta(description="Whether a foreground deletion of the owner waits for this object.")
    ] = None


class ManagedFieldsEntry(Model, frozen=True, kw_only=True):
    """The fields that one manager last set."""

    manager: Annotated[str, Meta(description="The manager's name.")] = ""
    operation: Annotated[str, Meta(description="Apply or Update.")] = ""
    api_version: Annotated[str, Meta(description="The API version that the field names belong to.")] = ""
    time: Annotated[Time | None, Meta(description="When the manager last changed a field.")] = None
    fields_type: Annotated[str, Meta(description="Always FieldsV1.")] = ""
    fields_v1: Annotated[dict[str, Any] | None, Meta(description="The set of fields, as a trie.")] = None
    subresource: Annotated[str, Meta(description="The subresource that was written, if any.")] = ""


class ObjectMeta(Model, frozen=True, kw_only=True):
    """The metadata that every Kubernetes object has."""

    name: Annotated[str, Meta(description="Unique within the namespace. Immutable.")] = ""
    generate_name: Annotated[
        str, Meta(description="A prefix from which the server makes a name, if none is given.")
    ] = ""
    namespace: Annotated[str, Meta(description="The namespace that holds the object. Immutable.")] = ""
    uid: Annotated[str, Meta(description="Tells this object from any other of its name. Read-only.")] = ""
    resource_version: Annotated[
        str, Meta(description="The version of the object. An update must name the one that it replaces.")
    ] = ""
    generation: Annotated[int, Meta(description="Grows with each change of the spec. Read-only.")] = 0
    creation_timestamp: Annotated[Time | None, Meta(description="When it was created. Read-only.")] = None
    deletion_timestamp: Annotated[
        Time | None, Meta(description="When its deletion was asked for. Read-only.")
    ] = None
    deletion_grace_period_seconds: Annotated[
        int | None, Meta(description="Set together with deletionTimestamp. Read-only.")
    ] = None
    labels: Annotated[dict[str, str], Meta(description="Keys and values that selectors match.")] = {}
    annotations: Annotated[dict[str, str], Meta(description="Free keys and values for tools.")] = {}
    owner_references: Annotated[
        list[Annotated[OwnerReference, ATOMIC]],
        list_map("uid"),
        Meta(description="The garbage collector deletes this object once all of these are gone."),
    ] = []
    finalizers: Annotated[
        list[str], LIST_SET, Meta(description="A deleted object stays until this list is empty.")
    ] = []
    managed_fields: Annotated[
        list[ManagedFieldsEntry], Meta(description="Who set which field, for server-side apply.")
    ] = []


class Condition(Model, frozen=True, kw_only=True):
    """One aspect of an object's state."""

    type: Annotated[str, Meta(description="The aspect.")]
    status: Annotated[Literal["True", "False", "Unknown"], Meta(description="Whether it holds.")]
    observed_generation: Annotated[int, Meta(description="The generation that was looked at.")] = 0
    last_transition_time: Annotated[Time, Meta(description="When the status last changed.")]
    reason: Annotated[str, Meta(description="Why, in one word for programs.")]
    message: Annotated[str, Meta(description="Why, for people.")]


class Object(Model, frozen=True, kw_only=True):
    """What all kinds have in common."""

    api_version: Annotated[str, Meta(description="The group and version of this object's schema.")] = ""
    kind: Annotated[str, Meta(description="The kind of this object.")] = ""
    metadata: Annotated[ObjectMeta, Meta(description="Standard object metadata.")] = field(
        default_factory=ObjectMeta
    )
