"""Builds a structural schema from a type's annotations, and prunes and validates documents with it."""

import builtins
import dataclasses
import functools
import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

import msgspec
from msgspec import inspect as types

from vnodeslice._api.meta import ObjectMeta
from vnodeslice_server.machinery.errors import MAX_CAUSES, FieldError, escaped

JsonType = Literal["object", "array", "string", "integer", "number", "boolean", "any"]

_INT64_MIN, _INT64_MAX = -(1 << 63), (1 << 63) - 1
_JSON_TYPES: dict[type, str] = {
    dict: "object",
    list: "array",
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
}
# Python also reads the offset +00:99. Go does not, and one such object fails every Go client's list.
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_DATE_TIME = re.compile(rf"\d{{4}}-\d\d-\d\dT{_CLOCK}:\d\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})", re.ASCII)
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True, eq=False)
class Schema:
    type: JsonType
    description: str = ""
    default: Any = None
    # An object is a struct, with `properties`, or a map, with `values`.
    struct: builtins.type[msgspec.Struct] | None = None
    properties: Mapping[str, "Schema"] = dataclasses.field(default_factory=dict)
    required: tuple[str, ...] = ()
    values: "Schema | None" = None
    atomic: bool = False
    items: "Schema | None" = None
    list_type: Literal["atomic", "set", "map"] = "atomic"
    list_keys: tuple[str, ...] = ()
    enum: tuple[Any, ...] = ()
    minimum: float | None = None
    maximum: float | None = None
    min_length: int | None = None
    max_length: int | None = None
    pattern: str | None = None
    format: str = ""

    def child(self, key: str) -> "Schema":
        """The schema of an object's member, or ANY for an unknown member."""
        return self.properties.get(key) or self.values or ANY


ANY = Schema("any")


@functools.cache
def schema_of(cls: type[msgspec.Struct]) -> Schema:
    return _read(types.type_info(cls))


def _read(info: types.Type) -> Schema:
    """Build a schema. A constraint that `validate` cannot check is refused, as msgspec would fail on it."""
    match info:
        case types.Metadata():
            return _annotate(_read(info.type), info.extra_json_schema or {})
        case types.UnionType(types=(only, types.NoneType()) | (types.NoneType(), only)):
            return _read(only)
        case types.StructType():
            return _read_struct(info)
        case types.DictType(key_type=types.StrType(), min_length=None, max_length=None):
            return Schema("object", values=_read(info.value_type))
        case types.ListType():
            items = _read(info.item_type)
            return Schema("array", items=items, min_length=info.min_length, max_length=info.max_length)
        case types.StrType():
            return Schema(
                "string", min_length=info.min_length, max_length=info.max_length, pattern=info.pattern
            )
        case types.LiteralType() if all(isinstance(value, str) for value in info.values):
            return Schema("string", enum=info.values)
        case types.IntType(gt=None, lt=None, multiple_of=None):
            return Schema("integer", format="int64", minimum=info.ge, maximum=info.le)
        case types.FloatType(gt=None, lt=None, multiple_of=None):
            return Schema("number", format="double", minimum=info.ge, maximum=info.le)
        case types.BoolType():
            return Schema("boolean")
        case types.AnyType():
            return ANY
    raise TypeError(f"no structural schema can express {info}")


def _annotate(schema: Schema, extra: dict[str, Any]) -> Schema:
    return dataclasses.replace(
        schema,
        description=extra.get("description", schema.description),
        format=extra.get("format", schema.format),
        atomic=schema.atomic or extra.get("x-kubernetes-map-type") == "atomic",
        list_type=extra.get("x-kubernetes-list-type", schema.list_type),
        list_keys=tuple(extra.get("x-kubernetes-list-map-keys", schema.list_keys)),
    )


def _read_struct(info: types.StructType) -> Schema:
    properties = {}
    for field in info.fields:
        schema = _read(field.type)
        if callable(field.default_factory) and schema.type not in ("object", "array"):
            schema = dataclasses.replace(schema, default=field.default_factory())
        properties[field.encode_name] = schema
    return Schema(
        "object",
        description=inspect.cleandoc(info.cls.__doc__ or ""),
        struct=info.cls,
        properties=properties,
        required=tuple(field.encode_name for field in info.fields if field.required),
    )


