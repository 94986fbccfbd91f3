"""Converts between objects and the models of `kubernetes.client`.

The models' own conversions are not used. They refuse objects that the API server sends, such as an Event with
a null `eventTime`, and they drop the fields of a server that is newer than they are.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar, Union, cast, get_args, get_origin

Model = TypeVar("Model")

# A model keeps the fields that it does not declare among its private attributes, which its copies inherit.
_UNKNOWN_FIELDS = "vnodeslice_unknown_fields"


class _Field(NamedTuple):
    attribute: str
    read: Callable[[Any], Any]


def to_model(value: dict[str, Any], model: type[Model]) -> Model:
    """Return an object as a model that shares no data with it. A field that it lacks reads as None."""
    if not hasattr(model, "from_dict"):
        raise TypeError(f"model must be a class of kubernetes.client, such as V1Pod, not {model!r}")
    if not _is_kubernetes_model(model):
        return cast(Model, cast(Any, model).from_dict(value))
    if not model.__name__.endswith(value.get("kind") or ""):
        cast(Any, model).from_dict(value)  # The model of another kind is accepted only if the object fits it.
    return cast(Model, _read_model(model, value))


def fields_of(value: Any) -> Any:
    """Return a model's fields under their JSON names, without those that are None. They may hold models."""
    model: Any = type(value)
    if not _is_kubernetes_model(model):
        return _api_client().sanitize_for_serialization(value)
    fields = {}
    for name, field in _fields(model).items():
        item = getattr(value, field.attribute, None)
        if isinstance(item, datetime) and item.utcoffset() is None:
            raise ValueError(
                f"{model.__name__}.{field.attribute} needs a time zone, as in datetime.now(UTC), "
                f"unlike {item.isoformat()}"
            )
        if item is not None:
            fields[name] = item
    return fields | (value.__pydantic_private__ or {}).get(_UNKNOWN_FIELDS, {})


def _is_kubernetes_model(model: object) -> bool:
    """Any other class, even a subclass, may have conversions of its own, which are then used."""
    return hasattr(model, "model_fields") and model.__module__.startswith("kubernetes.")


@cache
def _fields(model: Any) -> dict[str, _Field]:
    return {
        field.serialization_alias or attribute: _Field(attribute, _reader(field.annotation))
        for attribute, field in model.model_fields.items()
    }


def _reader(annotation: Any) -> Callable[[Any], Any]:
    """Return the function that reads a field of this type. It keeps a value of another type as it is."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Union and arguments[1:] == (type(None),):
        return _reader(arguments[0])
    if origin is list:
        return partial(_read_list, _reader(arguments[0]))
    if origin is dict:
        return partial(_read_map, _reader(arguments[1]))
    if annotation is datetime:
        return _read_time
    if _is_kubernetes_model(annotation):
        return partial(_read_model, annotation)
    return copy.deepcopy


def _read_model(model: Any, value: Any) -> Any:
    if not isinstance(value, dict):
        return copy.deepcopy(value)
    fields = _fields(model)
    known = {field.attribute: None for field in fields.values()}
    unknown = {}
    for name, item in value.items():
        if field := fields.get(name):
            known[field.attribute] = field.read(item)
        else:
            unknown[name] = copy.deepcopy(item)
    instance = model.model_construct(**known)
    if unknown:
        instance.__pydantic_private__ = {_UNKNOWN_FIELDS: unknown}
    return instance


def _read_list(read: Callable[[Any], Any], value: Any) -> Any:
    return [read(item) for item in value] if isinstance(value, list) else copy.deepcopy(value)


def _read_map(read: Callable[[Any], Any], value: Any) -> Any:
    return (
        {key: read(item) for key, item in value.items()} if isinstance(value, dict) else copy.deepcopy(value)
    )


def _read_time(value: Any) -> Any:
    """A time that `datetime` cannot hold, such as one in the year 0, stays a string."""
    with suppress(TypeError, ValueError):
        return datetime.fromisoformat(value)
    return copy.deepcopy(value)


@cache
def _api_client() -> Any:
    from kubernetes.client import ApiClient

    return cast(Any, ApiClient)()
