"""Content negotiation: chooses the format of a response from the Accept header."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Literal, NamedTuple

from vnodeslice_server.machinery import errors
from vnodeslice_server.machinery.errors import StatusError, quoted

JSON = "application/json"
YAML = "application/yaml"

Shape = Literal["object", "list", "watch"]
_METADATA_FORMS = {
    "object": "PartialObjectMetadata",
    "list": "PartialObjectMetadataList",
    "watch": "PartialObjectMetadata",
}


class Format(NamedTuple):
    """Everything that decides how an object is encoded. Responses with equal formats can share the bytes."""

    media_type: str = JSON
    form: Literal["object", "metadata", "table"] = "object"
    meta_version: str = ""
    include: str = ""
    """How much of the object a table row includes: None, Metadata or Object."""


def negotiate(accept: str, shape: Shape, query: Mapping[str, str]) -> Format:
    chosen = _choose(accept, shape)
    if chosen.form != "table":
        return chosen
    include = query.get("includeObject") or "Metadata"
    if include not in ("None", "Metadata", "Object"):
        raise errors.bad_request(
            f"includeObject must be 'Metadata', 'Object' or 'None', not {quoted(include)}"
        )
    return chosen._replace(include=include)


def preferences(accept: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each acceptable media type with its parameters, the most preferred first."""
    clauses = []
    for clause in (accept.strip() or "*/*").split(","):
        media_type, *rest = (part.strip() for part in clause.split(";"))
        parameters = {name.lower(): value.strip('"') for name, _, value in (p.partition("=") for p in rest)}
        try:
            quality = float(parameters.get("q", "1"))
        except ValueError:
            continue
        if quality > 0:
            clauses.append((-quality, media_type.count("*"), media_type.lower(), parameters))
    for _, _, media_type, parameters in sorted(clauses, key=lambda clause: clause[:2]):
        yield JSON if media_type in ("*/*", "application/*") else media_type, parameters


@lru_cache(maxsize=64)
def _choose(accept: str, shape: Shape) -> Format:
    served = (JSON,) if shape == "watch" else (JSON, YAML)
    for media_type, parameters in preferences(accept):
        if media_type not in served:
            continue
        form, version = parameters.get("as"), parameters.get("v", "")
        if form is None:
            return Format(media_type)
        if parameters.get("g") == "meta.k8s.io" and version in ("v1", "v1beta1"):
            if form == "Table":
                return Format(media_type, "table", version)
            if form == _METADATA_FORMS[shape]:
                return Format(media_type, "metadata", version)
    forms = f"each also as=Table or as={_METADATA_FORMS[shape]} with g=meta.k8s.io;v=v1"
    raise StatusError(
        406, "NotAcceptable", f"only the following media types are accepted: {', '.join(served)}; {forms}"
    )