def prune(schema: Schema, document: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The document without unknown fields and nulls, and the unknown fields' paths.

    A value of the wrong type is left for `validate` to report.
    """
    unknown: list[str] = []
    return _prune(schema, document, "", unknown), unknown


def _prune(schema: Schema, value: Any, path: str, unknown: list[str]) -> Any:
    if type(value) is dict and schema.type == "object":
        kept = {}
        for key, member in value.items():
            child = schema.properties.get(key) or schema.values
            if child is None:
                # Old manifests still carry selfLink, which every API server accepts and drops.
                if key != "selfLink" or schema.struct is not ObjectMeta:
                    unknown.append(_join(path, key))
            elif type(member) in (dict, list, float):
                kept[key] = _prune(child, member, _join(path, key), unknown)
            elif member is not None:
                kept[key] = member
            elif child is schema.values and child.type == "string":
                kept[key] = ""  # In YAML, a label with an empty value is easily written as null.
        return kept
    if type(value) is list and schema.items:
        return [_prune(schema.items, item, f"{path}[{index}]", unknown) for index, item in enumerate(value)]
    # JSON has one type of number, so 10.0 is an integer.
    if type(value) is float and schema.type == "integer" and value.is_integer() and abs(value) <= 1 << 53:
        return int(value)
    return value


def _join(path: str, key: str) -> str:
    if not (key.isascii() and key.isalnum() and len(key) < 64):
        key = escaped(key)
    return f"{path}.{key}" if path else key


def validate(schema: Schema, document: Any) -> list[FieldError]:
    """Validate a pruned document. If there are no errors, it can be converted to its type and encoded."""
    errors: list[FieldError] = []
    _validate(schema, document, "", errors)
    return errors[:MAX_CAUSES]


def _validate(schema: Schema, value: Any, path: str, errors: list[FieldError]) -> None:
    if len(errors) >= MAX_CAUSES:
        return
    found = _JSON_TYPES[type(value)]
    if schema.type == "any":
        _validate_any(value, path, errors)
    elif found != schema.type and (found, schema.type) != ("integer", "number"):
        errors.append(FieldError.wrong_type(path, found, schema.type))
    elif found == "string":
        _validate_string(schema, value, path, errors)
    elif found == "object":
        for key, member in value.items():
            if schema.values and _has_surrogate(key):
                errors.append(FieldError.invalid(path, key, "must be valid Unicode"))
            _validate(schema.child(key), member, _join(path, key), errors)
        errors += [FieldError.required(_join(path, key)) for key in schema.required if key not in value]
    elif found == "array":
        _validate_array(schema, value, path, errors)
    elif found != "boolean":
        _validate_number(schema, value, path, errors)


def _validate_any(value: Any, path: str, errors: list[FieldError]) -> None:
    try:
        msgspec.json.encode(value)
    except UnicodeError:
        errors.append(FieldError.invalid(path, value, "must be valid Unicode"))


def _validate_string(schema: Schema, value: str, path: str, errors: list[FieldError]) -> None:
    if _has_surrogate(value):
        errors.append(FieldError.invalid(path, value, "must be valid Unicode"))
    elif schema.enum and value not in schema.enum:
        errors.append(FieldError.unsupported(path, value, schema.enum))
    elif schema.max_length is not None and len(value) > schema.max_length:
        errors.append(FieldError.too_long(path, schema.max_length))
    elif schema.min_length is not None and len(value) < schema.min_length:
        errors.append(_should(path, value, f"be at least {schema.min_length} chars long"))
    elif schema.pattern is not None and not re.search(schema.pattern, value):
        errors.append(_should(path, value, f"match '{schema.pattern}'"))
    elif schema.format == "date-time" and not _is_date_time(value):
        errors.append(FieldError.wrong_type(path, value, "date-time"))


def _validate_array(schema: Schema, value: list[Any], path: str, errors: list[FieldError]) -> None:
    if schema.max_length is not None and len(value) > schema.max_length:
        errors.append(FieldError.too_many(path, len(value), schema.max_length))
    elif schema.min_length is not None and len(value) < schema.min_length:
        errors.append(_should(path, len(value), f"have at least {schema.min_length} items"))
    else:
        for index, item in enumerate(value):
            _validate(schema.items or ANY, item, f"{path}[{index}]", errors)


def _validate_number(schema: Schema, value: float, path: str, errors: list[FieldError]) -> None:
    if schema.minimum is not None and value < schema.minimum:
        errors.append(_should(path, value, f"be greater than or equal to {schema.minimum}"))
    elif schema.maximum is not None and value > schema.maximum:
        errors.append(_should(path, value, f"be less than or equal to {schema.maximum}"))
    elif type(value) is int and not _INT64_MIN <= value <= _INT64_MAX:
        errors.append(_should(path, value, "fit in 64 bits"))


def _should(path: str, value: object, what: str) -> FieldError:
    return FieldError.invalid(path, value, f"{path} in body should {what}")


def _has_surrogate(text: str) -> bool:
    return not text.isascii() and _SURROGATE.search(text) is not None


def _is_date_time(text: str) -> bool:
    try:
        datetime.fromisoformat(text)
    except ValueError:
        return False
    return _DATE_TIME.fullmatch(text) is not None
